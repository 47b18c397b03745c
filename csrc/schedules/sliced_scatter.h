// A reduce-scatter whose step is a GEMM for the same slice of every rank's shard, and then an all-to-all.
//
// Between hosts, one rank of each collects and sums its host's terms for a remote rank, and sends that sum in
// the next window. So a byte crosses the network once, and the result is rounded once more.
#pragma once

#include "schedules/reduction.h"
#include "schedules/slices.h"

namespace fusedtp {

class SlicedScatter final : public Reduction {
 public:
  // In the sliced or the whole form. `bias` spans all features.
  SlicedScatter(Transport& transport, const Split& split, const at::TensorOptions& options,
                const Pipelining& how = {}, const at::Tensor& bias = {}, bool batched = false);

  void produce(const Producer& producer, Streams&& streams) override;
  // Stands in for produce() in the whole form, when the term is at hand. It is left unchanged.
  void send_whole(const at::Tensor& term) { send(0, {term}); }
  bool has_second_round() const override { return transport_.hosts().two_level(); }
  void advance() override;
  at::Tensor finish() override;

 private:
  // What this rank sums of one slice.
  struct Sums {
    // By the rank that they are for, then by the rank that they come from. Some are undefined.
    std::vector<std::vector<at::Tensor>> terms;
    std::vector<size_t> windows;
  };

  void send(size_t slice, std::vector<at::Tensor> partials);
  void add_second_hop(size_t slice, Window& window);

  Transport& transport_;
  Box own_;
  std::vector<Slice> slices_;
  at::Tensor result_, bias_;
  std::unique_ptr<Exchange> exchange_;
  std::vector<Sums> sums_;  // by slice, of those that have been sent
  bool advanced_ = false;
};

}  // namespace fusedtp
