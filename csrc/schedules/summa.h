// SUMMA on a q x q grid. The rank in row i and column j holds block [i, j] of both operands and of the
// result.
#pragma once

#include "schedules/pieces.h"

namespace fusedtp {

enum class Product { kAB, kABt, kAtB };

struct SummaPlan {
  // The groups of this rank's row, of its column, and of the ranks at the same position in the other layers
  // of a 2.5D grid. Each is null if it would have only one rank.
  std::shared_ptr<Transport> row, column, depth;
  Product form;
  // The sizes of the q chunks of the dimension that SUMMA steps through: K for AB, N for AB^T, M for A^TB.
  // The products for both gradients step through the same dimension. The block that a step sends is a panel.
  std::vector<int64_t> sizes;
  // Whether b is the transpose of a linear layer's weight. If so, b and its gradient are sent in the weight's
  // own memory layout.
  bool weight;
  int64_t slices;  // the number of slices in which each panel is sent; equal on all ranks of the grid
};

at::Tensor summa_forward(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                         const SummaPlan& plan);

// Returns the gradients of a and b whose flags in `needs` are set. Each is itself a SUMMA product, of one of
// the three forms. The all-reduce of b's gradient over depth overlaps with the product for a's gradient.
std::vector<at::Tensor> summa_backward(const at::Tensor& grad, const at::Tensor& a, const at::Tensor& b,
                                       const SummaPlan& plan, at::IntArrayRef needs);

}  // namespace fusedtp
