// One rank's part of a softmax over split classes, on either device. cuda/softmax.h defines the values that
// it computes.
#pragma once

#include <ATen/ATen.h>

namespace fusedtp {

// What is applied to each logit before the softmax: cap * tanh(scale * logit / cap), or scale * logit if
// `cap` is 0.
struct Transform {
  double scale = 1, cap = 0;
};

class LocalLogits {
 public:
  // `values` is the logits, [rows, this rank's classes]. `weights` has a weight for each class, or is
  // undefined.
  LocalLogits(const at::Tensor& values, const at::Tensor& targets, const at::Tensor& weights,
              Transform transform);

  // Returns a RowSums for each row, as [rows, 8]. The plain loss does not need the `detailed` ones.
  at::Tensor sums(bool detailed) const;
  // Writes the logits' gradient into `gradient`, whose rows must be contiguous and at least as long as the
  // logits' rows. It may be the logits themselves. `upstream` has a RowUpstream for each row, as [rows, 3].
  void gradient_into(const at::Tensor& gradient, const at::Tensor& statistics,
                     const at::Tensor& upstream) const;

 private:
  at::Tensor values_, targets_, weights_;
  Transform transform_;
};

// Merges every rank's RowSums, [ranks, rows, 8], into RowStatistics, [rows, 8].
at::Tensor merge_sums(const at::Tensor& sums);

}  // namespace fusedtp
