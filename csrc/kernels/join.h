// Concatenates the operands of weights that share a GEMM, and splits that GEMM's results.
#pragma once

#include <ATen/ATen.h>

namespace fusedtp {

// Collects copies, which run() then makes. On a GPU, copies of tensors with contiguous rows share a kernel
// launch.
class Copies {
 public:
  void add(const at::Tensor& to, const at::Tensor& from) { copies_.emplace_back(to, from); }
  // A new tensor, which run() fills with `parts` side by side along `dim`.
  at::Tensor join(at::TensorList parts, int64_t dim);
  // Makes run() copy consecutive parts of `joined` along `dim` into `parts`.
  void split(const at::Tensor& joined, at::TensorList parts, int64_t dim);
  void run();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

// Concatenates the biases, with zeros for each weight that has none. Returns an undefined tensor if no weight
// has a bias.
at::Tensor join_biases(Copies& copies, at::TensorList biases, at::TensorList weights);

}  // namespace fusedtp
