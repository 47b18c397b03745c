// An all-reduce in pieces of rows. Each rank sums one part of every piece, and the ranks then share the sums
// in a second round. Two ranks swap their terms instead, and a small sum on NCCL is one all-gather of the
// terms.
#pragma once

#include "schedules/reduction.h"

namespace fusedtp {

class AllReduce final : public Reduction {
 public:
  // Up to here a second round's latency costs more than sending every term to every rank.
  static constexpr int64_t kSmallBytes = 128 << 10;
  static bool is_small(const Transport& transport, const Box& whole, const at::TensorOptions& options);

  // In the sliced or the whole form. `whole` has one sample. `bias` spans all features.
  AllReduce(Transport& transport, const Box& whole, const at::TensorOptions& options, const Pipelining& how,
            const at::Tensor& bias);

  void produce(const Producer& producer, Streams&& streams) override;
  bool has_second_round() const override { return two_rounds_; }
  void advance() override;
  at::Tensor finish() override;

 private:
  Box part(size_t piece, int64_t rank) const;
  bool divides(size_t piece) const { return regions_[piece].extent(1) % transport_.size() == 0; }
  void sum_pieces_before(size_t end);

  Transport& transport_;
  bool two_rounds_;
  at::Tensor result_, bias_;
  std::unique_ptr<Exchange> terms_exchange_, sums_exchange_;
  std::vector<std::vector<at::Tensor>> terms_;  // by piece, then by rank
  size_t summed_ = 0;
};

}  // namespace fusedtp
