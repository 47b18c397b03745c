// A reduce-scatter whose step is a GEMM for the same slice of every rank's shard, and then an all-to-all.
//
// Between hosts there are two hops. In the first, one rank of each host collects and sums that host's terms
// for a remote rank. In the second, which is part of the next window, it sends that sum to the remote rank.
// So a byte crosses the network once, at the price of one more rounding.
#pragma once

#include "schedules/reduction.h"
#include "schedules/slices.h"

namespace fusedtp {

class SlicedScatter final : public Reduction {
 public:
  // `how` is the sliced or the whole form. `bias` has all the features.
  SlicedScatter(Transport& transport, const Split& split, const at::TensorOptions& options,
                const Pipelining& how = {}, const at::Tensor& bias = {}, bool batched = false);

  void produce(const Producer& producer, Streams&& streams) override;
  // Use this instead of produce() in the whole form if the term is already computed. `term` is left
  // unchanged.
  void send_whole(const at::Tensor& term) { send(0, {term}); }
  bool has_second_round() const override { return transport_.hosts().two_level(); }
  void advance() override;
  at::Tensor finish() override;

 private:
  // The terms of one slice that this rank adds up, and the windows that deliver them.
  struct Sums {
    // Indexed by the rank that owns the result, then by the rank that computed the term. Terms that do not
    // pass through this rank are undefined.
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
  std::vector<Sums> sums_;  // one for each slice that has been sent
  bool advanced_ = false;
};

}  // namespace fusedtp
