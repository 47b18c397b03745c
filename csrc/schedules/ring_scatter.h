// A reduce-scatter with one peer a step: the other ranks' pieces are computed and sent first, the own one
// last.
#pragma once

#include "schedules/reduction.h"

namespace fusedtp {

class RingScatter final : public Reduction {
 public:
  // `pieces` cuts each shard. `bias` spans all features.
  RingScatter(Transport& transport, const Split& split, const at::TensorOptions& options, int64_t pieces,
              const at::Tensor& bias);

  void produce(const Producer& producer, Streams&& streams) override;
  at::Tensor finish() override;

 private:
  // A block of the own shard, and every rank's term of it.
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
