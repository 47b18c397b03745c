#include "kernels/norm.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include "kernels/allocate.h"
#include "kernels/cpu/norm_rows.h"
#include "kernels/cuda_launch.h"

namespace fusedtp {
namespace {

using cpu::grain;

// The CPU's partial sums cover fixed blocks of rows, so their bits do not depend on the number of threads.
constexpr int64_t kLeastBlockRows = 32, kMostBlocks = 128;

const cpu::NormKernels& cpu_kernels() {
#ifdef FUSEDTP_AVX2
  if (cpu::uses_avx2()) return cpu::AVX2::kNormKernels;
#endif
  return cpu::DEFAULT::kNormKernels;
}

}  // namespace

const char* cpu_instruction_set() {
  return cpu_kernels().instruction_set;
}

LocalNorm::LocalNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, bool centred,
                     int64_t total_width)
    : x_(x.contiguous()),
      wide_(x.options().dtype(at::toOpMathType(x.scalar_type()))),
      parameters_((weight.defined() ? weight
                   : bias.defined() ? bias
                                    : x)
                      .options()) {
  const auto prepared = [&](const at::Tensor& parameter) {
    if (!parameter.defined()) return parameter;
    TORCH_CHECK_VALUE(parameter.numel() == x.size(1) && parameter.device() == x.device() &&
                          parameter.dtype() == parameters_.dtype() &&
                          (parameter.dtype() == x.dtype() || parameter.dtype() == wide_.dtype()),
                      "fusedtp::norm: expected parameters that fit x of shape ", x.sizes(), " and ",
                      x.options(), ", got ", parameter.sizes(), " and ", parameter.options());
    return (x.is_cpu() ? parameter.to(wide_) : parameter).contiguous();
  };
  weight_ = prepared(weight);
  bias_ = prepared(bias);
  norm_ = {x.size(0),           x.size(1),
           total_width,         centred,
           kernel_dtype(x),     parameters_.dtype() != x.dtype(),
           x_.const_data_ptr(), data_or_null(weight_)};
}

at::Tensor LocalNorm::statistics() const {
  const at::Tensor result = row_pairs();
  void* out = result.mutable_data_ptr();
  if (x_.is_cpu()) {
    at::parallel_for(0, norm_.rows, grain(norm_.width),
                     [&](int64_t begin, int64_t end) { cpu_kernels().statistics(norm_, {begin, end}, out); });
  } else {
    FUSEDTP_LAUNCH(x_, norm_statistics, norm_, out);
  }
  return result;
}

std::pair<at::Tensor, at::Tensor> LocalNorm::normalize(const at::Tensor& statistics, at::IntArrayRef widths,
                                                       double eps) const {
  const at::Tensor y = allocate(x_.sizes(), x_.options()), saved = row_pairs();
  cuda::NormForward forward = {data_or_null(bias_),
                               eps,
                               data_or_null(statistics),
                               static_cast<int>(widths.size()),
                               {},
                               y.mutable_data_ptr(),
                               saved.mutable_data_ptr()};
  TORCH_INTERNAL_ASSERT(forward.ranks <= cuda::kMaxNormRanks);
  std::copy(widths.begin(), widths.end(), forward.widths);
  if (x_.is_cpu()) {
    at::parallel_for(0, norm_.rows, grain(norm_.width), [&](int64_t begin, int64_t end) {
      cpu_kernels().forward(norm_, {begin, end}, forward);
    });
  } else {
    FUSEDTP_LAUNCH(x_, norm_forward, norm_, forward);
  }
  return {y, saved};
}

void LocalNorm::begin_backward(const at::Tensor& dy, const at::Tensor& saved, bool needs_weight,
                               bool needs_bias, [[maybe_unused]] bool one_pass) {
  TORCH_CHECK_VALUE(dy.sizes() == x_.sizes() && dy.dtype() == x_.dtype() && saved.numel() == 2 * norm_.rows &&
                        saved.dtype() == wide_.dtype(),
                    "fusedtp::norm_backward: expected a gradient and statistics that fit x of shape ",
                    x_.sizes());
  dy_ = dy.contiguous();
  saved_ = saved.contiguous();
  needs_weight_ = needs_weight;
  backward_ = {dy_.const_data_ptr(), saved_.const_data_ptr(), needs_bias, nullptr,
               std::clamp<int64_t>(norm_.rows / kLeastBlockRows, 1, kMostBlocks)};
  if (!x_.is_cpu()) FUSEDTP_LAUNCH(x_, norm_plan_backward, norm_, one_pass, backward_);
  if (!needs_weight && !needs_bias) return;
  partials_ = at::empty({backward_.partial_rows, 1 + needs_bias, norm_.width}, wide_);
  backward_.partials = (x_.is_cpu() ? partials_.zero_() : partials_).mutable_data_ptr();
}

void LocalNorm::backward_on_cpu(void* partials, void* own_sums, const at::Tensor& all_sums, void* dx) const {
  const int64_t blocks = backward_.partial_rows;
  const int64_t block_bytes = (1 + backward_.sums_bias) * norm_.width * wide_.dtype().itemsize();
  const int ranks = all_sums.defined() ? all_sums.size(0) : 1;
  at::parallel_for(0, blocks, grain(x_.numel() / blocks), [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      cuda::NormBackward backward = backward_;
      backward.partials = partials ? static_cast<char*>(partials) + block * block_bytes : nullptr;
      const cpu::Rows rows = {norm_.rows * block / blocks, norm_.rows * (block + 1) / blocks};
      cpu_kernels().backward(norm_, rows, backward, own_sums, data_or_null(all_sums), ranks, dx);
    }
  });
}

at::Tensor LocalNorm::row_sums() const {
  const at::Tensor sums = row_pairs();
  if (x_.is_cpu()) {
    backward_on_cpu(backward_.partials, sums.mutable_data_ptr(), {}, nullptr);
  } else {
    FUSEDTP_LAUNCH(x_, norm_backward_sums, norm_, backward_, sums.mutable_data_ptr());
  }
  return sums;
}

at::Tensor LocalNorm::input_gradient(const at::Tensor& sums) const {
  const at::Tensor dx = allocate(x_.sizes(), x_.options());
  if (x_.is_cpu()) {
    backward_on_cpu(sums.defined() ? nullptr : backward_.partials, nullptr, sums, dx.mutable_data_ptr());
  } else {
    FUSEDTP_LAUNCH(x_, norm_input_gradient, norm_, backward_, data_or_null(sums),
                   sums.defined() ? sums.size(0) : 1, dx.mutable_data_ptr());
  }
  return dx;
}

std::pair<at::Tensor, at::Tensor> LocalNorm::parameter_gradients() const {
  const auto gradient = [&](bool needed) {
    return needed ? at::empty({norm_.width}, parameters_) : at::Tensor();
  };
  const at::Tensor dweight = gradient(needs_weight_), dbias = gradient(backward_.sums_bias);
  if (x_.is_cpu()) {
    const at::Tensor totals = partials_.sum(0);
    if (dweight.defined()) dweight.copy_(totals[0]);
    if (dbias.defined()) dbias.copy_(totals[1]);
  } else {
    FUSEDTP_LAUNCH(x_, norm_parameter_gradients, norm_, backward_,
                   dweight.defined() ? dweight.mutable_data_ptr() : nullptr,
                   dbias.defined() ? dbias.mutable_data_ptr() : nullptr);
  }
  return {dweight, dbias};
}

}  // namespace fusedtp
