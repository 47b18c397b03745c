// What a linear's forward and backward share: how the schedule is chosen, and carried out.
#pragma once

#include "schedules/carve_out.h"
#include "schedules/linear.h"

namespace fusedtp {

void check_plan(const LinearPlan& plan, size_t weights);

std::vector<int64_t> widths_of(at::TensorList weights);

// Chooses the schedule for the pipeline whose input is `input`: x in forward, and the output's gradient in
// backward. `widths` has each weight's staying features (see Problem). For `weight_gradient` and
// `waiting_flops`, see Workload.
Decision choose(const LinearPlan& plan, const Pieces& pieces, const at::Tensor& input, bool backward,
                int64_t out_features, std::vector<int64_t> widths, bool weight_gradient = false,
                double waiting_flops = 0);

// Calls `operation(plan, decision)` with the decision's transport and carve-out in effect. If the decision
// has a warm-up, `operation` first runs with that, and that result is dropped.
template <typename Operation>
std::vector<at::Tensor> carry_out(LinearPlan plan, const Decision& decision, const Operation& operation) {
  if (decision.warm_up) operation(plan, *decision.warm_up);
  const CarveOut carve_out(decision.carve_out);
  if (decision.transport) (plan.input.transport ? plan.input : plan.output).transport = decision.transport;
  return operation(plan, decision);
}

// Replaces the fused form with the ring form, which sends the same messages. A rank whose operands do not
// suit the fused kernel runs that ring instead.
inline Pipelining piecewise(const Pipelining& how) {
  return how.form == Form::kFused ? Pipelining{Form::kRing, how.pieces} : how;
}

// A tensor whose all-gather starts at construction, and which get() waits for. If `partition` does not split
// the tensor, get() returns it as it is.
class Arriving {
 public:
  Arriving(const at::Tensor& shard, const Partition& partition)
      : value_(shard), shape_(partition.whole_shape(shard.sizes())) {
    if (partition.splits()) gather_.emplace(*partition.transport, shard, partition.split(shape_));
  }

  const at::Tensor& get() {
    if (gather_) value_ = gather_->finish().view(shape_);
    gather_.reset();
    return value_;
  }

 private:
  at::Tensor value_;
  std::vector<int64_t> shape_;
  std::optional<Gather> gather_;
};

}  // namespace fusedtp
