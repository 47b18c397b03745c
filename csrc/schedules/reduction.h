// Sums over ranks: reduce-scatters, called scatters here, and all-reduces. A term is one rank's contribution
// to a sum, and each block of it is sent as soon as it is computed, in its own dtype. Unless NCCL does the
// adding, terms are added in rank order in float32 or better, so a result has the same bits in every run.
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

  // The blocks of this rank's term, in the order in which produce() asks for them.
  const std::vector<Box>& regions() const { return regions_; }
  // Calls `producer` for every region, and starts each transfer as soon as its data has been computed.
  virtual void produce(const Producer& producer, Streams&& streams = {}) = 0;
  virtual bool has_second_round() const { return false; }
  // Starts the second round of transfers, if there is one. Call it halfway through the work that overlaps
  // with the sum, so that both rounds are hidden.
  virtual void advance() {}
  // Waits, and returns this rank's result.
  virtual at::Tensor finish() = 0;

 protected:
  std::vector<Box> regions_;
};

// Makes a reduce-scatter into the shards of `split`. `bias` has all the features. With `batched`, a region
// may be a Box with repeats.
std::unique_ptr<Reduction> make_scatter(Transport& transport, const Split& split,
                                        const at::TensorOptions& options, const Pipelining& how,
                                        const at::Tensor& bias, bool batched);

// Makes an all-reduce of `whole`, which must have one sample. The other arguments are as for make_scatter.
std::unique_ptr<Reduction> make_all_reduce(Transport& transport, const Box& whole,
                                           const at::TensorOptions& options, const Pipelining& how,
                                           const at::Tensor& bias, bool batched);

// Starts an all-reduce of a tensor that is already computed, and leaves that tensor unchanged. The result is
// flat: [1, numel, 1].
std::unique_ptr<Reduction> start_all_reduce(Transport& transport, const at::Tensor& term);
// Starts an all-reduce without copying its input: `fill` writes this rank's term straight into the send
// buffer.
std::unique_ptr<Reduction> start_all_reduce(Transport& transport, at::IntArrayRef shape,
                                            const at::TensorOptions& options,
                                            const std::function<void(const at::Tensor&)>& fill);

}  // namespace fusedtp
