// Predicts a schedule's time by simulating its steps on a Clock.
#pragma once

#include <compare>

#include "cost/machine.h"
#include "schedules/pipelining.h"

namespace fusedtp {

enum class Schedule : int64_t { kGather, kScatter, kAllReduce, kSumma };

// The sizes of one matmul with its transfer. Of the matmul's input and output, the travelling one is sent
// between ranks: the input of a gather, or the output of a scatter or an all-reduce. The other one is the
// staying one.
//
// Every field must be equal on all ranks of the group, or they would cut their messages differently. For
// SUMMA, `ranks` is the grid's side, and `tokens`, `travelling` and `staying` are one block's m, k and n.
struct Problem {
  Schedule schedule;
  int64_t ranks;
  int64_t tokens;      // over all ranks
  int64_t travelling;  // features of the activation that is sent
  int64_t staying;     // features of the activation that is not sent, on one rank
  int64_t element_size;
  // In 3D, a scatter's input is first gathered over another group, whose ranks are the feeders. This is their
  // number, or 1 if there is no such gather.
  int64_t feeders = 1;

  auto operator<=>(const Problem&) const = default;
};

// A Problem, plus the details that the cost model uses but that tuned choices are not looked up by.
struct Workload {
  // The defaults are one sample in even shards, one weight and one host.
  explicit Workload(const Problem& problem);

  Problem problem;
  // The block that is cut into pieces is [samples, rows] tokens. It is the largest shard if `splits_tokens`,
  // and otherwise all the tokens.
  int64_t samples = 1, rows;
  // Whether the ranks shard the tokens. They do not in an all-reduce, or if they shard the features.
  bool splits_tokens;
  std::vector<int64_t> widths;  // the staying features of each weight
  int64_t hosts = 1;
  bool two_level = false;        // several hosts, and several ranks on one of them: see Hosts
  bool weight_gradient = false;  // the weight gradient's GEMM follows, and overlaps with the end of a sum
  double waiting_flops = 0;      // of other layers' deferred weight gradients, which can hide any transfer
  bool backward = false;
  bool one_group = false;  // a 1D operation, which may move to its group's other transport
  bool fusable = false;    // the shards and the hardware suit the fused form
  bool even = false;       // the shards and the dtype suit NCCL's own collectives

  auto operator<=>(const Workload&) const = default;
};

// Which GEMMs several weights on one input share, at the price of concatenating the operands and splitting
// the results: none, the GEMM for the outputs or the input gradient, or the one for the weight gradients too.
enum class Joins { kNone, kActivations, kWeightGradientsToo };

struct Prediction {
  double seconds;
  Joins joins;
  int64_t tile_columns = 0;  // in the fused form
};

// Predicts the time of `how` with the best Joins, or in the fused form with the best width of tile.
// `afterwards` is the seconds of other work that follows the matmul, and that can overlap with the end of a
// sum. The result includes those seconds.
Prediction predict(const Workload& work, const Machine& machine, const Pipelining& how,
                   double afterwards = 0);

// The seconds that the transfers add to the operation if there are no weight gradients to hide them.
double exposed_seconds(Workload work, const Machine& machine, const Pipelining& how);

// The elements that one rank sends in the whole operation.
double sent_elements(const Problem& problem);

}  // namespace fusedtp
