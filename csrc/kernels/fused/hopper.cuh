// The instructions with which the fused GEMM waits for its peers, and tells the copy engines of its progress.
#pragma once

#include <cstring>

#include "kernels/fused/tile_order.h"
#include "kernels/fused/watcher.h"

namespace fusedtp::fused {

struct Hopper {
  uint32_t* watched;

  // Reads a flag. The load has system scope, since another device's copy engine wrote the rows and the flag.
  FUSEDTP_DEVICE uint32_t acquire(const uint32_t* flag) const {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
  }

  // Orders later TMA loads after acquire(). An acquire alone orders only the generic proxy's loads, and TMA
  // reads through the async proxy.
  FUSEDTP_DEVICE void fence_loads() const { asm volatile("fence.proxy.async.global;" ::: "memory"); }

  FUSEDTP_DEVICE int64_t now_ns() const {
    int64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }

  FUSEDTP_DEVICE void pause() const { __nanosleep(100); }

  FUSEDTP_DEVICE void give_up(uint8_t rank, uint8_t shard, uint8_t piece) const {
    const Timeout timeout = {1, rank, shard, piece};
    uint32_t word;
    memcpy(&word, &timeout, sizeof(word));
    *static_cast<volatile uint32_t*>(watched) = word;
    __threadfence_system();
    for (const int64_t start = now_ns(); now_ns() - start < kTrapAfterNs;) pause();
    __trap();
  }
};

// Waits until this thread's TMA stores have reached global memory. CUTLASS's tma_store_wait is the same
// instruction with `.read`, which waits only until the shared memory may be reused.
FUSEDTP_DEVICE void finish_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Adds 1 to a counter. The release has system scope, since a stream reads the counter and a copy engine reads
// the tile.
FUSEDTP_DEVICE void count_tile(uint32_t* counter) {
  asm volatile("red.release.sys.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace fusedtp::fused
