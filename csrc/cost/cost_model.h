// Predicts a schedule's time, by playing it through on a Clock.
#pragma once

#include <compare>

#include "cost/machine.h"
#include "schedules/pipelining.h"

namespace fusedtp {

enum class Schedule : int64_t { kGather, kScatter, kAllReduce, kSumma };

// Every field is equal on all ranks of the group, or they would cut their messages differently. For SUMMA,
// `ranks` is the grid's side, and the three sizes are one block's m, k and n.
struct Problem {
  Schedule schedule;
  int64_t ranks;
  int64_t tokens;      // over all ranks
  int64_t travelling;  // features of the tensor that travels
  int64_t staying;     // features on the matmul's other side, on one rank
  int64_t element_size;
  int64_t feeders = 1;  // in 3D, the ranks that gather a scatter's input

  auto operator<=>(const Problem&) const = default;
};

// A problem, with the details that a tuned choice does not depend on.
struct Workload {
  // One sample in even shards, one weight and one host.
  explicit Workload(const Problem& problem);

  Problem problem;
  // The block that is cut into pieces: the largest shard, or all tokens if it is not they that are split.
  int64_t samples = 1, rows;
  bool splits_tokens;
  std::vector<int64_t> widths;  // the staying features of each weight
  int64_t hosts = 1;
  bool two_level = false;        // see Hosts
  bool weight_gradient = false;  // its GEMM follows, and the end of a sum travels under it
  double waiting_flops = 0;      // of other layers' weight gradients, which can be made under any transfer
  bool backward = false;
  bool one_group = false;  // it is a 1D operation, which may move to another transport of its group
  bool fusable = false;    // its shards and the hardware suit the fused form
  bool even = false;       // its shards and its dtype suit NCCL's own collectives

  auto operator<=>(const Workload&) const = default;
};

// Which products several weights share, at the price of joining the operands and splitting the results.
enum class Joins { kNone, kActivations, kWeightGradientsToo };

struct Prediction {
  double seconds;
  Joins joins;
  int64_t tile_columns = 0;  // in the fused form
};

// With the best of the ways to join or to tile. `afterwards` is the seconds of other work that follow, under
// which the end of a sum may travel. The result includes them.
Prediction predict(const Workload& work, const Machine& machine, const Pipelining& how,
                   double afterwards = 0);

// The seconds for which the transfers are exposed, if no other work is at hand.
double exposed_seconds(Workload work, const Machine& machine, const Pipelining& how);

// The elements that a rank sends in all.
double sent_elements(const Problem& problem);

}  // namespace fusedtp
