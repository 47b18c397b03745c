// LayerNorm and RMSNorm over a last dimension that is split across ranks. Two numbers a row travel each way.
#pragma once

#include "schedules/pipeline.h"

namespace fusedtp {

// `features` splits the last dimension. Returns y, and the rows' statistics for backward.
std::pair<at::Tensor, at::Tensor> norm_forward(const at::Tensor& x, const at::Tensor& weight,
                                               const at::Tensor& bias, double eps, bool centred,
                                               const Partition& features);

// Returns those of the gradients of x, the weight and the bias that `needs` asks for.
std::vector<at::Tensor> norm_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& weight,
                                      const at::Tensor& bias, const at::Tensor& saved, bool centred,
                                      const Partition& features, at::IntArrayRef needs);

}  // namespace fusedtp
