// How the norm kernels assign rows to threads. A team is the blockDim.x threads that work on one row, and a
// block holds blockDim.y teams. Each thread keeps K packs of N values in registers (see Pack), so a team
// holds a tile of blockDim.x * K * N columns. Most rows fit in one tile.
#pragma once

#include <algorithm>

#include "kernels/cuda/common.cuh"
#include "kernels/cuda/norm.h"

namespace fusedtp::cuda {

constexpr int kWarp = 32;
// Kernels pass this to __launch_bounds__ with a minimum of 1 block for each multiprocessor. Without that 1,
// ptxas spills registers to fit a second block.
constexpr int kMaxThreads = 1024;

// The block's shape for rows of `packs` packs. A team's size is a power of two up to one warp, or a multiple
// of a warp. Rows that need more than `most_threads` threads are cut into tiles of nearly equal width.
inline dim3 block_shape(int64_t packs, int packs_per_thread, int block_threads, int most_threads) {
  const int64_t threads = std::max<int64_t>(divide_up(packs, packs_per_thread), 1);
  int team = packs > 1 ? 2 : 1;  // two packs side by side fill a 32-byte sector
  while (team < threads && team < kWarp) team *= 2;
  if (threads > kWarp) team = divide_up(threads, divide_up(threads, most_threads) * kWarp) * kWarp;
  return dim3(team, std::max(block_threads / team, 1));
}

inline dim3 grid_shape(const Norm& norm, dim3 block, int blocks_per_multiprocessor, const Context& context) {
  const int64_t most = static_cast<int64_t>(context.multiprocessors) * blocks_per_multiprocessor;
  return dim3(std::clamp<int64_t>(divide_up(norm.rows, block.y), 1, most));
}

// Launches a kernel that keeps no state from row to row. It uses small blocks in several waves, so that some
// blocks load while others reduce, and the last wave is short.
template <typename Arguments>
const char* launch_rows(void (*kernel)(Arguments), const Norm& norm, int lanes, int packs_per_thread,
                        const Context& context, const Arguments& arguments) {
  constexpr int kBlockThreads = 128, kBlocksPerMultiprocessor = 64;
  const dim3 block = block_shape(norm.width / lanes, packs_per_thread, kBlockThreads, kMaxThreads);
  return launch(kernel, grid_shape(norm, block, kBlocksPerMultiprocessor, context), block, context,
                arguments);
}

// Calls `body` with the element type and the pack size N. A pack is 16 bytes if every row of every tensor
// starts on a 16-byte boundary, and otherwise one value.
template <typename Body, typename... Pointers>
const char* with_packs(const Norm& norm, Body body, Pointers... others) {
  return with_type(norm.dtype, [&]<typename T>(T) {
    const bool wide =
        norm.width % kLanes<T> == 0 && aligned(norm.x) && aligned(norm.weight) && (aligned(others) && ...);
    return wide ? body(T{}, std::integral_constant<int, kLanes<T>>{})
                : body(T{}, std::integral_constant<int, 1>{});
  });
}

__device__ __forceinline__ int64_t rows_per_step() {
  return static_cast<int64_t>(gridDim.x) * blockDim.y;
}

// Calls body(row) for each row of this thread's team. All teams of a block make the same number of calls,
// since they share barriers, so `row` may be past the last row.
template <typename Body>
__device__ __forceinline__ void for_each_row(const Norm& norm, Body body) {
  for (int64_t top = static_cast<int64_t>(blockIdx.x) * blockDim.y; top < norm.rows; top += rows_per_step()) {
    body(top + threadIdx.y);
  }
}

// Where a thread's packs lie, in the tile of `row` that begins at column `start`.
template <int N, int K>
struct Tile {
  int64_t start;
  int64_t first;  // the offset of this thread's first pack in the whole tensor
  int columns;    // 0 past the last row

  __device__ __forceinline__ static int span() { return blockDim.x * K * N; }

  __device__ __forceinline__ Tile(const Norm& norm, int64_t row, int64_t start)
      : start(start), first(row * norm.width + column(0)) {
    const int64_t left = row < norm.rows ? norm.width - start : 0;
    columns = left < span() ? left : span();
  }

  // column() and offset() each add a term that depends on the thread and a term that depends on the pack k.
  // The second is the same across the block, so it takes none of the thread's registers.
  __device__ __forceinline__ int64_t column(int k) const {
    return start + threadIdx.x * N + k * blockDim.x * N;
  }
  __device__ __forceinline__ int64_t offset(int k) const { return first + k * blockDim.x * N; }
  __device__ __forceinline__ bool has(int k) const {
    return static_cast<int>(k * blockDim.x * N) < columns - static_cast<int>(threadIdx.x * N);
  }

  // Packs outside the tensor read as zeros.
  template <typename T>
  __device__ __forceinline__ void load(const void* tensor, Pack<T, N> (&packs)[K]) const {
#pragma unroll
    for (int k = 0; k < K; ++k) packs[k] = has(k) ? Pack<T, N>::load(tensor, offset(k)) : Pack<T, N>{};
  }
};

// Loads a pack of the weight or the bias, or fills `values` with `absent` if `parameter` is null. The
// parameter's type is chosen at run time: every thread takes the same branch, and a template parameter would
// make 50% more kernels.
template <typename T, int N>
__device__ __forceinline__ void load_parameter(const Norm& norm, const void* parameter, int64_t column,
                                               Wide<T> absent, Wide<T> (&values)[N]) {
  const auto widen = [&](const auto pack) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = pack[i];
  };
  if (!parameter) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = absent;
  } else if (sizeof(T) == 2 && norm.wide_parameters) {
    widen(Pack<Wide<T>, N>::load(parameter, column));
  } else {
    widen(Pack<T, N>::load(parameter, column));
  }
}

// Adds values up over a team in a fixed order, and gives each of its threads the same totals. Every thread of
// the block must call it.
template <typename W>
class TeamSum {
 public:
  template <int Count>
  __device__ __forceinline__ void operator()(W (&values)[Count]) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= static_cast<int>(blockDim.x)) continue;
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] += __shfl_xor_sync(0xffffffffu, values[i], distance);
    }
    if (blockDim.x <= kWarp) return;

    // Calls alternate between two buffers, so one barrier is enough: no thread can write a buffer again while
    // another thread still reads it.
    __shared__ W buffers[2][kMaxThreads / kWarp][Count];
    const int warps = blockDim.x / kWarp;
    W(*const team)[Count] = buffers[turn_] + threadIdx.y * warps;
    turn_ ^= 1;
    if (threadIdx.x % kWarp == 0) {
#pragma unroll
      for (int i = 0; i < Count; ++i) team[threadIdx.x / kWarp][i] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = team[0][i];
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp) {
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] += team[warp][i];
    }
  }

 private:
  int turn_ = 0;
};

}  // namespace fusedtp::cuda
