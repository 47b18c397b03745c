// Picks the class that carries out each form of a sum.
#include "schedules/reduction.h"

#include <c10/util/accumulate.h>

#include "schedules/all_reduce.h"
#include "schedules/gather.h"
#include "schedules/nccl_sums.h"
#include "schedules/ring_scatter.h"
#include "schedules/sliced_scatter.h"

namespace fusedtp {
namespace {

Split in_chunks_of_rows(const Box& whole, int64_t ranks) {
  const int64_t rows = whole.extent(1), most = (rows + ranks - 1) / ranks;
  std::vector<int64_t> sizes;
  for (int64_t rank = 0; rank < ranks; ++rank)
    sizes.push_back(std::clamp<int64_t>(rows - rank * most, 0, most));
  return {whole, 1, sizes};
}

// An all-reduce as a reduce-scatter and then an all-gather. It serves the ring form, and groups on several
// hosts, where each of its halves sends a byte across the network only once.
class ScatterThenGather final : public Reduction {
 public:
  ScatterThenGather(Transport& transport, const Box& whole, const at::TensorOptions& options,
                    const Pipelining& how, const at::Tensor& bias, bool batched)
      : transport_(transport),
        split_(in_chunks_of_rows(whole, transport.size())),
        ring_(how.form == Form::kRing) {
    scatter_ = make_scatter(transport, split_, options, {how.form, how.pieces}, bias, batched);
    regions_ = scatter_->regions();
  }

  void produce(const Producer& producer, Streams&& streams) override {
    scatter_->produce(producer, std::move(streams));
  }
  bool has_second_round() const override { return true; }
  void advance() override {
    if (!scatter_) return;
    const at::Tensor sum = std::exchange(scatter_, nullptr)->finish();
    gather_.emplace(transport_, sum, split_, ring_ ? Pipelining{Form::kRing, 1} : Pipelining{});
  }
  at::Tensor finish() override {
    advance();
    return gather_->finish();
  }

 private:
  Transport& transport_;
  Split split_;
  bool ring_;
  std::unique_ptr<Reduction> scatter_;
  std::optional<Gather> gather_;
};

}  // namespace

std::unique_ptr<Reduction> make_scatter(Transport& transport, const Split& split,
                                        const at::TensorOptions& options, const Pipelining& how,
                                        const at::Tensor& bias, bool batched) {
  if (how.nccl_sums) return std::make_unique<NcclScatter>(transport, split, options, how, bias);
  if (how.form == Form::kRing)
    return std::make_unique<RingScatter>(transport, split, options, how.pieces, bias);
  return std::make_unique<SlicedScatter>(transport, split, options, how, bias, batched);
}

std::unique_ptr<Reduction> make_all_reduce(Transport& transport, const Box& whole,
                                           const at::TensorOptions& options, const Pipelining& how,
                                           const at::Tensor& bias, bool batched) {
  if (how.nccl_sums) return std::make_unique<NcclAllReduce>(transport, whole, options, how, bias);
  const bool small = AllReduce::is_small(transport, whole, options);
  if (how.form == Form::kRing || (transport.hosts().two_level() && !small)) {
    return std::make_unique<ScatterThenGather>(transport, whole, options, how, bias, batched);
  }
  return std::make_unique<AllReduce>(transport, whole, options, how, bias);
}

std::unique_ptr<Reduction> start_all_reduce(Transport& transport, const at::Tensor& term) {
  return start_all_reduce(transport, term.sizes(), term.options(),
                          [&](const at::Tensor& to) { to.copy_(term); });
}

std::unique_ptr<Reduction> start_all_reduce(Transport& transport, at::IntArrayRef shape,
                                            const at::TensorOptions& options,
                                            const std::function<void(const at::Tensor&)>& fill) {
  const Box flat = {{}, {1, c10::multiply_integers(shape), 1}};
  auto sum = make_all_reduce(transport, flat, options, {}, {}, /*batched=*/false);
  sum->produce([&](size_t, const at::Tensor& partial) { fill(partial.view(shape)); });
  return sum;
}

}  // namespace fusedtp
