#include "kernels/matmul.h"

#include <ATen/record_function.h>
#include <c10/util/accumulate.h>

#include "kernels/views.h"

namespace fusedtp {
namespace {

// Samples with fewer rows than this make poor GEMMs of their own, and are packed together instead.
constexpr int64_t kLongRun = 128;
constexpr int64_t kPackedRowsOnCpu = 1024;

bool folds(const at::Tensor& tensor) {
  return tensor.size(0) == 1 || tensor.size(1) == 1 || tensor.stride(0) == tensor.size(1) * tensor.stride(1);
}

void gemm(at::Tensor out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias, bool add) {
  if (add) {
    out.addmm_(a, b);
  } else if (bias.defined()) {
    at::addmm_out(out, bias, a, b);
  } else {
    at::mm_out(out, a, b);
  }
}

void multiply(at::Tensor out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias, bool add) {
  if (out.numel() == 0) return;
  RECORD_USER_SCOPE("fusedtp::matmul");
  if (out.dim() == 2) return gemm(out, a, b, bias, add);
  if (folds(out) && folds(a)) return gemm(as_matrix(out), as_matrix(a), b, bias, add);

  const int64_t samples = out.size(0), rows = out.size(1);
  if (rows >= kLongRun && !out.is_cpu()) {
    const at::Tensor repeated = b.expand({samples, b.size(0), b.size(1)});  // a batch stride of 0
    if (add) {
      out.baddbmm_(a, repeated);
    } else if (bias.defined()) {
      at::baddbmm_out(out, bias, a, repeated);
    } else {
      at::bmm_out(out, a, repeated);
    }
    return;
  }

  const int64_t step = !out.is_cpu()                     ? samples
                       : rows >= kLongRun && !folds(out) ? 1
                                                         : kPackedRowsOnCpu / rows + 1;
  for (int64_t first = 0; first < samples; first += step) {
    const at::Tensor target = out.slice(0, first, first + step);
    const at::Tensor packed = folds(target) ? target
                              : add         ? target.contiguous()
                                            : at::empty(target.sizes(), out.options());
    gemm(as_matrix(packed), as_matrix(a.slice(0, first, first + step)), b, bias, add);
    if (!packed.is_same(target)) target.copy_(packed);
  }
}

}  // namespace

at::Tensor as_matrix(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes();
  const std::array<int64_t, 2> shape = {c10::multiply_integers(sizes.begin(), sizes.end() - 1), sizes.back()};
  return tensor.is_contiguous() ? view_at(tensor, 0, shape, tensor.scalar_type()) : tensor.reshape(shape);
}

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  multiply(out, a, b, bias, /*add=*/false);
}

void matmul_add(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b) {
  multiply(out, a, b, {}, /*add=*/true);
}

void matmul_wide(at::Tensor out, const at::Tensor& a, const at::Tensor& b, bool add) {
  const at::ScalarType wide = out.scalar_type();
  if (out.numel() == 0) return;
  // The operands are converted first where no mixed-precision GEMM can run: the CPU has none, and torch
  // refuses cuBLAS's while float16 accumulation is switched on.
  const bool refused = a.scalar_type() == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS();
  if (a.scalar_type() == wide || out.is_cpu() || refused || a.size(1) == 0) {
    return multiply(out, a.to(wide), b.to(wide), {}, add);
  }
  RECORD_USER_SCOPE("fusedtp::matmul");
  if (add) {
    at::addmm_out(out, out, a, b, wide);
  } else {
    at::mm_out(out, a, b, wide);
  }
}

}  // namespace fusedtp
