// Sums that use NCCL's own reduce-scatter or all-reduce, in the whole or the sliced form. They round to the
// tensor's dtype at each hop between ranks, as torch's collectives do.
#pragma once

#include "schedules/reduction.h"
#include "schedules/slices.h"

namespace fusedtp {

// Each step is one GEMM for the same slice of every rank's shard, and then a reduce-scatter.
class NcclScatter final : public Reduction {
 public:
  // `split` must give every rank the same number of rows. In the sliced form, a region is a Box with repeats,
  // so the producer runs a batched GEMM.
  NcclScatter(Transport& transport, const Split& split, const at::TensorOptions& options,
              const Pipelining& how, const at::Tensor& bias);

  void produce(const Producer& producer, Streams&& streams) override;
  // Use this instead of produce() in the whole form if the term is already computed, and is contiguous.
  void send_whole(const at::Tensor& term) { send(0, term); }
  at::Tensor finish() override;

 private:
  void send(size_t slice, const at::Tensor& term);

  Transport& transport_;
  Box own_;
  std::vector<Slice> slices_;
  at::Tensor result_, bias_;
  std::unique_ptr<Exchange> exchange_;
};

// Each step is one GEMM for some rows, and then an all-reduce in place.
class NcclAllReduce final : public Reduction {
 public:
  // `whole` is the result's shape, with the batch flattened into the tokens of one sample.
  NcclAllReduce(Transport& transport, const Box& whole, const at::TensorOptions& options,
                const Pipelining& how, const at::Tensor& bias);

  void produce(const Producer& producer, Streams&& streams) override;
  at::Tensor finish() override;

 private:
  at::Tensor result_, bias_;
  std::unique_ptr<Exchange> exchange_;
};

}  // namespace fusedtp
