// Joins the operands of weights that share a GEMM, and splits its results.
#pragma once

#include <ATen/ATen.h>

namespace fusedtp {

// Collects copies. On a GPU, those of dense rows are one launch.
class Copies {
 public:
  void add(const at::Tensor& to, const at::Tensor& from) { copies_.emplace_back(to, from); }
  // A new tensor, which run() fills with `parts` side by side along `dim`.
  at::Tensor join(at::TensorList parts, int64_t dim);
  // The reverse, into `parts`.
  void split(const at::Tensor& joined, at::TensorList parts, int64_t dim);
  void run();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

// Zeros stand in for the missing ones. Undefined if all are missing.
at::Tensor join_biases(Copies& copies, at::TensorList biases, at::TensorList weights);

}  // namespace fusedtp
