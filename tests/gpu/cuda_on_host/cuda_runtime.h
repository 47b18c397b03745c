// Stands in for CUDA's header, so that a host compiler takes the kernel sources as they are.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

namespace host {

// Runs `body` once for each CUDA thread. False if a GPU would refuse the shape.
bool run_grid(dim3 grid, dim3 block, const std::function<void()>& body);
uint64_t shuffle_xor(uint64_t bits, int distance);
dim3 thread_index();

extern bool reversed;         // run blocks, and threads between barriers, last to first
extern bool last_block_only;  // for tensors too large to go through

}  // namespace host

extern dim3 blockIdx, blockDim, gridDim;
#define threadIdx (host::thread_index())

void __syncthreads();

// A shuffle always involves the whole warp here.
template <typename T>
T __shfl_xor_sync(unsigned /*mask*/, T value, int distance) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return std::bit_cast<T>(static_cast<Bits>(host::shuffle_xor(std::bit_cast<Bits>(value), distance)));
}

inline float __uint_as_float(uint32_t bits) {
  return std::bit_cast<float>(bits);
}

template <typename T>
T rsqrt(T value) {
  return 1 / std::sqrt(value);
}

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

inline const char* cudaGetErrorString(cudaError_t) {
  return "invalid configuration argument";
}

template <typename Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t) {
  static_assert(sizeof(Arguments) <= 4096, "CUDA's limit on a kernel's arguments");
  const bool ran = host::run_grid(grid, block, [&] { kernel(*static_cast<Arguments*>(arguments[0])); });
  return ran ? cudaSuccess : cudaErrorInvalidConfiguration;
}
