#include "kernels/cuda/norm_forward.cu"

#include "kernels/declarations.h"

namespace fusedtp::cuda {
namespace {

Declaration declare(const Launched<Statistics>& launched) {
  const Statistics& job = launched.arguments;
  const NormBytes bytes(job.norm);
  return {"norm_statistics_kernel", {{job.norm.x, bytes.activations}}, {{job.out, bytes.row_pairs}}};
}

template <typename W>
Declaration declare(const Launched<Forward<W>>& launched) {
  const Forward<W>& job = launched.arguments;
  const NormBytes bytes(job.norm);
  Declaration declared = {
      "norm_forward_kernel",
      {{job.norm.x, bytes.activations}, {job.norm.weight, bytes.parameter}, {job.bias, bytes.parameter}},
      {{job.y, bytes.activations}, {job.saved, bytes.row_pairs}}};
  for (int i = 0; i < job.parts; ++i)
    declared.reads.push_back({job.statistics + job.part[i].offset, bytes.row_pairs});
  return declared;
}

}  // namespace
}  // namespace fusedtp::cuda
