// Joins the operands of weights that share a GEMM, and splits its results. Each is one kernel.
#pragma once

#include <ATen/ATen.h>

namespace fusedtp {

inline std::vector<int64_t> widths_of(at::TensorList weights) {
  std::vector<int64_t> widths;
  for (const at::Tensor& weight : weights) widths.push_back(weight.size(0));
  return widths;
}

// Zeros stand in for the missing ones. Undefined if all are missing.
inline at::Tensor join_biases(at::TensorList biases, at::TensorList weights) {
  if (std::ranges::none_of(biases, &at::Tensor::defined)) return {};
  std::vector<at::Tensor> parts = biases.vec();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].defined()) parts[i] = at::zeros({weights[i].size(0)}, weights[i].options());
  }
  return at::cat(parts);
}

// Contiguous copies that share no storage.
inline std::vector<at::Tensor> split_apart(const at::Tensor& joined, at::IntArrayRef widths, int64_t dim) {
  std::vector<at::Tensor> parts;
  std::vector<int64_t> shape = joined.sizes().vec();
  for (int64_t width : widths) {
    shape[dim] = width;
    parts.push_back(at::empty(shape, joined.options()));
  }
  at::split_with_sizes_copy_out(parts, joined, widths, dim);
  return parts;
}

}  // namespace fusedtp
