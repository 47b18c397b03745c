// Views that skip torch's dispatcher. A schedule makes dozens of views in each call, and through the
// dispatcher they would take the host longer than its launches. They are for plain tensors, below autograd.
#pragma once

#include <ATen/ATen.h>
#include <ATen/ops/as_strided_native.h>

namespace fusedtp {

inline at::Tensor narrowed(const at::Tensor& tensor, int64_t dim, int64_t start, int64_t length) {
  TORCH_CHECK(0 <= start && 0 <= length && start + length <= tensor.size(dim), "fusedtp: expected a part of ",
              tensor.size(dim), " elements, got ", length, " from ", start);
  if (length == tensor.size(dim)) return tensor;
  at::DimVector sizes(tensor.sizes());
  sizes[dim] = length;
  return at::native::as_strided_tensorimpl(tensor, sizes, tensor.strides(),
                                           tensor.storage_offset() + start * tensor.stride(dim));
}

inline at::Tensor transposed(const at::Tensor& matrix) {
  return at::native::as_strided_tensorimpl(matrix, {matrix.size(1), matrix.size(0)},
                                           {matrix.stride(1), matrix.stride(0)});
}

// A contiguous tensor of this shape and dtype, which starts `offset` bytes into the contiguous `memory`.
inline at::Tensor view_at(const at::Tensor& memory, int64_t offset, at::IntArrayRef shape,
                          at::ScalarType dtype) {
  const int64_t item = c10::elementSize(dtype), bytes = c10::multiply_integers(shape) * item;
  const int64_t start = memory.storage_offset() * memory.element_size() + offset;
  TORCH_CHECK(memory.is_contiguous() && 0 <= offset && start % item == 0 &&
                  std::cmp_less_equal(offset + bytes, memory.nbytes()),
              "fusedtp: expected an aligned part of ", memory.nbytes(), " bytes, got ", bytes, " from ",
              offset);
  at::Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(memory.storage()),
                                               memory.key_set(), c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_storage_offset(start / item);
  view.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return view;
}

}  // namespace fusedtp
