// Prefetches a thread's inputs to the norms' backward pass into shared memory, some rows before they are
// used.
//
// Prefetching into registers would not work: when ptxas is short of registers, it issues such loads late or
// waits for them early. A thread reads only what it has copied itself, so the queue needs no barrier.
#pragma once

#include "kernels/cuda/norm_backward.cuh"

namespace fusedtp::cuda {

// The block must be a single team of whole warps, with kWarpBytes of dynamic shared memory for each warp. A
// thread first pushes kDepth rows, and then one more after each pop.
template <typename T, int N, int K>
class RowQueue {
  using W = Wide<T>;

  struct Stage {
    Pack<T, N> x[K][kWarp], dy[K][kWarp];
    W saved[2][kWarp];
  };

 public:
  static constexpr int kDepth = 2;
  static constexpr int kWarpBytes = kDepth * sizeof(Stage);

  // The queue holds the tile that begins at column `start`, of each row that is pushed.
  __device__ __forceinline__ RowQueue(const Backward<W>& job, int64_t start)
      : job_(job), tile_(job.norm, 0, start) {}

  // A row past the end copies nothing, and must not be popped.
  __device__ __forceinline__ void push(int64_t row) {
    if (row < job_.norm.rows) {
      Stage& to = stage(pushed_);
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (!tile_.has(k)) continue;
        const int64_t offset = row * job_.norm.width + tile_.offset(k);
        copy(to.x[k][lane()], static_cast<const T*>(job_.norm.x) + offset);
        copy(to.dy[k][lane()], static_cast<const T*>(job_.dy) + offset);
      }
      copy(to.saved[0][lane()], job_.saved + 2 * row);
      copy(to.saved[1][lane()], job_.saved + 2 * row + 1);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    ++pushed_;
  }

  __device__ __forceinline__ Inputs<T, N, K> pop() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kDepth - 1) : "memory");
    const Stage& from = stage(pushed_ - kDepth);
    Inputs<T, N, K> in = {};
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (tile_.has(k)) in.x[k] = from.x[k][lane()], in.dy[k] = from.dy[k][lane()];
    }
    in.mean = from.saved[0][lane()], in.scale = from.saved[1][lane()];
    return in;
  }

 private:
  __device__ __forceinline__ static unsigned lane() { return threadIdx.x % kWarp; }

  __device__ __forceinline__ static Stage& stage(unsigned index) {
    extern __shared__ __align__(128) uint4 queued_rows[];
    return reinterpret_cast<Stage*>(queued_rows)[threadIdx.x / kWarp * kDepth + index % kDepth];
  }

  // Only copies of 16 bytes can bypass the L1 cache.
  template <typename Value>
  __device__ __forceinline__ static void copy(Value& to, const void* from) {
    const uint32_t shared = __cvta_generic_to_shared(&to);
    const size_t global = __cvta_generic_to_global(from);
    if constexpr (sizeof(Value) == kLoadBytes) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared), "l"(global), "n"(sizeof(Value))
                   : "memory");
    }
  }

  const Backward<W>& job_;
  const Tile<N, K> tile_;
  unsigned pushed_ = 0;
};

}  // namespace fusedtp::cuda
