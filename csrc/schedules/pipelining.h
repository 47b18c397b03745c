// How a schedule is cut up, so that transfers and matmuls overlap.
#pragma once

#include <cstdint>
#include <vector>

namespace fusedtp {

// The form of a schedule is the order in which it sends and multiplies. Every form but the whole one cuts
// each shard into pieces, runs of consecutive tokens, so that one piece is sent while another is multiplied.
enum class Form : int64_t {
  kWhole,   // one collective and one GEMM
  kSliced,  // a step moves the same slice of every rank's shard, and multiplies it in one GEMM
  kRing,    // a step sends one piece to one peer, and multiplies one piece
  kFused,   // a ring on peer memory, whose GEMMs are one kernel
};

// A form with its parameters. It must be equal on all the ranks that take part.
struct Pipelining {
  Form form = Form::kWhole;
  int64_t pieces = 0;   // the pieces in each shard; 0 in the whole form, and only there
  int64_t streams = 1;  // with 2, the GEMMs take turns on two streams of a GPU
  // The lengths of the sliced form's pieces, in tokens of the largest shard. If empty, the pieces are about
  // equal.
  std::vector<int64_t> lengths = {};
  // The next two apply to the whole and the sliced form over NCCL.
  bool nccl_sums = false;   // a sum is NCCL's reduce-scatter or all-reduce, not an all-to-all and our kernel
  bool all_to_all = false;  // a gather is an all-to-all even where an all-gather would serve
};

}  // namespace fusedtp
