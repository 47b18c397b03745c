// Sums a pair of values over all the threads of a thread-block cluster, in any number of rounds. Needs sm_90.
#pragma once

#include "kernels/cuda/rows.cuh"

namespace fusedtp::cuda {

// Each warp stores its pair into the shared memory of every block, and the store itself counts towards that
// block's mbarrier. Every warp then adds up all the pairs in the same order, so all get the same bits. A
// cluster barrier in each round would cost more: its release waits for the thread's stores to global memory.
//
// The rounds alternate between two buffers, and need no signal that a buffer is free. A warp sends round r +
// 2 only once it has received round r + 1 from every warp, and each warp sent that after reading round r.
//
// Every thread of the cluster calls open(), then send() and receive() in turn, then close(). The cluster has
// two blocks or more, of whole warps, along x.
template <typename W, int kMostWarps>
class ClusterSum {
 public:
  __device__ __forceinline__ static unsigned rank() { return __clusterRelativeBlockRank(); }
  __device__ __forceinline__ static unsigned blocks() { return __clusterSizeInBlocks(); }

  // Sets up the barriers and waits for the whole cluster, since no block may be written to before it has done
  // so.
  __device__ __forceinline__ void open() {
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(&shared().full[threadIdx.x]))
                   : "memory");
    }
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
  }

  __device__ __forceinline__ void send(const W (&values)[2]) {
    const Pair pair = over_warp({values[0], values[1]});
    const uint32_t full = address(&shared().full[round_ % 2]);
    // Other warps' pairs may arrive before this. That is safe, since the barrier's phase cannot complete
    // without this one arrival.
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full),
                   "r"(warps() * static_cast<unsigned>(sizeof(Pair)))
                   : "memory");
    }
    const unsigned to = threadIdx.x % kWarp, warp = (rank() * blockDim.x + threadIdx.x) / kWarp;
    if (to < blocks())
      store(in_block(address(&shared().pairs[round_ % 2][warp]), to), pair, in_block(full, to));
  }

  __device__ __forceinline__ void receive(W (&totals)[2]) {
    wait();
    Pair total = {};
#pragma unroll
    for (int first = 0; first < kMostWarps; first += kWarp) {
      const unsigned warp = first + threadIdx.x % kWarp;
      if (warp >= warps()) continue;
      const Pair pair = shared().pairs[round_ % 2][warp];
      total.first += pair.first, total.second += pair.second;
    }
    total = over_warp(total);
    totals[0] = total.first, totals[1] = total.second;
    ++round_;
  }

  // Waits for the whole cluster, since no block may exit while a store between two blocks is in flight. Once
  // all threads are here, every store has been received.
  __device__ __forceinline__ void close() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
  }

 private:
  struct alignas(2 * sizeof(W)) Pair {
    W first, second;
  };

  struct Shared {
    Pair pairs[2][kMostWarps];
    uint64_t full[2];
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ __forceinline__ static unsigned warps() { return blocks() * (blockDim.x / kWarp); }

  __device__ __forceinline__ static uint32_t address(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
  }

  __device__ __forceinline__ static uint32_t in_block(uint32_t own, unsigned rank) {
    uint32_t theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(own), "r"(rank));
    return theirs;
  }

  __device__ __forceinline__ static Pair over_warp(Pair pair) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      pair.first += __shfl_xor_sync(0xffffffffu, pair.first, distance);
      pair.second += __shfl_xor_sync(0xffffffffu, pair.second, distance);
    }
    return pair;
  }

  __device__ __forceinline__ static void store(uint32_t to, Pair pair, uint32_t full) {
    if constexpr (std::is_same_v<W, float>) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(to),
          "f"(pair.first), "f"(pair.second), "r"(full)
          : "memory");
    } else {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [%0], {%1, %2}, [%3];" ::"r"(to),
          "d"(pair.first), "d"(pair.second), "r"(full)
          : "memory");
    }
  }

  // The wait itself acquires. A relaxed wait and a fence would be slower: ptxas makes the fence wait for the
  // thread's cp.async copies, even if it is restricted to shared memory.
  __device__ __forceinline__ void wait() const {
    const uint32_t full = address(&shared().full[round_ % 2]), parity = round_ / 2 % 2;
    uint32_t landed;
    do {
      asm volatile(
          "{\n"
          ".reg .pred p;\n"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
          "selp.u32 %0, 1, 0, p;\n"
          "}"
          : "=r"(landed)
          : "r"(full), "r"(parity)
          : "memory");
    } while (!landed);
  }

  unsigned round_ = 0;
};

}  // namespace fusedtp::cuda
