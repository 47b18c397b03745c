// Helpers that turn tensors into the plain arguments that the CUDA kernels take, and launch those kernels.
#pragma once

#include <ATen/ATen.h>

#ifdef FUSEDTP_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

#include "kernels/cuda/kernels.h"

namespace fusedtp {

inline const void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

inline cuda::Dtype kernel_dtype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return cuda::Dtype::kFloat64;
    case at::kFloat:
      return cuda::Dtype::kFloat32;
    case at::kBFloat16:
      return cuda::Dtype::kBFloat16;
    case at::kHalf:
      return cuda::Dtype::kFloat16;
    default:
      TORCH_CHECK_TYPE(false, "fusedtp: expected a floating-point tensor, got ", tensor.scalar_type());
  }
}

[[noreturn]] inline void refuse_device(const at::Tensor& tensor) {
  TORCH_CHECK(false, "fusedtp: this build has no kernels for tensors on ", tensor.device(),
              ". With a CUDA build of torch, put nvcc on PATH or set CUDA_HOME, and start again.");
}

#ifdef FUSEDTP_CUDA

inline void check_launch(const char* error, const char* kernel) {
  TORCH_CHECK(error == nullptr, "fusedtp: ", kernel, " failed: ", error);
}

// The Context for a launch on the current stream of the tensor's device, which must be the current device.
inline cuda::Context cuda_context(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) refuse_device(tensor);
  cuda::Context context = {c10::cuda::getCurrentCUDAStream(tensor.get_device()).stream(), 0};
  const cudaError_t status =
      cudaDeviceGetAttribute(&context.multiprocessors, cudaDevAttrMultiProcessorCount, tensor.get_device());
  check_launch(status == cudaSuccess ? nullptr : cudaGetErrorString(status), "reading the device's size");
  return context;
}

#define FUSEDTP_LAUNCH(tensor, kernel, ...) \
  check_launch(cuda::kernel(__VA_ARGS__, cuda_context(tensor)), #kernel)
#else
#define FUSEDTP_LAUNCH(tensor, kernel, ...) refuse_device(tensor)
#endif

}  // namespace fusedtp
