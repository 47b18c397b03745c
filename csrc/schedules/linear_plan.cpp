#include "schedules/linear_plan.h"

#include <c10/util/accumulate.h>

#include "kernels/fused/gemm.h"
#include "schedules/all_reduce.h"

namespace fusedtp {

void check_plan(const LinearPlan& plan, size_t weights) {
  TORCH_CHECK_VALUE(weights == 1 || (weights > 1 && !plan.output.transport && !plan.weight.transport),
                    "fusedtp: expected one weight, or several with an input partition alone, got ", weights);
}

std::vector<int64_t> widths_of(at::TensorList weights) {
  std::vector<int64_t> widths;
  for (const at::Tensor& weight : weights) widths.push_back(weight.size(0));
  return widths;
}

Decision choose(const LinearPlan& plan, const Pieces& pieces, const at::Tensor& input, bool backward,
                int64_t out_features, std::vector<int64_t> widths, bool weight_gradient,
                double waiting_flops) {
  const Partition &in = backward ? plan.output : plan.input, &out = backward ? plan.input : plan.output;
  const Partition& partition = out.transport ? out : in;
  if (!partition.transport || (!out.transport && in.copies())) return {};
  const std::vector<int64_t> shape = in.whole_shape(input.sizes());
  const int64_t tokens = c10::multiply_integers(shape.begin(), shape.end() - 1),
                features = out.transport ? out_features : shape.back();
  const Schedule schedule = out.copies()   ? Schedule::kAllReduce
                            : out.splits() ? Schedule::kScatter
                                           : Schedule::kGather;
  Transport& feeder = *(in.splits() ? in : partition).transport;
  Workload work({schedule, partition.transport->size(), tokens, features, 0,
                 static_cast<int64_t>(input.element_size()),
                 out.transport && in.splits() ? feeder.size() : 1});
  work.backward = backward;
  work.one_group =
      !plan.weight.transport && !(in.transport && out.transport) && partition.transport == pieces.team;
  if (partition.splits()) {
    const Split split = folding_for(shape, {&in, &out}).split(partition.dim, partition.sizes, features);
    work.samples = split.widest().extent(0);
    work.rows = split.widest().extent(1);
    work.splits_tokens = split.axis() != kFeatureAxis;
    work.even = split.axis() == 1 && split.even();
    work.fusable = work.one_group && split.axis() == 1 && split.even() && input.element_size() == 2 &&
                   partition.transport->size() <= fused::kMaxRanks && 0 < tokens &&
                   tokens <= fused::kMaxExtent && features > 0 && features % 8 == 0;
  }
  // A small all-reduce is faster as one all-gather.
  const bool small = out.copies() && tokens * features * input.element_size() <= AllReduce::kSmallBytes;
  work.even &= input.is_floating_point() && !small;
  work.waiting_flops = waiting_flops;
  work.widths = std::move(widths);
  work.weight_gradient = weight_gradient;
  return pieces.choose(work, *partition.transport, feeder, input);
}

}  // namespace fusedtp
