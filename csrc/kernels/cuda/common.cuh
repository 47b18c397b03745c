// What the kernels share: wide loads, accumulation types, dtype dispatch and the launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "kernels/cuda/kernels.h"

namespace fusedtp::cuda {

template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr int kLoadBytes = 16;

template <typename T>
constexpr int kLanes = kLoadBytes / sizeof(T);

// A pack is N values that are loaded or stored together: either one value, or a multiple of 16 bytes.
// Half-precision values stay two to a register until they are converted. As an array of T, each would take a
// register, and unpacking them would have to wait for the load.
template <typename T, int N>
struct alignas(N == 1 ? sizeof(T) : kLoadBytes) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];

  __device__ __forceinline__ static Pack load(const void* base, int64_t offset) {
    const auto* pack = reinterpret_cast<const Pack*>(static_cast<const T*>(base) + offset);
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(pack));  // for sm_100, nvcc otherwise emits some generic loads
#endif
    return *pack;
  }

  __device__ __forceinline__ Wide<T> operator[](int i) const {
    if constexpr (!kPaired) {
      return static_cast<Wide<T>>(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      return static_cast<float>(__ushort_as_half(words[i / 2] >> i % 2 * 16));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    }
  }

  // Rounds `values` to T and writes them.
  __device__ __forceinline__ static void store(void* base, int64_t offset, const Wide<T> (&values)[N]) {
    Pack pack;
    if constexpr (kPaired) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const auto keep = [&](const auto two) { memcpy(&pack.words[i / 2], &two, sizeof(two)); };
        if constexpr (std::is_same_v<T, __half>) {
          keep(__floats2half2_rn(values[i], values[i + 1]));
        } else {
          keep(__floats2bfloat162_rn(values[i], values[i + 1]));
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) pack.words[i] = static_cast<T>(values[i]);
    }
    *reinterpret_cast<Pack*>(static_cast<T*>(base) + offset) = pack;
  }
};

constexpr int64_t divide_up(int64_t count, int64_t by) {
  return (count + by - 1) / by;
}

inline bool aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kLoadBytes == 0;
}

// Calls `body` with a value of the element type.
template <typename Body>
const char* with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat64:
      return body(double{});
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kBFloat16:
      return body(__nv_bfloat16{});
    case Dtype::kFloat16:
      return body(__half{});
  }
  return "unknown dtype";
}

template <typename Arguments>
const char* launch(void (*kernel)(Arguments), dim3 grid, dim3 block, const Context& context,
                   Arguments arguments) {
  void* pointers[] = {&arguments};
#if __CUDACC_VER_MAJOR__ == 12  // early CUDA 12 has no overload for a function pointer
  const auto function = reinterpret_cast<const void*>(kernel);
#else
  const auto function = kernel;
#endif
  const cudaError_t status =
      cudaLaunchKernel(function, grid, block, pointers, 0, static_cast<cudaStream_t>(context.stream));
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace fusedtp::cuda
