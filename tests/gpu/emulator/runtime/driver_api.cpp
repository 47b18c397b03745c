// Stands in for the CUDA driver and NVML, as far as symmetric memory needs them. A handle to physical memory
// is a file descriptor.
#include <cuda.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>
#include <span>

#include "card.h"
#include "runtime/memory.h"
#include "runtime/process.h"

using namespace emulator;

namespace {

using Handle = CUmemGenericAllocationHandle;
using Imported = std::set<Handle>;

constexpr int kNvmlSuccess = 0, kNvmlNotSupported = 3;

bool refuses_memory = false;

}  // namespace

extern "C" {

// Devices and contexts

CUresult cuInit(unsigned) {
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED && setting("EMULATED_MULTICAST", 0);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static int only;
  *context = reinterpret_cast<CUcontext>(&only);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext) {
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an emulated driver error";
  return CUDA_SUCCESS;
}

// Memory that processes share

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

void emulated_refuse_shareable_memory(bool on) {
  refuses_memory = on;
}

CUresult cuMemCreate(Handle* handle, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
  if (refuses_memory) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = memfd_create("emulated-gpu", MFD_CLOEXEC);
  return ftruncate(*handle, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(Handle handle) {
  const auto lock = locked();
  the<Imported>().erase(handle);
  close(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shared, Handle handle, CUmemAllocationHandleType,
                                      unsigned long long) {
  *static_cast<int*>(shared) = dup(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(Handle* handle, void* shared, CUmemAllocationHandleType) {
  const auto lock = locked();
  *handle = dup(reinterpret_cast<intptr_t>(shared));
  the<Imported>().insert(*handle);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* at, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *at = reinterpret_cast<CUdeviceptr>(start);
  return start == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr at, size_t bytes, size_t offset, Handle handle, unsigned long long) {
  void* start = mmap(reinterpret_cast<void*>(at), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                     handle, offset);
  struct stat file;
  if (start == MAP_FAILED || fstat(handle, &file)) return CUDA_ERROR_INVALID_VALUE;
  const auto lock = locked();
  memory::adopt({start, bytes, current_device(), the<Imported>().contains(handle), file.st_ino});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr at, size_t) {
  memory::release(reinterpret_cast<void*>(at));
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

// The batch counts as one launch. Work runs when it is enqueued, so a wait for a missing value never ends.
CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations, unsigned) {
  Work work(stream, "cuStreamBatchMemOp", Work::kCopy);
  for (const CUstreamBatchMemOpParams& each : std::span(operations, count)) {
    work.seconds += card::kFlag;
    if (each.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
      work.raise_flag(reinterpret_cast<uint32_t*>(each.writeValue.address), each.writeValue.value);
      continue;
    }
    if (each.operation != CU_STREAM_MEM_OP_WAIT_VALUE_32 || each.waitValue.flags != CU_STREAM_WAIT_VALUE_GEQ)
      return CUDA_ERROR_NOT_SUPPORTED;
    const auto* counter = reinterpret_cast<const uint32_t*>(each.waitValue.address);
    if (*counter != each.waitValue.value)
      fail("a stream waits for %u, but the kernels so far count to %u", each.waitValue.value, *counter);
    work.after_flag(counter, *counter);
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr at, cuuint32_t value, unsigned) {
  Work work(stream, "cuStreamWriteValue32", Work::kCopy);
  work.seconds = card::kFlag;
  work.raise_flag(reinterpret_cast<uint32_t*>(at), value);
  return CUDA_SUCCESS;
}

// NVML

int nvmlInit() {
  return kNvmlSuccess;
}

int nvmlInit_v2() {
  return kNvmlSuccess;
}

int nvmlDeviceGetCount_v2(int* count) {
  *count = device_count();
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** handle) {
  *handle = &current_device();
  return kNvmlSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return kNvmlNotSupported;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return kNvmlNotSupported;
}

int nvmlDeviceGetComputeRunningProcesses() {
  return kNvmlNotSupported;
}

int nvmlSystemGetCudaDriverVersion_v2() {
  return kNvmlNotSupported;
}

// torch presets the state to "no fabric", and 2.11 requires the call itself to succeed.
int nvmlDeviceGetGpuFabricInfoV() {
  return kNvmlSuccess;
}

}  // extern "C"
