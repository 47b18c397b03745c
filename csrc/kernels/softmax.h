// One rank's part of a softmax over split classes, on either device. See cuda/softmax.h for the values.
#pragma once

#include <ATen/ATen.h>

namespace fusedtp {

struct Transform {
  double scale = 1, cap = 0;
};

class LocalLogits {
 public:
  // `values` is a matrix with dense rows. `weights` may be undefined.
  LocalLogits(const at::Tensor& values, const at::Tensor& targets, const at::Tensor& weights,
              Transform transform);

  // [rows, 8]. The loss alone needs no `detailed` sums.
  at::Tensor sums(bool detailed) const;
  // `gradient` has dense rows that are at least as long, and may be the logits. `upstream` is [rows, 3].
  void gradient_into(const at::Tensor& gradient, const at::Tensor& statistics,
                     const at::Tensor& upstream) const;

 private:
  at::Tensor values_, targets_, weights_;
  Transform transform_;
};

// From [ranks, rows, 8] sums to [rows, 8] statistics.
at::Tensor merge_sums(const at::Tensor& sums);

}  // namespace fusedtp
