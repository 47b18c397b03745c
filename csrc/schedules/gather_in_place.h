// Gather-matmul on a transport whose shards land side by side: one GEMM reads them where they lie. On Hopper
// that GEMM is launched at once, and each of its tiles waits for the flags of its own rows.
#pragma once

#include "schedules/linear.h"

namespace fusedtp {

// As linear_forward. Returns nothing, having sent nothing, for a case that it cannot take. It sends what the
// piecewise schedule would, so each rank may decide alone.
std::optional<std::vector<at::Tensor>> gather_matmul_in_place(const at::Tensor& x, at::TensorList weights,
                                                              at::TensorList biases, const LinearPlan& plan,
                                                              const Pipelining& how, bool keep_gathered);

}  // namespace fusedtp
