#pragma once

#include <ATen/ATen.h>
#include <sys/mman.h>

namespace fusedtp {

// at::empty, for a buffer that is about to be filled. For a large CPU buffer it also asks for huge pages,
// since faulting the buffer in page by page can take longer than the kernel that writes it. The system may
// refuse.
inline at::Tensor allocate(at::IntArrayRef shape, const at::TensorOptions& options) {
  constexpr uintptr_t kHugePage = 2 << 20;
  at::Tensor tensor = at::empty(shape, options);
  if (tensor.is_cpu() && tensor.nbytes() >= 2 * kHugePage) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (address + tensor.nbytes()) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
  return tensor;
}

}  // namespace fusedtp
