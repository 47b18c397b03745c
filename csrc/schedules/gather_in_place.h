// Gather-matmul on a CPU's shared memory, where the shards land side by side: the other ranks' are two GEMMs,
// however many there are.
#pragma once

#include "schedules/linear.h"

namespace fusedtp {

// As linear_forward, keeping nothing. Returns nothing, having sent nothing, for a case that it cannot take.
// It sends what the piecewise schedule would, so each rank may decide alone.
std::optional<std::vector<at::Tensor>> gather_matmul_in_place(const at::Tensor& x, at::TensorList weights,
                                                              at::TensorList biases, const LinearPlan& plan,
                                                              const Pipelining& how);

}  // namespace fusedtp
