// A kernel that blocks its stream until peers have raised their flags, with one thread for each flag.
// cuStreamWaitValue32 could wait too, but it has no timeout.
#include <cstdio>

#include "kernels/cuda/common.cuh"

namespace fusedtp::cuda {
namespace {

__device__ int64_t nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void await_flags_kernel(const __grid_constant__ AwaitFlags all) {
  const AwaitFlags::Wait wait = all.waits[threadIdx.x];
  for (const int64_t start = nanoseconds();; __nanosleep(64)) {
    // The clock is read first: a kernel that was descheduled for long must look at the flag once more.
    const bool late = (nanoseconds() - start) / 1'000'000 > all.timeout_ms;
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(wait.flag) : "memory");
    if (static_cast<int32_t>(value - wait.value) >= 0) return;
    if (late) {
      printf("fusedtp: timed out waiting for rank %d of the group\n", wait.peer);
      __trap();
    }
  }
}

}  // namespace

const char* await_flags(const AwaitFlags& all, const Context& context) {
  return launch(await_flags_kernel, dim3(1), dim3(all.count), context, all);
}

}  // namespace fusedtp::cuda
