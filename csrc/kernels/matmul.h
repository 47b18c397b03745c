// GEMMs that write straight into a block of a larger tensor.
#pragma once

#include <ATen/ATen.h>

namespace fusedtp {

// Reshapes [..., k] to [tokens, k]. Copies only if the strides demand it.
at::Tensor as_matrix(const at::Tensor& tensor);

// out = a @ b + bias. `out` and `a` are both [rows, _] or both [samples, rows, _]; `b` is a matrix.
void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& bias = {});

// out += a @ b, with the same shapes.
void matmul_add(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b);

// out = a @ b, or with `add` out += a @ b, for matrices. If `a` and `b` are half precision, `out` is float32,
// and nothing is rounded to half precision.
void matmul_wide(at::Tensor out, const at::Tensor& a, const at::Tensor& b, bool add);

}  // namespace fusedtp
