// An all-reduce whose rows are cut into pieces, each of which is sent as soon as it is computed. Each rank
// sums one part of every piece, and a second round all-gathers the sums. Two cases need only one round: two
// ranks swap their terms, and a small sum on NCCL all-gathers the terms, and each rank then sums everything.
#pragma once

#include "schedules/reduction.h"

namespace fusedtp {

class AllReduce final : public Reduction {
 public:
  // Up to this size, a second round's latency costs more than sending every term to every rank.
  static constexpr int64_t kSmallBytes = 128 << 10;
  static bool is_small(const Transport& transport, const Box& whole, const at::TensorOptions& options);

  // `how.form` is Form::kWhole or Form::kSliced (see pipelining.h). `whole` is the result's shape, with the
  // batch flattened into the tokens of one sample. `bias` is not sharded.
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
  // The number of pieces that have been summed so far.
  size_t summed_ = 0;
};

}  // namespace fusedtp
