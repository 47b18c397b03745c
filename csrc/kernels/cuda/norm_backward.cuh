// What the kernels of the norms' backward pass share: their arguments, and a thread's arithmetic.
#pragma once

#include "kernels/cuda/rows.cuh"

namespace fusedtp::cuda {

template <typename W>
struct Backward {
  Norm norm;
  const void* dy;
  const W* saved;
  W reciprocal_width;
  W* partials;
  bool sums_bias;
  W* sums_out;
  const W* sums_in;
  int ranks;
  void* dx;
};

template <typename W>
Backward<W> prepare(const Norm& norm, const NormBackward& backward, void* dx) {
  Backward<W> job = {};
  job.norm = norm;
  job.dy = backward.dy;
  job.saved = static_cast<const W*>(backward.saved);
  job.reciprocal_width = 1.0 / std::max<int64_t>(norm.total_width, 1);
  job.partials = static_cast<W*>(backward.partials);
  job.sums_bias = backward.sums_bias;
  job.dx = dx;
  return job;
}

// Loads the weight for a thread's columns, in the tile that begins at column `start`.
template <typename T, int K, int N>
__device__ __forceinline__ void load_weight(const Norm& norm, int64_t start, Wide<T> (&weight)[K][N]) {
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const int64_t column = Tile<N, K>(norm, 0, start).column(k);
    load_parameter<T>(norm, column < norm.width ? norm.weight : nullptr, column, 1, weight[k]);
  }
}

// A thread's part of one tile. Outside the tensor dy is zero, so it adds nothing to any sum.
template <typename T, int N, int K>
struct Inputs {
  using W = Wide<T>;
  Pack<T, N> x[K], dy[K];
  W mean, scale;

  __device__ __forceinline__ void load(const Backward<W>& job, int64_t row, int64_t start) {
    const Tile<N, K> tile(job.norm, row, start);
    tile.load(job.norm.x, x);
    tile.load(job.dy, dy);
    mean = row < job.norm.rows ? job.saved[2 * row] : 0;
    scale = row < job.norm.rows ? job.saved[2 * row + 1] : 0;
  }

  __device__ __forceinline__ W x_hat(int k, int i) const { return (x[k][i] - mean) * scale; }

  __device__ __forceinline__ void add_row_sums(int k, const W (&weight)[N], W (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const W weighted = dy[k][i] * weight[i];
      sums[0] += weighted;
      sums[1] += weighted * x_hat(k, i);
    }
  }

  __device__ __forceinline__ void add_column_sums(int k, W (&dweight)[N], W (&dbias)[N],
                                                  bool sums_bias) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      dweight[i] += dy[k][i] * x_hat(k, i);
      if (sums_bias) dbias[i] += dy[k][i];
    }
  }

  __device__ __forceinline__ void store_gradient(const Backward<W>& job, const Tile<N, K>& tile, int k,
                                                 const W (&weight)[N], const W (&sums)[2]) const {
    const W shift = job.norm.centred ? sums[0] * job.reciprocal_width : 0,
            slope = sums[1] * job.reciprocal_width;
    W dx[N];
#pragma unroll
    for (int i = 0; i < N; ++i) dx[i] = (dy[k][i] * weight[i] - shift - x_hat(k, i) * slope) * scale;
    Pack<T, N>::store(job.dx, tile.offset(k), dx);
  }
};

}  // namespace fusedtp::cuda
