#include "kernels/softmax.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include "kernels/cpu/softmax_rows.h"
#include "kernels/cuda_launch.h"

namespace fusedtp {
namespace {

constexpr int64_t kMostRowsOrClasses = 1 << 30;  // the CUDA kernels count them in 32 bits

const cpu::SoftmaxKernels& cpu_kernels() {
#ifdef FUSEDTP_AVX2
  if (cpu::uses_avx2()) return cpu::AVX2::kSoftmaxKernels;
#endif
  return cpu::DEFAULT::kSoftmaxKernels;
}

template <typename Arguments>
void on_threads(void (*kernel)(const Arguments&, cpu::Rows), const Arguments& arguments) {
  at::parallel_for(0, arguments.logits.rows, cpu::grain(arguments.logits.classes),
                   [&](int64_t begin, int64_t end) { kernel(arguments, {begin, end}); });
}

at::Tensor beside(const at::Tensor& logits, const at::Tensor& tensor, at::IntArrayRef shape,
                  at::ScalarType dtype) {
  TORCH_CHECK_VALUE(
      tensor.sizes() == shape && tensor.scalar_type() == dtype && tensor.device() == logits.device(),
      "fusedtp: beside logits of shape ", logits.sizes(), " on ", logits.device(), ", expected ", shape,
      " of ", dtype, ", got ", tensor.sizes(), " and ", tensor.options());
  return tensor.contiguous();
}

at::ScalarType wide(const at::Tensor& logits) {
  return at::toOpMathType(logits.scalar_type());
}

cuda::Logits describe(const at::Tensor& values, const at::Tensor& targets, const at::Tensor& weights,
                      Transform transform) {
  return {values.size(0),        values.size(1),          values.stride(0),
          kernel_dtype(values),  values.const_data_ptr(), targets.const_data_ptr<int64_t>(),
          data_or_null(weights), transform.scale,         transform.cap};
}

template <typename W>
void merge_on_cpu(const cuda::MergeRows& merge) {
  for (int64_t row = 0; row < merge.rows; ++row) {
    static_cast<cuda::RowStatistics<W>*>(merge.statistics)[row] =
        cuda::merge_row(static_cast<const cuda::RowSums<W>*>(merge.sums) + row, merge.ranks, merge.rows);
  }
}

}  // namespace

LocalLogits::LocalLogits(const at::Tensor& values, const at::Tensor& targets, const at::Tensor& weights,
                         Transform transform)
    : values_(values.stride(1) == 1 ? values : values.contiguous()),
      targets_(beside(values, targets, {values.size(0)}, at::kLong)),
      weights_(weights.defined() ? beside(values, weights, {values.size(1)}, wide(values)) : weights),
      transform_(transform) {
  TORCH_CHECK_VALUE(std::max(values.size(0), values.size(1)) <= kMostRowsOrClasses,
                    "fusedtp: expected at most ", kMostRowsOrClasses, " tokens and classes on a rank, got ",
                    values.sizes());
}

at::Tensor LocalLogits::sums(bool detailed) const {
  const at::Tensor sums =
      at::empty({values_.size(0), cuda::kRowValues}, values_.options().dtype(wide(values_)));
  if (sums.numel() == 0) return sums;
  RECORD_USER_SCOPE("fusedtp::softmax");
  const cuda::SumRows sum = {describe(values_, targets_, weights_, transform_), detailed,
                             sums.mutable_data_ptr()};
  if (values_.is_cpu()) {
    on_threads(cpu_kernels().sum_rows, sum);
  } else {
    FUSEDTP_LAUNCH(values_, sum_rows, sum);
  }
  return sums;
}

void LocalLogits::gradient_into(const at::Tensor& gradient, const at::Tensor& statistics,
                                const at::Tensor& upstream) const {
  if (values_.numel() == 0) return;
  RECORD_USER_SCOPE("fusedtp::softmax");
  const at::Tensor rows = beside(values_, statistics, {values_.size(0), cuda::kRowValues}, wide(values_));
  const at::Tensor above = beside(values_, upstream, {values_.size(0), cuda::kUpstreamValues}, wide(values_));
  const cuda::LogitGradient arguments = {describe(values_, targets_, weights_, transform_),
                                         rows.const_data_ptr(), above.const_data_ptr(),
                                         gradient.mutable_data_ptr(), gradient.stride(0)};
  if (values_.is_cpu()) {
    on_threads(cpu_kernels().logit_gradient, arguments);
  } else {
    FUSEDTP_LAUNCH(values_, logit_gradient, arguments);
  }
}

at::Tensor merge_sums(const at::Tensor& sums) {
  TORCH_INTERNAL_ASSERT(sums.is_contiguous() && sums.dim() == 3 && sums.size(2) == cuda::kRowValues);
  const at::Tensor statistics = at::empty(sums.sizes().slice(1), sums.options());
  if (statistics.numel() == 0) return statistics;
  const cuda::MergeRows merge = {sums.size(1), static_cast<int>(sums.size(0)), sums.const_data_ptr(),
                                 statistics.mutable_data_ptr()};
  if (sums.is_cpu()) {
    sums.scalar_type() == at::kDouble ? merge_on_cpu<double>(merge) : merge_on_cpu<float>(merge);
  } else {
    FUSEDTP_LAUNCH(sums, merge_rows, merge, kernel_dtype(sums));
  }
  return statistics;
}

}  // namespace fusedtp
