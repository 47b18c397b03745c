// What a linear's forward and backward share: how the schedule is chosen, and carried out.
#pragma once

#include "schedules/carve_out.h"
#include "schedules/linear.h"

namespace fusedtp {

void check_plan(const LinearPlan& plan, size_t weights);

std::vector<int64_t> widths_of(at::TensorList weights);

// The choice for the pipeline that `input` enters, which is the output's gradient in backward. `widths` are
// the weights' features on the side that does not travel. For the last two, see Workload.
Decision choose(const LinearPlan& plan, const Pieces& pieces, const at::Tensor& input, bool backward,
                int64_t out_features, std::vector<int64_t> widths, bool weight_gradient = false,
                double waiting_flops = 0);

// Runs `operation` with a plan and a decision: twice where there is a warm-up, whose result is dropped.
template <typename Operation>
std::vector<at::Tensor> carry_out(LinearPlan plan, const Decision& decision, const Operation& operation) {
  if (decision.warm_up) operation(plan, *decision.warm_up);
  const CarveOut carve_out(decision.carve_out);
  if (decision.transport) (plan.input.transport ? plan.input : plan.output).transport = decision.transport;
  return operation(plan, decision);
}

// A rank whose own operands do not suit the fused kernel runs the same ring piece by piece.
inline Pipelining piecewise(const Pipelining& how) {
  return how.form == Form::kFused ? Pipelining{Form::kRing, how.pieces} : how;
}

// A tensor that may still be on its way. Its gather starts at construction.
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
