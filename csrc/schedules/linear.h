// The linear layer of the 1D and 3D schemes: y = sum over ranks of gather(x) @ gather(weight)^T + bias.
//
// The three Partitions of a LinearPlan select the layer. Below, "splits" means sharded over a group, "copies"
// means replicated over a group, and "-" means that there is no group.
//
//   layer                         input          output         weight
//   gather-matmul                 splits         -              -
//   matmul-scatter                -              splits         -
//   column, whole activations     copies         -              -
//   matmul-all-reduce             -              copies         -
//   3D                            splits         splits         splits the input features
#pragma once

#include "schedules/pieces.h"
#include "schedules/pipeline.h"

namespace fusedtp {

struct LinearPlan {
  Partition input, output, weight;
  Pieces pieces;
};

// Returns one output for each weight, followed by the gathered input if `keep_gathered`. With several
// weights, the plan may have neither an output nor a weight partition. A bias may be undefined.
std::vector<at::Tensor> linear_forward(const at::Tensor& x, at::TensorList weights, at::TensorList biases,
                                       const LinearPlan& plan, bool keep_gathered);

// `needs` has a flag for x, then for each weight, then for each bias. Returns the gradients whose flags are
// set, in that order. If `turn.defers()`, the weight gradients are left in `queue` instead. `x` is the
// gathered input, or with `regather` this rank's shard, which is then gathered again.
std::vector<at::Tensor> linear_backward(at::TensorList grads, const at::Tensor& x, at::TensorList weights,
                                        const LinearPlan& plan, bool regather, at::IntArrayRef needs,
                                        GradientQueue& queue, const Turn& turn);

}  // namespace fusedtp
