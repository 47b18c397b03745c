// The fused GEMM's entry points. Neither torch's, CUDA's nor CUTLASS's headers are needed to call them.
// Each returns null or an error message, and exists for bfloat16 and float16.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/fused/tile_order.h"

namespace fusedtp::fused {

// The most weights in one launch. The TMA descriptors of more would not fit in a kernel's arguments.
constexpr int kMaxWeights = 3;
constexpr int64_t kMaxExtent = 1 << 22;  // the most tokens or features, as the kernel counts in 32 bits

// The dimension along which the weights have a stride of 1: k in a linear's forward, and n in its backward.
enum class Major { kK, kN };

// The arguments of one launch, which is a gather-GEMM if `gathers` and otherwise a GEMM-scatter.
// A gather computes activation = shards @ weight + bias for each weight.
// A scatter computes terms = the sum of activation @ weight over the weights.
struct Gemm {
  struct Weight {
    const void* data;  // [k, n]
    int64_t stride;    // the leading dimension, in elements
    const void* bias;  // or null
    void* activation;  // [samples, ranks, rows, features]
    int features;
  };

  bool gathers;
  Shards shards;
  int width;         // the features of the activation that is sent
  int tile_columns;  // kWideTile or kNarrowTile
  int count;
  Weight weights[kMaxWeights];

  void* by_rank;  // [ranks, samples, rows, width]: where a gather's shards land, or a scatter's terms

  // The next three fields are for a gather only.
  const void* own;  // this rank's shard, [samples, rows, width], read instead of its part of `by_rank`
  void* kept;       // [samples, ranks, rows, width], which gets a copy of the shards; or null
  Arrivals arrivals;

  // For a scatter only. The counter of a piece grows by tiles_in_piece() * columns() in all: see
  // for_each_counter.
  uint32_t* counters;

  constexpr int tiles_across(int features) const { return (features + tile_columns - 1) / tile_columns; }
  constexpr int columns() const {
    int total = gathers ? 0 : tiles_across(width);
    for (int i = 0; gathers && i < count; ++i) total += tiles_across(weights[i].features);
    return total;
  }
};

// Loads the kernels on the current device, and says how many of their clusters run there at once.
template <cuda::Dtype kDtype, Major kMajor>
const char* load(int* clusters);

template <cuda::Dtype kDtype, Major kMajor>
const char* launch(const Gemm& gemm, int clusters, int device, void* stream);

}  // namespace fusedtp::fused
