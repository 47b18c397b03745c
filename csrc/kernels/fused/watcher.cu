#include <cuda_runtime.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <cstdio>
#include <thread>

#include "kernels/fused/watcher.h"

namespace fusedtp::fused {
namespace {

// The page is ordinary memory that is registered with CUDA. Memory from cudaHostAlloc would be freed when the
// context ends, while the thread still reads it.
struct alignas(4096) Page {
  std::atomic<uint32_t> word;
};

void watch(const Page* page) {
  while (page->word == 0) std::this_thread::sleep_for(std::chrono::nanoseconds(kWatchEveryNs));
  const auto timeout = std::bit_cast<Timeout>(page->word.load());
  std::fprintf(
      stderr,
      "fusedtp: rank %d timed out in the fused GEMM, waiting for piece %d from rank %d. That rank has "
      "died, is stuck, or runs another operation. A CUDA error follows.\n",
      timeout.rank, timeout.piece, timeout.shard);
}

}  // namespace

const char* watched_word(uint32_t** word) {
  static Page* const page = new Page{};
  static const cudaError_t registered = [] {
    std::thread(watch, page).detach();
    return cudaHostRegister(page, sizeof(Page), cudaHostRegisterPortable | cudaHostRegisterMapped);
  }();
  const cudaError_t status = registered == cudaSuccess ? cudaHostGetDevicePointer(word, page, 0) : registered;
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace fusedtp::fused
