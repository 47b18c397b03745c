#include "kernels/cuda/norm_backward.cu"

#include "kernels/declarations.h"

namespace fusedtp::cuda {

// Two kernels take these arguments.
template <typename W>
Declaration declare(const Launched<Backward<W>>& launched) {
  const Backward<W>& job = launched.arguments;
  const NormBytes bytes(job.norm);
  Declaration declared = {nullptr,
                          {{job.norm.x, bytes.activations},
                           {job.dy, bytes.activations},
                           {job.norm.weight, bytes.parameter},
                           {job.saved, bytes.row_pairs}},
                          {{job.dx, bytes.activations}}};
  const char* error = with_type(job.norm.dtype, [&]<typename T>(T) -> const char* {
    if constexpr (std::is_same_v<Wide<T>, W>) {
      const auto kernel = launched.kernel;
      if (kernel == sums_kernel<T, 1>(job.sums_bias) || kernel == sums_kernel<T, kLanes<T>>(job.sums_bias)) {
        declared.name = "norm_sums_kernel";
        declared.writes.push_back({job.sums_out, bytes.row_pairs});
        declared.writes.push_back({job.partials, launched.grid.x * (1 + job.sums_bias) * bytes.column_sums});
        return nullptr;
      }
      if (kernel == norm_gradient_kernel<T, 1> || kernel == norm_gradient_kernel<T, kLanes<T>>) {
        declared.name = "norm_gradient_kernel";
        declared.reads.push_back({job.sums_in, job.ranks * bytes.row_pairs});
        return nullptr;
      }
    }
    return "a kernel of the norms' backward pass has no declaration";
  });
  if (error) emulator::fail("%s", error);
  return declared;
}

}  // namespace fusedtp::cuda
