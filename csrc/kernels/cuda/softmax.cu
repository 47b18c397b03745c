// The softmax kernels. A block works on one row, and each kernel reads each logit once. Rows may have any
// alignment: the few values before the first 16-byte boundary and after the last are loaded one by one.
#include <algorithm>

#include "kernels/cuda/common.cuh"
#include "kernels/cuda/softmax.h"

namespace fusedtp::cuda {
namespace {

constexpr int kWarpThreads = 32, kMostThreads = 512, kMergeThreads = 128;

// The packs that a thread loads before it uses the first. With float64 or a cap the kernels are bound by
// arithmetic, so more packs would only cost registers and code.
template <typename T, bool kCapped>
constexpr int kInFlight = sizeof(T) == 8 ? 1 : 4 / (1 + kCapped);

// The minimum of blocks on a multiprocessor, for __launch_bounds__. With 0 ptxas chooses, and for float64 it
// would spill registers to fit more blocks.
template <typename T>
constexpr int kFewestBlocks = sizeof(T) == 8 ? 1 : 0;

// exp(), which for float uses the hardware's approximation. To keep up with memory, a half-precision logit
// may take under 20 instructions, and expf alone takes 8.
struct Exponential {
  __device__ __forceinline__ double operator()(double value) const { return std::exp(value); }
  __device__ __forceinline__ float operator()(float value) const {
    value *= 1.44269504f;
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return std::exp2(value);
#endif
  }
};

// a * b, never fused into an FMA with a later addition. z must round the same way wherever it is computed, or
// z - top would not be 0 for the largest logit.
template <typename W>
__device__ __forceinline__ W rounded_product(W a, W b) {
#ifdef __CUDA_ARCH__
  return sizeof(W) == 8 ? static_cast<W>(__dmul_rn(a, b)) : static_cast<W>(__fmul_rn(a, b));
#else
  return a * b;
#endif
}

template <typename W, bool kCapped>
struct Transform {
  __device__ __forceinline__ explicit Transform(const Logits& logits)
      : scale(logits.scale), cap(logits.cap), inner(kCapped ? scale / cap : scale) {}

  // Returns z for this logit, and sets `slope` to the derivative of z with respect to the logit.
  __device__ __forceinline__ W operator()(W logit, W& slope) const {
    slope = scale;
    if constexpr (!kCapped) return rounded_product(scale, logit);
    const W squashed = std::tanh(inner * logit);
    slope *= 1 - squashed * squashed;
    return rounded_product(cap, squashed);
  }

  W scale, cap, inner;
};

// Calls body(first column, pack) for this thread's share of a row, in packs of 16 bytes or of one value. If
// `packs` is false, every pack has one value.
template <int kPacks, typename T, typename Body>
__device__ __forceinline__ void for_each_pack(const T* row, int classes, bool packs, Body body) {
  constexpr int N = kLanes<T>;
  const int threads = blockDim.x;
  const int head = -reinterpret_cast<uintptr_t>(row) % kLoadBytes / sizeof(T);
  const int count = packs && classes > head ? (classes - head) / N : 0;
  const int end = head + count * N, step = threads * N;
#pragma unroll 1
  for (int first = head + threadIdx.x * N; first < end; first += kPacks * step) {
    Pack<T, N> loaded[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int column = first + k * step;
      loaded[k] = k == 0 || column < end ? Pack<T, N>::load(row, column) : Pack<T, N>{};
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int column = first + k * step;
      if (k == 0 || column < end) body(column, loaded[k]);
    }
  }
#pragma unroll 1
  for (int index = threadIdx.x; index < classes - count * N; index += threads) {
    const int column = index < head ? index : index + count * N;
    body(column, Pack<T, 1>::load(row, column));
  }
}

// Reduces `values` over the block with `combine`, in a fixed order. The results replace `values` in the
// threads that pass `wanted`.
template <typename W, int Count, typename Combine>
__device__ __forceinline__ void over_block(W (&values)[Count], W (*shared)[Count], bool wanted,
                                           Combine combine) {
#pragma unroll
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      values[i] = combine(values[i], __shfl_xor_sync(0xffffffffu, values[i], distance));
  }
  if (blockDim.x == kWarpThreads) return;
  if (threadIdx.x % kWarpThreads == 0) {
#pragma unroll
    for (int i = 0; i < Count; ++i) shared[threadIdx.x / kWarpThreads][i] = values[i];
  }
  __syncthreads();
  if (!wanted) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = shared[0][i];
#pragma unroll 1
  for (unsigned warp = 1; warp < blockDim.x / kWarpThreads; ++warp) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = combine(values[i], shared[warp][i]);
  }
}

// Calls `body` with a function that maps i to the weight of class first + i. So the test for null weights is
// one branch for a whole pack.
template <typename W, typename Body>
__device__ __forceinline__ void with_weights(const W* weights, int first, Body body) {
  if (weights) return body([from = weights + first](int i) { return from[i]; });
  body([](int) { return W{1}; });
}

// The target of this block's row, clamped to -1 if it is before this rank's classes, and to `classes` if it
// is after them.
__device__ __forceinline__ int target_of(const Logits& logits) {
  const int64_t target = logits.targets[blockIdx.x];
  return target < 0 ? -1 : target > logits.classes ? logits.classes : target;
}

template <typename T, bool kCapped, bool kDetailed>
__global__ void __launch_bounds__(kMostThreads, kFewestBlocks<T>)
    sum_rows_kernel(const __grid_constant__ SumRows sum) {
  using W = Wide<T>;
  const Logits& logits = sum.logits;
  const T* row = static_cast<const T*>(logits.values) + blockIdx.x * logits.pitch;
  const W* weights = static_cast<const W*>(logits.weights);
  const Transform<W, kCapped> transform(logits);
  const int classes = logits.classes, target = target_of(logits);

  RowSums<W> own;
  W slope;
  for_each_pack<kInFlight<T, kCapped>>(row, classes, true, [&]<int N>(int column, const Pack<T, N>& pack) {
    W z[N];
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = transform(pack[i], slope);
    W top = z[0];
#pragma unroll
    for (int i = 1; i < N; ++i) top = std::fmax(top, z[i]);
    if (top > own.top) own.template raise_to<kDetailed>(top, Exponential{});
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const W below = z[i] - own.top, term = Exponential{}(below);
      own.total += term;
      if constexpr (kDetailed) {
        own.moment += term * std::fmax(below, W{kVanishing});
        own.squares += term * term;
      }
    }
    if constexpr (kDetailed) {
      if (column + N <= target) {
        own.ahead = std::fmax(own.ahead, top);
      } else if (column < target) {
#pragma unroll
        for (int i = 0; i < N; ++i) own.ahead = std::fmax(own.ahead, column + i < target ? z[i] : own.ahead);
      }
      with_weights(weights, column, [&](auto weight) {
#pragma unroll
        for (int i = 0; i < N; ++i) own.weight += weight(i), own.spread += weight(i) * (z[i] - own.top);
      });
    }
  });
  if (threadIdx.x == 0 && 0 <= target && target < classes)
    own.picked = transform(Pack<T, 1>::load(row, target)[0], slope);

  constexpr int kWarps = kMostThreads / kWarpThreads, kMaxima = kDetailed ? 2 : 1,
                kTotals = kDetailed ? 5 : 1;
  __shared__ W shared_maxima[kWarps][kMaxima], shared_totals[kWarps][kTotals];
  W maxima[kMaxima] = {own.top};
  if constexpr (kDetailed) maxima[1] = own.ahead;
  over_block(maxima, shared_maxima, true, [](W a, W b) { return std::fmax(a, b); });
  own.template raise_to<kDetailed>(maxima[0], Exponential{});

  W totals[kTotals] = {own.total};
  if constexpr (kDetailed)
    totals[1] = own.weight, totals[2] = own.spread, totals[3] = own.moment, totals[4] = own.squares;
  over_block(totals, shared_totals, threadIdx.x == 0, [](W a, W b) { return a + b; });
  own.total = totals[0];
  if constexpr (kDetailed)
    own = {own.top, totals[0], own.picked, maxima[1], totals[1], totals[2], totals[3], totals[4]};
  if (threadIdx.x == 0) static_cast<RowSums<W>*>(sum.sums)[blockIdx.x] = own;
}

template <typename W>
__global__ void __launch_bounds__(kMergeThreads) merge_rows_kernel(const __grid_constant__ MergeRows merge) {
  const int64_t row = static_cast<int64_t>(blockIdx.x) * kMergeThreads + threadIdx.x;
  if (row >= merge.rows) return;
  static_cast<RowStatistics<W>*>(merge.statistics)[row] =
      merge_row(static_cast<const RowSums<W>*>(merge.sums) + row, merge.ranks, merge.rows);
}

// A thread writes only where it has read, so the gradient may replace the logits.
template <typename T, bool kCapped>
__global__ void __launch_bounds__(kMostThreads, kFewestBlocks<T>)
    logit_gradient_kernel(const __grid_constant__ LogitGradient gradient) {
  using W = Wide<T>;
  const Logits& logits = gradient.logits;
  const T* row = static_cast<const T*>(logits.values) + blockIdx.x * logits.pitch;
  T* out = static_cast<T*>(gradient.gradient) + blockIdx.x * gradient.pitch;
  const RowUpstream<W> upstream = static_cast<const RowUpstream<W>*>(gradient.upstream)[blockIdx.x];
  if (RowFactors<W>::vanish(upstream)) {  // the loaded packs are unused, so the compiler drops the loads
    return for_each_pack<1>(out, logits.classes, true, [&]<int N>(int column, const Pack<T, N>&) {
      const W zeros[N] = {};
      Pack<T, N>::store(out, column, zeros);
    });
  }

  const RowStatistics<W> statistics = static_cast<const RowStatistics<W>*>(gradient.statistics)[blockIdx.x];
  const RowFactors<W> factors(statistics, upstream);
  const W* weights = static_cast<const W*>(logits.weights);
  const Transform<W, kCapped> transform(logits);
  const int target = target_of(logits);
  const bool packs = (reinterpret_cast<uintptr_t>(row) ^ reinterpret_cast<uintptr_t>(out)) % kLoadBytes == 0;
  for_each_pack<kInFlight<T, kCapped>>(
      row, logits.classes, packs, [&]<int N>(int column, const Pack<T, N>& pack) {
        W values[N], slopes[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const W log_p = transform(pack[i], slopes[i]) - statistics.top - statistics.log_total;
          values[i] =
              Exponential{}(log_p) * (factors.common - factors.entropy * std::fmax(log_p, W{kVanishing}));
        }
        if (factors.even != 0) {
          with_weights(weights, column, [&](auto weight) {
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] += factors.even * weight(i);
          });
        }
        if (static_cast<unsigned>(target - column) < N) {
#pragma unroll
          for (int i = 0; i < N; ++i) values[i] += target - column == i ? factors.target : 0;
        }
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] *= slopes[i];
        Pack<T, N>::store(out, column, values);
      });
}

// Sizes the block so that each thread gets about eight packs, which makes a row's fixed costs small in
// comparison.
template <typename T>
dim3 threads_for(const Logits& logits) {
  const int64_t warps = divide_up(logits.classes, 8 * kLanes<T> * kWarpThreads);
  return dim3(std::clamp<int64_t>(warps * kWarpThreads, kWarpThreads, kMostThreads));
}

}  // namespace

const char* sum_rows(const SumRows& sum, const Context& context) {
  return with_type(sum.logits.dtype, [&]<typename T>(T) {
    const auto capped = sum.detailed ? sum_rows_kernel<T, true, true> : sum_rows_kernel<T, true, false>;
    const auto plain = sum.detailed ? sum_rows_kernel<T, false, true> : sum_rows_kernel<T, false, false>;
    return launch(sum.logits.cap ? capped : plain, dim3(sum.logits.rows), threads_for<T>(sum.logits), context,
                  sum);
  });
}

const char* merge_rows(const MergeRows& merge, Dtype dtype, const Context& context) {
  return launch(dtype == Dtype::kFloat64 ? merge_rows_kernel<double> : merge_rows_kernel<float>,
                dim3(divide_up(merge.rows, kMergeThreads)), dim3(kMergeThreads), context, merge);
}

const char* logit_gradient(const LogitGradient& gradient, const Context& context) {
  const Logits& logits = gradient.logits;
  return with_type(logits.dtype, [&]<typename T>(T) {
    return launch(logits.cap ? logit_gradient_kernel<T, true> : logit_gradient_kernel<T, false>,
                  dim3(logits.rows), threads_for<T>(logits), context, gradient);
  });
}

}  // namespace fusedtp::cuda
