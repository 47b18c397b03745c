// The norms' forward pass: row statistics, their merge over ranks, and the normalised output.
#include "kernels/cuda/rows.cuh"

namespace fusedtp::cuda {
namespace {

// The packs that a thread holds. With 16-byte packs that is 64 bytes, which for 1024 threads on a
// multiprocessor keeps enough loads in flight to cover DRAM's latency.
template <int N>
constexpr int kPacks = N > 1 ? 4 : 8;

template <typename W>
struct Moments {
  W mean, squares;  // `squares` is the sum of the squared deviations from the mean

  // Merges `other` in by Chan's formula. These moments cover `before` values so far, and `other` covers the
  // fraction `share` of the values after the merge.
  __device__ __forceinline__ void merge(Moments other, W before, W share) {
    const W gap = other.mean - mean;
    mean += gap * share;
    squares += other.squares + (gap * share) * (gap * before);
  }
};

// Computes a tile's moments in two passes over the registers. The second pass also sums the deviations
// themselves. That sum would be zero but for the rounding of the first pass's mean, so it is used to correct
// the mean.
template <typename T, int N, int K>
__device__ __forceinline__ Moments<Wide<T>> tile_moments(const Tile<N, K>& tile, const Pack<T, N> (&x)[K],
                                                         bool centred, TeamSum<Wide<T>>& team_sum) {
  using W = Wide<T>;
  W mean = 0, reciprocal = 0;
  if (centred) {
    W total[1] = {};
#pragma unroll
    for (int i = 0; i < K * N; ++i) total[0] += x[i / N][i % N];
    team_sum(total);
    reciprocal = 1 / static_cast<W>(tile.columns ? tile.columns : 1);
    mean = total[0] * reciprocal;
  }
  W sums[2] = {};
#pragma unroll
  for (int k = 0; k < K; ++k) {
    if (!tile.has(k)) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const W deviation = x[k][i] - mean;
      sums[0] += deviation;
      sums[1] += deviation * deviation;
    }
  }
  team_sum(sums);
  if (!centred) return {0, sums[1]};
  const W correction = sums[0] * reciprocal, squares = sums[1] - sums[0] * correction;
  return {mean + correction, squares < 0 ? 0 : squares};
}

// Computes a row's moments, reading the row once. Its last tile is left in `tile` and `x`.
template <typename T, int N, int K>
__device__ __forceinline__ Moments<Wide<T>> row_moments(const Norm& norm, int64_t row, Tile<N, K>& tile,
                                                        Pack<T, N> (&x)[K], TeamSum<Wide<T>>& team_sum) {
  using W = Wide<T>;
  Moments<W> moments = {};
  while (true) {
    tile.load(norm.x, x);
    const Moments<W> part = tile_moments(tile, x, norm.centred, team_sum);
    if (tile.start == 0) {
      moments = part;
    } else {
      const W before = tile.start;
      moments.merge(part, before, tile.columns / (before + tile.columns));
    }
    if (tile.start + tile.span() >= norm.width) return moments;
    tile = {norm, row, tile.start + tile.span()};
  }
}

struct Statistics {
  Norm norm;
  void* out;
};

template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    norm_statistics_kernel(const __grid_constant__ Statistics job) {
  const Norm& norm = job.norm;
  TeamSum<Wide<T>> team_sum;
  for_each_row(norm, [&](int64_t row) {
    Tile<N, kPacks<N>> tile(norm, row, 0);
    Pack<T, N> x[kPacks<N>];
    const auto moments = row_moments(norm, row, tile, x, team_sum);
    if (threadIdx.x == 0 && row < norm.rows) static_cast<Moments<Wide<T>>*>(job.out)[row] = moments;
  });
}

template <typename W>
struct Forward {
  Norm norm;
  const void* bias;
  const Moments<W>* statistics;
  void* y;
  W* saved;
  W eps, reciprocal_width;
  // The ranks that have columns, with what Moments::merge needs for each.
  int parts;
  struct {
    int64_t offset;
    W before, share;
  } part[kMaxNormRanks];
};

template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    norm_forward_kernel(const __grid_constant__ Forward<Wide<T>> job) {
  using W = Wide<T>;
  constexpr int K = kPacks<N>;
  const Norm& norm = job.norm;
  TeamSum<W> team_sum;
  for_each_row(norm, [&](int64_t row) {
    Tile<N, K> tile(norm, row, 0);
    Pack<T, N> x[K];
    Moments<W> moments = {};
    if (job.statistics) {
      tile.load(norm.x, x);  // this load overlaps with the merge below
      if (row >= norm.rows) return;
#pragma unroll 4
      for (int i = 0; i < job.parts; ++i) {
        moments.merge(job.statistics[job.part[i].offset + row], job.part[i].before, job.part[i].share);
      }
    } else {
      moments = row_moments(norm, row, tile, x, team_sum);
    }
    const W scale = rsqrt(moments.squares * job.reciprocal_width + job.eps);
    if (threadIdx.x == 0 && row < norm.rows) {
      job.saved[2 * row] = moments.mean;
      job.saved[2 * row + 1] = scale;
    }

    // If this kernel has just read the row for its statistics, it writes the tiles from last to first, since
    // the last ones are the likeliest to be still in the cache.
    const int step = job.statistics ? tile.span() : -tile.span();
    while (true) {
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (!tile.has(k)) continue;
        W weight[N], y[N];
        load_parameter<T>(norm, norm.weight, tile.column(k), 1, weight);
        load_parameter<T>(norm, job.bias, tile.column(k), 0, y);
#pragma unroll
        for (int i = 0; i < N; ++i) y[i] += (x[k][i] - moments.mean) * scale * weight[i];
        Pack<T, N>::store(job.y, tile.offset(k), y);
      }
      if (tile.start + step < 0 || tile.start + step >= norm.width) break;
      tile = {norm, row, tile.start + step};
      tile.load(norm.x, x);
    }
  });
}

template <typename W>
Forward<W> prepare(const Norm& norm, const NormForward& forward) {
  Forward<W> job = {};
  job.norm = norm;
  job.bias = forward.bias;
  job.statistics = static_cast<const Moments<W>*>(forward.statistics);
  job.y = forward.y;
  job.saved = static_cast<W*>(forward.saved);
  job.eps = forward.eps;
  job.reciprocal_width = 1.0 / std::max<int64_t>(norm.total_width, 1);
  double before = 0;
  for (int rank = 0; forward.statistics && rank < forward.ranks; ++rank) {
    const double width = forward.widths[rank];
    if (width == 0) continue;
    job.part[job.parts++] = {rank * norm.rows, static_cast<W>(before),
                             static_cast<W>(width / (before + width))};
    before += width;
  }
  return job;
}

}  // namespace

const char* norm_statistics(const Norm& norm, void* statistics, const Context& context) {
  return with_packs(norm, [&]<typename T, int N>(T, std::integral_constant<int, N>) {
    return launch_rows(norm_statistics_kernel<T, N>, norm, N, kPacks<N>, context,
                       Statistics{norm, statistics});
  });
}

const char* norm_forward(const Norm& norm, const NormForward& forward, const Context& context) {
  if (forward.statistics && forward.ranks > kMaxNormRanks) return "too many ranks";
  const auto run = [&]<typename T, int N>(T, std::integral_constant<int, N>) {
    return launch_rows(norm_forward_kernel<T, N>, norm, N, kPacks<N>, context,
                       prepare<Wide<T>>(norm, forward));
  };
  return with_packs(norm, run, forward.bias, forward.y);
}

}  // namespace fusedtp::cuda
