// The norms' weight and bias gradients: adds up the blocks' column sums in a fixed order, and rounds once.
#include <algorithm>

#include "kernels/cuda/common.cuh"
#include "kernels/cuda/norm.h"

namespace fusedtp::cuda {
namespace {

// The partials are small and still in the cache, so latency is what counts: many threads share each column.
constexpr int kColumns = 32, kSlices = 16;
constexpr int kBlocksPerMultiprocessor = 4;

struct Gradients {
  const void* partials;
  int64_t rows, width;
  int64_t pitch;  // values between rows of `partials`
  void* out[2];   // the weight's and the bias's gradient, selected by blockIdx.y
};

template <typename T>
__global__ void __launch_bounds__(kColumns* kSlices)
    norm_parameters_kernel(const __grid_constant__ Gradients job) {
  using W = Wide<T>;
  __shared__ W slices[kSlices][kColumns];
  T* out = static_cast<T*>(job.out[blockIdx.y]);
  if (!out) return;
  const W* partials = static_cast<const W*>(job.partials) + blockIdx.y * job.width;
  for (int64_t start = blockIdx.x * kColumns; start < job.width; start += gridDim.x * kColumns) {
    const int64_t column = start + threadIdx.x;
    W total = 0;
    if (column < job.width) {
#pragma unroll 4
      for (int64_t row = threadIdx.y; row < job.rows; row += kSlices)
        total += partials[row * job.pitch + column];
    }
    slices[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y == 0 && column < job.width) {
#pragma unroll
      for (int slice = 1; slice < kSlices; ++slice) total += slices[slice][threadIdx.x];
      out[column] = static_cast<T>(total);
    }
    __syncthreads();
  }
}

}  // namespace

const char* norm_parameter_gradients(const Norm& norm, const NormBackward& backward, void* dweight,
                                     void* dbias, const Context& context) {
  if (norm.width == 0 || (!dweight && !dbias)) return nullptr;
  if (dbias && !backward.sums_bias) return "the bias's gradient was not summed";
  const Gradients job = {backward.partials,
                         backward.partial_rows,
                         norm.width,
                         (1 + backward.sums_bias) * norm.width,
                         {dweight, dbias}};
  const dim3 grid(
      std::min<int64_t>(divide_up(norm.width, kColumns), context.multiprocessors * kBlocksPerMultiprocessor),
      dbias ? 2 : 1);
  return with_type(norm.dtype, [&]<typename T>(T) {
    return launch(norm.wide_parameters ? norm_parameters_kernel<Wide<T>> : norm_parameters_kernel<T>, grid,
                  dim3(kColumns, kSlices), context, job);
  });
}

}  // namespace fusedtp::cuda
