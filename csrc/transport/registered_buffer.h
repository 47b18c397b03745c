// A buffer that is registered with NCCL, which calls it a symmetric window. On a communicator with the
// zero-CTA policy, NCCL runs an all-gather on copy engines if its data lies in this buffer, at the same
// offset on every rank.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace fusedtp {

// The buffer is lent to one exchange at a time. All ranks open their exchanges in the same order, so lend()
// gives the same answer on every rank.
class RegisteredBuffer {
 public:
  // `bytes` must have the same length on every rank.
  void adopt(at::Tensor bytes) { bytes_ = std::move(bytes); }
  bool exists() const { return bytes_.defined(); }

  // Returns a contiguous tensor in the buffer with the shape and dtype of `like`, which is valid until
  // take_back(). The result is undefined if `like` is too small or does not fit, or if another borrower has
  // the buffer.
  at::Tensor lend(const at::Tensor& like, const void* borrower) {
    const int64_t length = like.nbytes();
    if (length < kLeastBytes || used_ + length > bytes_.numel()) return {};
    if (borrower_ && borrower_ != borrower) return {};
    if (!borrower_ && stream_ && *stream_ != current_stream()) {
      c10::Event emptied(stream_->device_type());  // the last borrower copied its data out on another stream
      emptied.record(*stream_);
      emptied.block(current_stream());
    }
    borrower_ = borrower;
    const int64_t start = std::exchange(used_, (used_ + length + kAlignment - 1) / kAlignment * kAlignment);
    return bytes_.narrow(0, start, length).view(like.scalar_type()).view(like.sizes());
  }

  void take_back(const void* borrower) {
    if (borrower_ != borrower) return;
    borrower_ = nullptr;
    used_ = 0;
    stream_ = current_stream();
  }

 private:
  // A smaller all-gather is faster on NCCL's kernels, which need no copy in and out.
  static constexpr int64_t kLeastBytes = 1 << 20, kAlignment = 4096;

  c10::Stream current_stream() const {
    return c10::impl::VirtualGuardImpl(bytes_.device().type()).getStream(bytes_.device());
  }

  at::Tensor bytes_;
  int64_t used_ = 0;
  const void* borrower_ = nullptr;
  std::optional<c10::Stream> stream_;
};

}  // namespace fusedtp
