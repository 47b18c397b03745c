// LayerNorm and RMSNorm on this rank's columns, on either device. The steps and their buffers are described
// in kernels/cuda/norm.h.
#pragma once

#include <ATen/ATen.h>

#include "kernels/cuda/norm.h"

namespace fusedtp {

class LocalNorm {
 public:
  // x is [rows, width]. The weight and the bias may be undefined.
  LocalNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, bool centred,
            int64_t total_width);

  at::Tensor statistics() const;
  // Returns y, and the `saved` statistics that backward needs. `statistics` is every rank's statistics(),
  // stacked, and `widths` has every rank's number of columns. On one rank, `statistics` is undefined.
  std::pair<at::Tensor, at::Tensor> normalize(const at::Tensor& statistics, at::IntArrayRef widths,
                                              double eps) const;

  // `one_pass` says that input_gradient() will be called without row_sums().
  void begin_backward(const at::Tensor& dy, const at::Tensor& saved, bool needs_weight, bool needs_bias,
                      bool one_pass);
  at::Tensor row_sums() const;
  // `sums` is every rank's row_sums(), stacked. On one rank it is undefined, and this call computes the sums
  // itself.
  at::Tensor input_gradient(const at::Tensor& sums) const;
  // Returns the gradients of the weight and of the bias, undefined where not needed. Call it after
  // row_sums(), or on one rank after input_gradient(), since those compute its partial sums.
  std::pair<at::Tensor, at::Tensor> parameter_gradients() const;

 private:
  at::Tensor row_pairs() const { return at::empty({norm_.rows, 2}, wide_); }
  void backward_on_cpu(void* partials, void* own_sums, const at::Tensor& all_sums, void* dx) const;

  at::Tensor x_, weight_, bias_, dy_, saved_, partials_;
  at::TensorOptions wide_, parameters_;
  cuda::Norm norm_;
  cuda::NormBackward backward_ = {};
  bool needs_weight_ = false;
};

// The name of the instruction set that the CPU kernels use on this machine.
const char* cpu_instruction_set();

}  // namespace fusedtp
