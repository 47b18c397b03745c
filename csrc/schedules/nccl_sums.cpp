#include "schedules/nccl_sums.h"

#include "kernels/allocate.h"
#include "kernels/sum_pieces.h"

namespace fusedtp {
namespace {

at::Tensor finished(Exchange& exchange, const at::Tensor& result, const at::Tensor& bias) {
  exchange.finish();
  if (bias.defined()) sum_pieces(result, result, bias);
  return result;
}

}  // namespace

NcclScatter::NcclScatter(Transport& transport, const Split& split, const at::TensorOptions& options,
                         const Pipelining& how, const at::Tensor& bias)
    : transport_(transport),
      own_(split.shard(transport.rank())),
      slices_(slices_of(split, how, /*batched=*/true)),
      result_(allocate(own_.shape(), options)),
      bias_(bias) {
  for (const Slice& slice : slices_) {
    TORCH_INTERNAL_ASSERT(split.axis() == 1 && slice.even() && slice.blocks.size() == 1);
    regions_.push_back(slice.blocks[0]);
  }
  exchange_ = transport.open(result_.nbytes());
}

void NcclScatter::produce(const Producer& producer, Streams&& streams) {
  std::vector<at::Tensor> terms(regions_.size());
  for (size_t i = 0; i < regions_.size(); ++i) {
    terms[i] = allocate(regions_[i].shape(), result_.options());
    streams.run([&] { producer(i, terms[i]); }, [&, i] { send(i, std::exchange(terms[i], {})); });
  }
  streams.drain();
}

void NcclScatter::send(size_t slice, const at::Tensor& term) {
  const at::Tensor sum = slices_[slice].parts[transport_.rank()].of(result_, own_);
  const at::Tensor by_rank = term.view({sum.size(0), transport_.size(), sum.size(1), sum.size(2)});
  exchange_->post({{}, {}, Window::Pattern::kReduceScatter, by_rank.transpose(0, 1), sum});
}

at::Tensor NcclScatter::finish() {
  return finished(*exchange_, result_, bias_);
}

NcclAllReduce::NcclAllReduce(Transport& transport, const Box& whole, const at::TensorOptions& options,
                             const Pipelining& how, const at::Tensor& bias)
    : result_(allocate(whole.shape(), options)), bias_(bias), exchange_(transport.open(result_.nbytes())) {
  regions_ = cut(whole, how);
}

void NcclAllReduce::produce(const Producer& producer, Streams&& streams) {
  for (size_t i = 0; i < regions_.size(); ++i) {
    const at::Tensor rows = regions_[i].of(result_);
    streams.run([&] { producer(i, rows); },
                [this, rows] { exchange_->post({{}, {}, Window::Pattern::kAllReduce, {}, rows}); });
  }
  streams.drain();
}

at::Tensor NcclAllReduce::finish() {
  return finished(*exchange_, result_, bias_);
}

}  // namespace fusedtp
