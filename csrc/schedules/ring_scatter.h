// A reduce-scatter in the ring form, which sends to one peer in each step. The terms for the other ranks are
// computed and sent first, and the term for this rank's own shard is computed last.
#pragma once

#include "schedules/reduction.h"

namespace fusedtp {

class RingScatter final : public Reduction {
 public:
  // Each shard is cut into `pieces` pieces. `bias` has all the features.
  RingScatter(Transport& transport, const Split& split, const at::TensorOptions& options, int64_t pieces,
              const at::Tensor& bias);

  void produce(const Producer& producer, Streams&& streams) override;
  at::Tensor finish() override;

 private:
  // A block of this rank's shard, every rank's term of that block, and the windows that deliver those terms.
  struct Sum {
    Box box;
    std::vector<at::Tensor> terms;
    std::vector<size_t> windows;
  };
  // A window, and the buffers that it sends: one for each region.
  struct Stage {
    size_t window;
    std::vector<at::Tensor> partials;
  };

  Box own_;
  at::Tensor result_, bias_;
  std::unique_ptr<Exchange> exchange_;
  std::vector<Stage> stages_;
  std::vector<Sum> sums_;
};

}  // namespace fusedtp
