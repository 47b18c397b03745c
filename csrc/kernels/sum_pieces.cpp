#include "kernels/sum_pieces.h"

#include <ATen/record_function.h>

#include "kernels/cuda_launch.h"

namespace fusedtp {

void sum_pieces(const at::Tensor& out, at::TensorList terms, const at::Tensor& bias) {
  if (out.numel() == 0) return;
  RECORD_USER_SCOPE("fusedtp::sum");
  TORCH_INTERNAL_ASSERT(out.is_contiguous() && !terms.empty());
  for (const at::Tensor& term : terms) {
    TORCH_INTERNAL_ASSERT(term.is_contiguous() && term.numel() == out.numel() && term.dtype() == out.dtype());
  }
  TORCH_INTERNAL_ASSERT(!bias.defined() || (bias.numel() == out.size(-1) && bias.dtype() == out.dtype()));
  const at::Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  if (out.is_cpu()) return cpu::sum_pieces(out, terms, dense_bias);
  if (!out.is_floating_point()) {  // integers here are counts, which are small and add exactly in any order
    out.copy_(at::stack(terms).sum(0).view(out.sizes()));
    return;
  }

  TORCH_CHECK_VALUE(std::ssize(terms) <= cuda::kMaxTerms, "fusedtp: expected at most ", cuda::kMaxTerms,
                    " ranks in one sum, got ", terms.size());
  cuda::SumPieces sum = {};
  sum.out = out.mutable_data_ptr();
  sum.bias = data_or_null(dense_bias);
  sum.numel = out.numel();
  sum.width = bias.defined() ? bias.numel() : 1;
  for (const at::Tensor& term : terms) sum.terms[sum.count++] = term.const_data_ptr();
  FUSEDTP_LAUNCH(out, sum_pieces, sum, kernel_dtype(out));
}

}  // namespace fusedtp
