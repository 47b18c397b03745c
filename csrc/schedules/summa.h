// SUMMA on a q x q grid. The rank in row i and column j holds block [i, j] of both operands and of the
// result.
#pragma once

#include "schedules/pieces.h"

namespace fusedtp {

enum class Product { kAB, kABt, kAtB };

struct SummaPlan {
  // The ranks of this rank's row, of its column, and behind it in depth. None where there is only one.
  std::shared_ptr<Transport> row, column, depth;
  Product form;
  // The chunks of the dimension that the panels step through: K for AB, N for AB^T, M for A^TB. The same
  // dimension serves both gradients.
  std::vector<int64_t> sizes;
  // b is the transpose of a linear layer's weight. It travels as it is stored, and so does its gradient.
  bool weight;
  int64_t slices;  // of each panel; equal on all ranks of the grid
};

at::Tensor summa_forward(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                         const SummaPlan& plan);

// Each gradient is a product of one of the other forms. Returns those of a and b that `needs` asks for.
// The one of b is summed over depth, while the one of a is computed.
std::vector<at::Tensor> summa_backward(const at::Tensor& grad, const at::Tensor& a, const at::Tensor& b,
                                       const SummaPlan& plan, at::IntArrayRef needs);

}  // namespace fusedtp
