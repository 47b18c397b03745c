// Sums over ranks whose terms leave as they are computed. Terms travel in their own dtype. Unless NCCL adds
// them up, they are added in rank order in float32 or better, so a result has the same bits in every run.
#pragma once

#include <functional>

#include "schedules/pipelining.h"
#include "schedules/streams.h"
#include "schedules/tiles.h"
#include "transport/transport.h"

namespace fusedtp {

class Reduction {
 public:
  // Fills `partial` with this rank's term of regions()[region].
  using Producer = std::function<void(size_t region, const at::Tensor& partial)>;

  virtual ~Reduction() = default;

  // The blocks that produce() asks for, in its order.
  const std::vector<Box>& regions() const { return regions_; }
  // Computes every region, and starts each transfer right after the work that it carries.
  virtual void produce(const Producer& producer, Streams&& streams = {}) = 0;
  virtual bool has_second_round() const { return false; }
  // Starts the second round of transfers, if there is one. Call it halfway through other work.
  virtual void advance() {}
  // Waits, and returns this rank's result.
  virtual at::Tensor finish() = 0;

 protected:
  std::vector<Box> regions_;
};

// `bias` spans all features. With `batched`, a region may repeat.
std::unique_ptr<Reduction> make_scatter(Transport& transport, const Split& split,
                                        const at::TensorOptions& options, const Pipelining& how,
                                        const at::Tensor& bias, bool batched);

// `whole` has one sample.
std::unique_ptr<Reduction> make_all_reduce(Transport& transport, const Box& whole,
                                           const at::TensorOptions& options, const Pipelining& how,
                                           const at::Tensor& bias, bool batched);

// Starts the sum of a tensor that is at hand, and leaves it unchanged. The result is flat: [1, numel, 1].
std::unique_ptr<Reduction> start_all_reduce(Transport& transport, const at::Tensor& term);
// The same with no copy: `fill` writes the term where it is sent from.
std::unique_ptr<Reduction> start_all_reduce(Transport& transport, at::IntArrayRef shape,
                                            const at::TensorOptions& options,
                                            const std::function<void(const at::Tensor&)>& fill);

}  // namespace fusedtp
