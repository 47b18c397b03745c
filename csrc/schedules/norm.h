// LayerNorm and RMSNorm over a last dimension that is split across ranks. The ranks all-gather two numbers
// for each row in forward, and two more in backward.
#pragma once

#include "schedules/pipeline.h"

namespace fusedtp {

// `features` splits the last dimension, and `centred` selects LayerNorm over RMSNorm. Returns y, and the
// rows' statistics, which backward takes as `saved`.
std::pair<at::Tensor, at::Tensor> norm_forward(const at::Tensor& x, const at::Tensor& weight,
                                               const at::Tensor& bias, double eps, bool centred,
                                               const Partition& features);

// `needs` has a flag for each of x, the weight and the bias. Returns the gradients whose flags are set.
std::vector<at::Tensor> norm_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& weight,
                                      const at::Tensor& bias, const at::Tensor& saved, bool centred,
                                      const Partition& features, at::IntArrayRef needs);

}  // namespace fusedtp
