// Gather-matmul on a CPU's shared memory, where the shards arrive side by side and are multiplied where they
// lie. However many ranks there are, two GEMMs cover the other ranks' shards: one for the lower ranks and one
// for the higher.
#pragma once

#include "schedules/linear.h"

namespace fusedtp {

// Computes what linear_forward does without `keep_gathered`. For a case that it does not support, it sends
// nothing and returns nullopt. It sends the same messages as the general schedule, so the ranks need not
// agree on which of the two they run.
std::optional<std::vector<at::Tensor>> gather_matmul_in_place(const at::Tensor& x, at::TensorList weights,
                                                              at::TensorList biases, const LinearPlan& plan,
                                                              const Pipelining& how);

}  // namespace fusedtp
