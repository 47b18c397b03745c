// The kernels of a softmax whose classes are split over ranks. Each rank sums its part of a row, the ranks'
// sums are merged, and the merged statistics turn logits into their gradient.
//
// z is a logit after the scale and the cap, p its probability, and w its class's weight. All values but the
// logits and their gradient have the type W: float32, or float64 for float64 logits.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/cuda/kernels.h"

#ifdef __CUDACC__
#define FUSEDTP_ANYWHERE __host__ __device__ __forceinline__
#else
#define FUSEDTP_ANYWHERE inline __attribute__((always_inline))
#endif

namespace fusedtp::cuda {

struct Logits {
  int64_t rows, classes, pitch;
  Dtype dtype;
  const void* values;
  const int64_t* targets;  // minus this rank's first class, so they may be < 0 or >= `classes`
  const void* weights;     // a weight for each class, or null if all are 1
  double scale, cap;       // z = cap * tanh(scale * logit / cap), or with a cap of 0, scale * logit
};

template <typename W>
constexpr W kLowest = std::numeric_limits<W>::lowest();

// An exponent whose exponential is 0 even in float64. In a product x * exp(x), the factor x is clamped to
// this value, so that x = -inf gives 0 and not NaN.
constexpr int kVanishing = -1000;

// The sums over one rank's classes of one row. The fields after `picked` are computed only with `detailed`.
template <typename W>
struct RowSums {
  W top = kLowest<W>;    // the largest z, kept finite so that classes that are all -inf give no inf - inf
  W total = 0;           // the sum of exp(z - top)
  W picked = 0;          // the target's z, or 0 if another rank has the target
  W ahead = kLowest<W>;  // the largest z of a class before the target
  W weight = 0;          // the sum of w
  W spread = 0;          // the sum of w (z - top)
  W moment = 0;          // the sum of exp(z - top) (z - top)
  W squares = 0;         // the sum of exp(z - top) squared

  // Replaces `top` with `higher`, which must not be lower, and rescales the sums to match.
  template <bool kDetailed, typename Exp>
  FUSEDTP_ANYWHERE void raise_to(W higher, Exp exponential) {
    const W step = top - higher < kLowest<W> ? kLowest<W> : top - higher, factor = exponential(step);
    if constexpr (kDetailed) {
      spread += step * weight;
      moment = factor * moment + factor * step * total;
      squares *= factor * factor;
    }
    total *= factor;
    top = higher;
  }
};

// The statistics of one row over all ranks' classes. fusedtp/_core/softmax.py names these fields in the same
// order.
template <typename W>
struct RowStatistics {
  W log_prob;       // log p of the target
  W mean_log_prob;  // the mean of log p, weighted by w
  W entropy;
  W log_sum_squares;  // the log of the sum of p squared
  W is_top;           // 1 if the target is the first class with the largest z
  W top, log_total;   // log p = z - top - log_total
  // The sum of w.
  W weight;
};

// The gradient of the loss with respect to a row's first three statistics.
template <typename W>
struct RowUpstream {
  W log_prob, mean_log_prob, entropy;
};

constexpr int kRowValues = 8, kUpstreamValues = 3;
static_assert(sizeof(RowSums<float>) == kRowValues * sizeof(float) &&
              sizeof(RowStatistics<float>) == kRowValues * sizeof(float));

// Merges the ranks' sums of one row, which lie `stride` apart in `parts`. They are added in rank order, so
// all ranks get the same bits.
template <typename W>
FUSEDTP_ANYWHERE RowStatistics<W> merge_row(const RowSums<W>* parts, int ranks, int64_t stride) {
  RowSums<W> all;
  for (int rank = 0; rank < ranks; ++rank) all.top = std::fmax(all.top, parts[rank * stride].top);
  for (int rank = 0; rank < ranks; ++rank) {
    RowSums<W> part = parts[rank * stride];
    part.template raise_to<true>(all.top, [](W value) { return std::exp(value); });
    all.total += part.total;
    all.picked += part.picked;
    all.ahead = std::fmax(all.ahead, part.ahead);
    all.weight += part.weight;
    all.spread += part.spread;
    all.moment += part.moment;
    all.squares += part.squares;
  }
  const W log_total = std::log(all.total);
  return {all.picked - all.top - log_total,
          (all.weight == 0 ? 0 : all.spread / all.weight) - log_total,
          log_total - all.moment / all.total,
          std::log(all.squares) - 2 * log_total,
          static_cast<W>(all.picked == all.top && all.ahead < all.top),
          all.top,
          log_total,
          all.weight};
}

// The factors that a row's gradient needs. The gradient of z is p (common - entropy * log p) + even * w, plus
// `target` for the target class.
template <typename W>
struct RowFactors {
  FUSEDTP_ANYWHERE RowFactors(const RowStatistics<W>& row, const RowUpstream<W>& upstream)
      : target(upstream.log_prob),
        entropy(upstream.entropy),
        even(row.weight == 0 ? 0 : upstream.mean_log_prob / row.weight),
        common(-target - upstream.mean_log_prob - entropy * row.entropy) {}

  // Whether the row's whole gradient is zero, as it is for an ignored token.
  FUSEDTP_ANYWHERE static bool vanish(const RowUpstream<W>& upstream) {
    return upstream.log_prob == 0 && upstream.mean_log_prob == 0 && upstream.entropy == 0;
  }

  W target, entropy, even, common;
};

struct SumRows {
  Logits logits;
  bool detailed;
  void* sums;
};

struct MergeRows {
  int64_t rows;
  int ranks;
  const void* sums;  // [ranks, rows]
  void* statistics;
};

struct LogitGradient {
  Logits logits;
  const void *statistics, *upstream;
  void* gradient;  // may be the logits
  int64_t pitch;
};

const char* sum_rows(const SumRows& sum, const Context& context);
const char* merge_rows(const MergeRows& merge, Dtype dtype, const Context& context);
const char* logit_gradient(const LogitGradient& gradient, const Context& context);

}  // namespace fusedtp::cuda
