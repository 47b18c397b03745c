// For test_ptx_interpreter.py: calls of the stand-in runtime that the kernels' host code does not make.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

extern "C" void __cudaRegisterFunction(void**, const char* function, char*, const char* name);

// Launches six blocks of the kernel `test(u8, u64, u32)`. A cluster size of 0 asks for no clusters.
extern "C" const char* launch(void* out, int64_t cluster, int64_t shared_bytes) {
  static const char kernel = 0;
  __cudaRegisterFunction(nullptr, &kernel, nullptr, "test");
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributePriority}, {cudaLaunchAttributeClusterDimension}};
  attributes[1].val.clusterDim = {unsigned(cluster), 1, 1};
  const cudaLaunchConfig_t config = {6, 1, size_t(shared_bytes), nullptr, attributes, cluster ? 2u : 0u};
  uint8_t tens = 20;
  uint32_t hundreds = 300;
  void* arguments[] = {&tens, &out, &hundreds};
  const cudaError_t status = cudaLaunchKernelExC(&config, &kernel, arguments);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// A 3D map of 16-bit elements with the 128-byte swizzle. The innermost axis is first.
extern "C" const char* encode(void* out, void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                              const int64_t* box) {
  void* function;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
  if (!function) return "no driver";
  const cuuint32_t shape[] = {cuuint32_t(box[0]), cuuint32_t(box[1]), cuuint32_t(box[2])},
                   steps[] = {1, 1, 1};
  const CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function)(
      static_cast<CUtensorMap*>(out), CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, base, sizes, strides, shape, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? nullptr : "refused";
}
