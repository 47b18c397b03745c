#include "schedules/softmax.h"

#include "kernels/softmax.h"

namespace fusedtp {

SharedSums::SharedSums(Transport* transport, const at::Tensor& sums) : sums_(sums) {
  if (!transport || sums.numel() == 0) return;
  const std::vector<int64_t> one_each(transport->size(), 1);
  gather_.emplace(*transport, sums,
                  Split({{}, {transport->size(), sums.size(0), sums.size(1)}}, 0, one_each));
}

at::Tensor SharedSums::finish() {
  return merge_sums(gather_ ? gather_->finish() : sums_.unsqueeze(0));
}

}  // namespace fusedtp
