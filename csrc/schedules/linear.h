// The linear layer of the 1D and 3D schemes: y = sum over ranks of gather(x) @ gather(weight)^T + bias.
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

// Returns one output for each weight, then the gathered input if `keep_gathered`. Several weights need a
// plan with an input partition alone. A bias may be undefined.
std::vector<at::Tensor> linear_forward(const at::Tensor& x, at::TensorList weights, at::TensorList biases,
                                       const LinearPlan& plan, bool keep_gathered);

// `needs` has a flag for x, then for each weight, then for each bias. Returns the gradients that it asks
// for, in that order, but leaves the weights' in the queue if the turn defers them. `x` is the gathered
// input, or the shard if `regather`.
std::vector<at::Tensor> linear_backward(at::TensorList grads, const at::Tensor& x, at::TensorList weights,
                                        const LinearPlan& plan, bool regather, at::IntArrayRef needs,
                                        GradientQueue& queue, const Turn& turn);

}  // namespace fusedtp
