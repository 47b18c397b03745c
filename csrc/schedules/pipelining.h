// How a schedule is cut up, so that transfers and matmuls overlap.
#pragma once

#include <cstdint>
#include <vector>

namespace fusedtp {

enum class Form : int64_t {
  kWhole,   // one collective and one GEMM
  kSliced,  // a step moves the same slice of every rank's shard, and multiplies it in one GEMM
  kRing,    // a step has one peer
  kFused,   // a ring on peer memory, whose GEMMs are one kernel
};

// Equal on all the ranks that take part.
struct Pipelining {
  Form form = Form::kWhole;
  int64_t pieces = 0;   // of each shard; 0 in the whole form alone
  int64_t streams = 1;  // with 2, the GEMMs take turns on two streams of a GPU
  // The sliced form's pieces, in tokens of the largest shard. If empty, they are about equal.
  std::vector<int64_t> lengths = {};
  // For the whole and the sliced form over NCCL.
  bool nccl_sums = false;   // a sum is NCCL's reduce-scatter or all-reduce, not an all-to-all and our kernel
  bool all_to_all = false;  // a gather is an all-to-all even where an all-gather would serve
};

}  // namespace fusedtp
