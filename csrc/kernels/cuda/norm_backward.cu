// The norms' backward kernels that read the activations. They compute row sums, partial column sums and the
// input gradient.
#include "kernels/cuda/norm_backward.cuh"
#include "kernels/cuda/norm_cluster.h"

namespace fusedtp::cuda {
namespace {

// The sums kernel keeps a weight and one or two column sums in registers for each of a thread's columns. That
// takes up to 128 registers a thread, so one block fills a multiprocessor, and stays there for all its rows.
constexpr int kSumsThreads = 512;

template <typename T, int N>
constexpr int kSumsPacks = N > 1 && sizeof(T) == 2   ? 2
                           : N == 1 && sizeof(T) < 8 ? 8
                                                     : 4;

template <typename T, int N>
constexpr int kSumsColumns = kSumsThreads * kSumsPacks<T, N> * N;

template <typename T, int N>
dim3 sums_block(const Norm& norm) {
  return block_shape(divide_up(norm.width, N), kSumsPacks<T, N>, kSumsThreads, kSumsThreads);
}

// Adds up one pack of column sums over the block's teams, and writes those of the first `columns` columns.
template <typename W, int N>
__device__ __forceinline__ void store_column_sums(const W (&sums)[N], W* out, int64_t columns) {
  __shared__ W staged[kSumsThreads * N];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, span = blockDim.x * N;
#pragma unroll
  for (int i = 0; i < N; ++i) staged[thread * N + i] = sums[i];
  __syncthreads();
#pragma unroll 1
  for (int column = thread; column < span && column < columns; column += blockDim.x * blockDim.y) {
    W total = 0;
#pragma unroll 1
    for (unsigned team = 0; team < blockDim.y; ++team) total += staged[team * span + column];
    out[column] = total;
  }
  __syncthreads();
}

// For each tile of columns, loops over the block's rows, and writes whichever of `sums_out`, `partials` and
// `dx` are not null. `dx` can be written only if a row fits in one tile.
template <typename T, int N, bool kBias>
__global__ void __launch_bounds__(kSumsThreads, 1)
    norm_sums_kernel(const __grid_constant__ Backward<Wide<T>> job) {
  using W = Wide<T>;
  constexpr int K = kSumsPacks<T, N>;
  // A half-precision row has too few bytes to keep DRAM busy, so the next row loads while this one is used.
  constexpr bool kLoadAhead = sizeof(T) == 2;
  const Norm& norm = job.norm;
  const bool sums_bias = kBias && (N > 1 || job.sums_bias);
  TeamSum<W> team_sum;
  int64_t start = 0;
  do {
    W weight[K][N], dweight[K][N] = {}, dbias[K][N] = {};
    load_weight<T>(norm, start, weight);

    Inputs<T, N, K> next;
    if (kLoadAhead) next.load(job, static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y, start);
    for_each_row(norm, [&](int64_t row) {
      if (!kLoadAhead) next.load(job, row, start);
      const Inputs<T, N, K> in = next;
      if (kLoadAhead) next.load(job, row + rows_per_step(), start);

      W sums[2] = {};
#pragma unroll
      for (int k = 0; k < K; ++k) {
        in.add_row_sums(k, weight[k], sums);
        in.add_column_sums(k, dweight[k], dbias[k], sums_bias);
      }
      team_sum(sums);
      if (job.dx) {
        const Tile<N, K> tile(norm, row, start);
#pragma unroll
        for (int k = 0; k < K; ++k) {
          if (tile.has(k)) in.store_gradient(job, tile, k, weight[k], sums);
        }
      } else if (job.sums_out && threadIdx.x == 0 && row < norm.rows) {
        // The same thread handles this row in every tile, so it can add to `out` without atomics.
        W* out = job.sums_out + 2 * row;
        if (start > 0) sums[0] += out[0], sums[1] += out[1];
        out[0] = sums[0], out[1] = sums[1];
      }
    });

    if (job.partials) {
      W* out = job.partials + (1 + sums_bias) * norm.width * blockIdx.x;
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const int64_t column = start + k * blockDim.x * N;
        store_column_sums(dweight[k], out + column, norm.width - column);
        if (sums_bias) store_column_sums(dbias[k], out + norm.width + column, norm.width - column);
      }
    }
    start += Tile<N, K>::span();
  } while (start < norm.width);
}

// Picks the kernel's variant. Scalar loads (N == 1) are rare and leave registers to spare, so one variant
// serves them with and without a bias.
template <typename T, int N>
auto sums_kernel(bool sums_bias) {
  return sums_bias ? norm_sums_kernel<T, N, true> : norm_sums_kernel<T, N, N == 1>;
}

template <typename T, int N>
const char* launch_sums(const Backward<Wide<T>>& job, int64_t partial_rows, const Context& context) {
  const dim3 block = sums_block<T, N>(job.norm);
  const dim3 grid = job.partials ? dim3(partial_rows) : grid_shape(job.norm, block, 1, context);
  return launch(sums_kernel<T, N>(job.sums_bias), grid, block, context, job);
}

// The packs of x, and of dy, that a thread holds. With 16-byte packs, that is 64 bytes of the two together.
template <int N>
constexpr int kGradientPacks = N > 1 ? 2 : 4;

// Writes `dx`. Without `sums_in` it reads each row twice, first for the row sums and then from the cache.
template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    norm_gradient_kernel(const __grid_constant__ Backward<Wide<T>> job) {
  using W = Wide<T>;
  constexpr int K = kGradientPacks<N>;
  const Norm& norm = job.norm;
  TeamSum<W> team_sum;
  for_each_row(norm, [&](int64_t row) {
    Inputs<T, N, K> in;
    const auto for_each_pack = [&](int64_t start, auto body) {
      const Tile<N, K> tile(norm, row, start);
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (!tile.has(k)) continue;
        W weight[N];
        load_parameter<T>(norm, norm.weight, tile.column(k), 1, weight);
        body(tile, k, weight);
      }
    };

    W sums[2] = {};
    if (!job.sums_in) {
      for (int64_t start = 0; start < norm.width; start += Tile<N, K>::span()) {
        in.load(job, row, start);
        for_each_pack(start, [&](auto&, int k, auto& weight) { in.add_row_sums(k, weight, sums); });
      }
      team_sum(sums);
    }
    if (row >= norm.rows) return;
    for (int64_t start = 0; start < norm.width; start += Tile<N, K>::span()) {
      in.load(job, row, start);  // these loads overlap with adding the ranks' sums
      if (job.sums_in && start == 0) {
#pragma unroll 4
        for (int rank = 0; rank < job.ranks; ++rank) {
          const W* part = job.sums_in + 2 * (rank * norm.rows + row);
          sums[0] += part[0], sums[1] += part[1];
        }
      }
      for_each_pack(start,
                    [&](auto& tile, int k, auto& weight) { in.store_gradient(job, tile, k, weight, sums); });
    }
  });
}

}  // namespace

// `partials` gets a row for each cluster, or for each block of the sums kernel. Both kernels work with any
// number of such rows, so the plan holds even if the alignment of `dx` later rules out the cluster kernel.
const char* norm_plan_backward(const Norm& norm, bool one_pass, NormBackward& backward,
                               const Context& context) {
  const auto plan = [&]<typename T, int N>(T, std::integral_constant<int, N>) -> const char* {
    Clusters clusters = {};
    if (one_pass && N > 1 && norm.width > kSumsColumns<T, N>) {
      if (const char* error = norm_find_clusters(norm, backward.sums_bias, clusters)) return error;
    }
    backward.cluster_blocks = clusters.blocks;
    backward.partial_rows = clusters.blocks ? std::clamp<int64_t>(norm.rows, 1, clusters.count)
                                            : grid_shape(norm, sums_block<T, N>(norm), 1, context).x;
    return nullptr;
  };
  return with_packs(norm, plan, backward.dy);
}

const char* norm_backward_sums(const Norm& norm, const NormBackward& backward, void* sums,
                               const Context& context) {
  const auto run = [&]<typename T, int N>(T, std::integral_constant<int, N>) {
    auto job = prepare<Wide<T>>(norm, backward, nullptr);
    job.sums_out = static_cast<Wide<T>*>(sums);
    return launch_sums<T, N>(job, backward.partial_rows, context);
  };
  return with_packs(norm, run, backward.dy);
}

const char* norm_input_gradient(const Norm& norm, const NormBackward& backward, const void* sums, int ranks,
                                void* dx, const Context& context) {
  const auto run = [&]<typename T, int N>(T, std::integral_constant<int, N>) {
    auto job = prepare<Wide<T>>(norm, backward, dx);
    if (!sums && norm.width <= kSumsColumns<T, N>) {
      return launch_sums<T, N>(job, backward.partial_rows, context);
    }
    if (!sums && backward.cluster_blocks && N > 1 && aligned(backward.partials)) {
      return norm_cluster_gradient(norm, backward, dx, context);
    }
    if (!sums && backward.partials) {  // the row does not fit in registers beside its column sums
      if (const char* error = norm_backward_sums(norm, backward, nullptr, context)) return error;
    }
    job.sums_in = static_cast<const Wide<T>*>(sums);
    job.ranks = ranks;
    return launch_rows(norm_gradient_kernel<T, N>, norm, N, kGradientPacks<N>, context, job);
  };
  return with_packs(norm, run, backward.dy, dx);
}

}  // namespace fusedtp::cuda
