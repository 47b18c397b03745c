// One matmul over tokens that are still arriving from other ranks, or whose results leave for them while it
// runs. It needs a Hopper GPU and CUTLASS.
//
// Every `weight` here is the right operand, [k, n], dense along either dimension. All other tensors are
// contiguous, and their shapes matter only in their features.
#pragma once

#include <ATen/ATen.h>

#include <atomic>
#include <vector>

#include "kernels/fused/gemm.h"

namespace fusedtp {

// How the tokens are shared, and the GEMM is tiled.
struct Tiling {
  Tiling(int64_t rank, int64_t ranks, int64_t samples, int64_t rows, at::IntArrayRef piece_ends,
         int64_t tile_columns);

  fused::Shards shards;
  int tile_columns;
};

// Piece i of rank s's shard has landed once int32_t(flags[s * flag_stride] - before[s]) > i.
fused::Arrivals arrivals_of(const uint32_t* flags, int64_t flag_stride, at::ArrayRef<uint32_t> before,
                            int64_t timeout_ms);

// Whether this build and this device have the kernel.
bool has_fused_gemm(c10::Device device);
// Whether the dtypes and the layouts suit it too. A bias may be undefined.
bool fused_gemm_supports(at::TensorList activations, at::TensorList weights, at::TensorList biases = {});
// Loading can block until the device is idle, so call this before enqueuing anything that waits for a peer.
// If ranks share the device, a copy between them may be a kernel, so the GEMM then leaves one cluster free.
void load_fused_gemm(c10::Device device, bool shared);

// outs[i] = shards @ weights[i] + biases[i], as [samples, ranks, rows, _]. `landed` is
// [ranks, samples, rows, _], and `own` stands for this rank's part of it. `kept`, if defined, gets the shards
// in the order of the outputs. The kernel takes every multiprocessor, so no other kernel may be needed to
// bring a piece or to raise a flag.
void gather_gemm(at::TensorList outs, const at::Tensor& kept, const at::Tensor& own, const at::Tensor& landed,
                 at::TensorList weights, at::TensorList biases, const Tiling& tiling,
                 const fused::Arrivals& arrivals);

// terms = the sum of ins[i] @ weights[i], as [ranks, samples, rows, _], for inputs that are
// [samples, ranks, rows, _]. The own shard comes last. Returns how much each counter will have grown once its
// piece is in memory: counter s * pieces + i is for piece i of the shard of rank + 1 + s.
std::vector<uint32_t> gemm_scatter(const at::Tensor& terms, at::TensorList ins, at::TensorList weights,
                                   const Tiling& tiling, uint32_t* counters);

// The floating-point operations that this process has given to the kernel.
std::atomic<int64_t>& fused_flops();

}  // namespace fusedtp
