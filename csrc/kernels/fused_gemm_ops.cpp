// Operators that run the fused GEMM without a transport, for its tests and benchmarks. The caller does what
// the peers would: it writes the shards and raises the flags, or reads the counters.
#include <torch/library.h>

#include "kernels/fused_gemm.h"

namespace fusedtp {
namespace {

void require(const at::Tensor& activation, at::TensorList weights, const at::Tensor& words, int64_t count) {
  TORCH_CHECK_VALUE(activation.dim() == 4 && !weights.empty(),
                    "fusedtp: expected activations of 4 dimensions and a weight, got ", activation.sizes(),
                    " and ", weights.size(), " weights");
  TORCH_CHECK_VALUE(words.dim() == 1 && words.size(0) == count && words.scalar_type() == at::kInt &&
                        words.device() == activation.device(),
                    "fusedtp: expected a vector of ", count, " int32 on ", activation.device(), ", got ",
                    words.sizes(), " of ", words.dtype(), " on ", words.device());
}

// Runs gather_gemm. `shards` is [ranks, samples, rows, k]. Returns each weight's output, followed by a copy
// of the shards if `keep`.
std::vector<at::Tensor> flagged_gemm(const at::Tensor& shards, at::TensorList weights,
                                     const c10::List<std::optional<at::Tensor>>& optional_biases,
                                     const at::Tensor& flags, int64_t rank, at::IntArrayRef piece_ends,
                                     at::IntArrayRef before, int64_t timeout_ms, int64_t tile_columns,
                                     bool keep) {
  require(shards, weights, flags, shards.size(0));
  TORCH_CHECK_VALUE(std::ssize(before) == shards.size(0) && optional_biases.size() == weights.size(),
                    "fusedtp: expected a count for each rank, and a bias or None for each weight");
  const Tiling tiling(rank, shards.size(0), shards.size(1), shards.size(2), piece_ends, tile_columns);
  const auto empty = [&](int64_t features) {
    return at::empty({shards.size(1), shards.size(0), shards.size(2), features}, shards.options());
  };
  std::vector<at::Tensor> outs, biases;
  for (size_t i = 0; i < weights.size(); ++i) {
    outs.push_back(empty(weights[i].size(-1)));
    biases.push_back(optional_biases.get(i).value_or(at::Tensor()));
  }
  const at::Tensor kept = keep ? empty(shards.size(3)) : at::Tensor();
  gather_gemm(outs, kept, shards[rank], shards, weights, biases, tiling,
              arrivals_of(static_cast<const uint32_t*>(flags.const_data_ptr()), flags.stride(0),
                          std::vector<uint32_t>(before.begin(), before.end()), timeout_ms));
  if (keep) outs.push_back(kept);
  return outs;
}

// Runs gemm_scatter. Each input is [samples, ranks, rows, k]. Returns the terms, and how much each counter
// grows.
std::tuple<at::Tensor, std::vector<int64_t>> counted_gemm(at::TensorList ins, at::TensorList weights,
                                                          const at::Tensor& counters, int64_t rank,
                                                          at::IntArrayRef piece_ends, int64_t tile_columns) {
  const at::Tensor& in = ins.at(0);
  require(in, weights, counters, (in.size(1) - 1) * std::ssize(piece_ends));
  TORCH_CHECK_VALUE(counters.is_contiguous(), "fusedtp: expected contiguous counters");
  const Tiling tiling(rank, in.size(1), in.size(0), in.size(2), piece_ends, tile_columns);
  const at::Tensor terms = at::empty({in.size(1), in.size(0), in.size(2), weights[0].size(-1)}, in.options());
  const auto growth =
      gemm_scatter(terms, ins, weights, tiling, static_cast<uint32_t*>(counters.mutable_data_ptr()));
  return {terms, {growth.begin(), growth.end()}};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fusedtp, library) {
  library.def(
      "flagged_gemm(Tensor shards, Tensor[] weights, Tensor?[] biases, Tensor flags, int rank, int[] "
      "piece_ends, "
      "int[] before, int timeout_ms, int tile_columns=256, bool keep=False) -> Tensor[]",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &flagged_gemm));
  library.def(
      "counted_gemm(Tensor[] ins, Tensor[] weights, Tensor(a!) counters, int rank, int[] piece_ends, "
      "int tile_columns=256) -> (Tensor, int[])",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &counted_gemm));
}

}  // namespace fusedtp
