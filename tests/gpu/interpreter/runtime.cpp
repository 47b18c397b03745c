// Replaces the CUDA runtime, so that the kernels' real host code runs and its launches go to host.py.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <map>

// host.py declares Launch and Settings again for ctypes. Keep the two in step.
struct Launch {
  const char* name;
  void** arguments;
  dim3 grid, block, cluster;  // the cluster is zeros unless one was asked for
  size_t shared_bytes;
};

struct Settings {
  bool (*on_launch)(const Launch*);
  int (*clusters_that_fit)(int blocks, int threads);  // negative for an error
  int device, major, ptx_version;
  bool refuse_tensor_maps, hide_driver;
  void* registered;  // the last memory given to cudaHostRegister
  size_t registered_bytes;
};

Settings settings;

namespace {

constexpr int kMultiprocessors = 132, kMaxSharedBytes = 227 * 1024;

struct Function {
  const char* name;
  size_t shared_limit = 48 * 1024;
};

// Not a global, since kernels are registered by other files' constructors.
std::map<const void*, Function>& functions() {
  static std::map<const void*, Function> all;
  return all;
}

cudaError_t launch(const void* function, Launch launch) {
  if (launch.shared_bytes > functions().at(function).shared_limit) return cudaErrorInvalidValue;
  launch.name = functions().at(function).name;
  return settings.on_launch(&launch) ? cudaSuccess : cudaErrorLaunchFailure;
}

dim3 cluster_of(const cudaLaunchConfig_t& config) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const auto& shape = config.attrs[i].val.clusterDim;
    if (config.attrs[i].id == cudaLaunchAttributeClusterDimension) return {shape.x, shape.y, shape.z};
  }
  return {0, 0, 0};
}

// tensor_maps.py declares this layout again for numpy. Keep the two in step.
struct TensorMap {
  void* base;
  uint16_t magic, rank, element_bytes, swizzle_bytes;
  uint64_t sizes[5], strides[4], box[5];
};
static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

uint16_t element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return 4;
    default:
      return 0;
  }
}

// Refuses what cuda.h forbids for cuTensorMapEncodeTiled, and what the interpreter does not model.
CUresult encode(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (settings.refuse_tensor_maps || rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  TensorMap map = {base, 0x7E45, uint16_t(rank), element_bytes(type), uint16_t(swizzle ? 16 << swizzle : 0)};
  const uint64_t row_bytes = box[0] * map.element_bytes;
  bool valid = map.element_bytes && !interleave && !fill && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B;
  valid &= reinterpret_cast<uintptr_t>(out) % 64 == 0 && reinterpret_cast<uintptr_t>(base) % 16 == 0;
  valid &= row_bytes % 16 == 0 && (!swizzle || row_bytes <= map.swizzle_bytes);
  for (unsigned i = 0; i < rank; ++i) {
    valid &= sizes[i] && sizes[i] <= 1ull << 32 && box[i] && box[i] <= 256 && steps[i] == 1;
    map.sizes[i] = sizes[i];
    map.box[i] = box[i];
  }
  for (unsigned i = 0; i + 1 < rank; ++i) {
    valid &= strides[i] % 16 == 0 && strides[i] < 1ull << 40;
    map.strides[i] = strides[i];
  }
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(out, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

// What nvcc's own code calls. The last three serve <<<>>>, which the kernels do not use.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  functions()[function].name = name;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) {
  return 0;
}
cudaError_t __cudaPopCallConfiguration() {
  return cudaErrorNotSupported;
}
cudaError_t __cudaGetKernel() {
  return cudaErrorNotSupported;
}
cudaError_t __cudaLaunchKernel() {
  return cudaErrorNotSupported;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidValue ? "invalid argument" : "the stand-in runtime failed";
}

cudaError_t cudaSetDevice(int) {
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = settings.device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrMultiProcessorCount) {
    *value = kMultiprocessors;
  } else if (attribute == cudaDevAttrComputeCapabilityMajor) {
    *value = settings.major;
  } else {
    return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = settings.ptx_version;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > kMaxSharedBytes) return cudaErrorInvalidValue;
  functions().at(function).shared_limit = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* function,
                                           const cudaLaunchConfig_t* config) {
  if (config->dynamicSmemBytes > functions().at(function).shared_limit) return cudaErrorInvalidValue;
  const dim3 shape = cluster_of(*config), block = config->blockDim;
  *clusters =
      settings.clusters_that_fit(shape.x ? shape.x * shape.y * shape.z : 1, block.x * block.y * block.z);
  return *clusters < 0 ? cudaErrorUnknown : cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned) {
  settings.registered = memory;
  settings.registered_bytes = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = host;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return launch(function, {nullptr, arguments, grid, block, {0, 0, 0}, shared_bytes});
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return launch(function, {nullptr, arguments, config->gridDim, config->blockDim, cluster_of(*config),
                           config->dynamicSmemBytes});
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const bool found = !settings.hide_driver && std::strcmp(name, "cuTensorMapEncodeTiled") == 0;
  *function = found ? reinterpret_cast<void*>(encode) : nullptr;
  if (result) *result = found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}
#endif

}  // extern "C"
