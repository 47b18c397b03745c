#include "kernels/cuda/norm_parameters.cu"

#include "kernels/declarations.h"

namespace fusedtp::cuda {
namespace {

Declaration declare(const Launched<Gradients>& launched) {
  const Gradients& job = launched.arguments;
  const int64_t element =
      element_bytes([&]<typename T>(T) { return launched.kernel == norm_parameters_kernel<T>; });
  const int64_t wide = std::max<int64_t>(element, sizeof(float));
  Declaration declared = {"norm_parameters_kernel", {}, {}};
  for (int gradient = 0; gradient < static_cast<int>(launched.grid.y); ++gradient) {
    if (!job.out[gradient]) continue;
    declared.writes.push_back({job.out[gradient], job.width * element});
    for (int64_t row = 0; row < job.rows; ++row) {
      declared.reads.push_back(
          {static_cast<const char*>(job.partials) + (row * job.pitch + gradient * job.width) * wide,
           job.width * wide});
    }
  }
  return declared;
}

}  // namespace
}  // namespace fusedtp::cuda
