// The statistics of a softmax whose classes are split over ranks. The ranks all-gather eight numbers for each
// row (RowSums in kernels/cuda/softmax.h), and each rank merges them.
#pragma once

#include "schedules/gather.h"

namespace fusedtp {

class SharedSums {
 public:
  // Starts the transfers, unless there is no transport.
  SharedSums(Transport* transport, const at::Tensor& sums);

  // Waits, and returns the rows' statistics.
  at::Tensor finish();

 private:
  at::Tensor sums_;
  std::optional<Gather> gather_;
};

}  // namespace fusedtp
