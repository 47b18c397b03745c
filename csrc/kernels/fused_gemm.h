// The fused GEMM: one kernel that multiplies tokens while they are still arriving from other ranks, or whose
// results are sent to other ranks while it still runs. It needs a Hopper GPU and CUTLASS.
//
// Every `weight` here is the right operand, [k, n], with a stride of 1 along either dimension. All other
// tensors must be contiguous. Only their last dimension and their number of elements matter, so the shapes
// below describe their order in memory.
#pragma once

#include <ATen/ATen.h>

#include <atomic>
#include <vector>

#include "kernels/fused/gemm.h"

namespace fusedtp {

// How the tokens are sharded and cut into pieces, and how wide the GEMM's tiles are.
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
// Whether has_fused_gemm() holds, and the operands' dtypes and layouts suit the kernel. A bias may be
// undefined.
bool fused_gemm_supports(at::TensorList activations, at::TensorList weights, at::TensorList biases = {});
// Loads the kernels. That can block until the device is idle, so call this before enqueuing anything that
// waits for a peer. `shared` says that several ranks use this device. A copy between them may then be a
// kernel, so the GEMM leaves the multiprocessors of one cluster free for it.
void load_fused_gemm(c10::Device device, bool shared);

// outs[i] = shards @ weights[i] + biases[i], as [samples, ranks, rows, _]. The other ranks' shards arrive in
// `landed`, [ranks, samples, rows, _], and this rank's shard is read from `own` instead. `kept`, if defined,
// gets a copy of all shards in the order of the outputs. The kernel takes every multiprocessor, so delivering
// a piece or raising a flag must not need another kernel.
void gather_gemm(at::TensorList outs, const at::Tensor& kept, const at::Tensor& own, const at::Tensor& landed,
                 at::TensorList weights, at::TensorList biases, const Tiling& tiling,
                 const fused::Arrivals& arrivals);

// terms = the sum of ins[i] @ weights[i], as [ranks, samples, rows, _], for inputs that are [samples, ranks,
// rows, _]. This rank's own shard is computed last. Returns how much each counter will have grown once its
// piece is in memory: counter s * pieces + i is for piece i of the shard of rank + 1 + s.
std::vector<uint32_t> gemm_scatter(const at::Tensor& terms, at::TensorList ins, at::TensorList weights,
                                   const Tiling& tiling, uint32_t* counters);

// The floating-point operations that this process has given to the kernel.
std::atomic<int64_t>& fused_flops();

}  // namespace fusedtp
