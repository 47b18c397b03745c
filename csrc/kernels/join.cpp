#include "kernels/join.h"

#include <ATen/record_function.h>

#include "kernels/allocate.h"
#include "kernels/cuda_launch.h"

namespace fusedtp {
namespace {

// The size of dimension `dim`, which is negative, or 1 if the tensor has too few dimensions.
int64_t extent(const at::Tensor& tensor, int64_t dim) {
  return tensor.dim() >= -dim ? tensor.size(dim) : 1;
}

int64_t pitch(const at::Tensor& tensor, int64_t dim) {
  return extent(tensor, dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
}

// Whether copy_blocks can copy this tensor. Very long rows are left to ATen, since a few of them would leave
// most of the GPU idle. So are rows that are not contiguous, such as those of a Conv1D's transposed weight.
bool suits_the_kernel(const at::Tensor& tensor) {
  constexpr int64_t kLongestRowBytes = 256 << 10;
  return !tensor.is_cpu() && tensor.dim() >= 1 && tensor.dim() <= 3 && tensor.stride(-1) == 1 &&
         tensor.element_size() % 2 == 0 && tensor.size(-1) * tensor.element_size() <= kLongestRowBytes &&
         !tensor.is_conj() && !tensor.is_neg();
}

}  // namespace

at::Tensor Copies::join(at::TensorList parts, int64_t dim) {
  std::vector<int64_t> shape = parts[0].sizes().vec();
  shape[dim] = 0;
  for (const at::Tensor& part : parts) shape[dim] += part.size(dim);
  const at::Tensor joined = allocate(shape, parts[0].options());
  int64_t at = 0;
  for (const at::Tensor& part : parts) {
    add(joined.narrow(dim, at, part.size(dim)), part);
    at += part.size(dim);
  }
  return joined;
}

void Copies::split(const at::Tensor& joined, at::TensorList parts, int64_t dim) {
  int64_t at = 0;
  for (const at::Tensor& part : parts) {
    add(part, joined.narrow(dim, at, part.size(dim)));
    at += part.size(dim);
  }
}

void Copies::run() {
  if (copies_.empty()) return;
  RECORD_USER_SCOPE("fusedtp::copies");
  cuda::CopyBlocks blocks = {};
  for (size_t i = 0; i < copies_.size(); ++i) {
    const auto& [to, from] = copies_[i];
    TORCH_INTERNAL_ASSERT(to.sizes() == from.sizes() && to.dtype() == from.dtype());
    if (!suits_the_kernel(to) || !suits_the_kernel(from)) {
      to.copy_(from);
    } else if (to.numel() > 0) {
      blocks.copies[blocks.count++] = {to.mutable_data_ptr(),
                                       from.const_data_ptr(),
                                       {pitch(to, -3), pitch(to, -2)},
                                       {pitch(from, -3), pitch(from, -2)},
                                       to.size(-1) * to.element_size(),
                                       c10::checked_convert<int>(extent(to, -3), "samples"),
                                       c10::checked_convert<int>(extent(to, -2), "rows")};
    }
    if (blocks.count == cuda::kMaxCopies || (blocks.count > 0 && i + 1 == copies_.size())) {
      FUSEDTP_LAUNCH(to, copy_blocks, blocks);
      blocks.count = 0;
    }
  }
  copies_.clear();
}

at::Tensor join_biases(Copies& copies, at::TensorList biases, at::TensorList weights) {
  if (std::ranges::none_of(biases, &at::Tensor::defined)) return {};
  std::vector<at::Tensor> parts = biases.vec();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].defined()) parts[i] = at::zeros({weights[i].size(0)}, weights[i].options());
  }
  return copies.join(parts, 0);
}

}  // namespace fusedtp
