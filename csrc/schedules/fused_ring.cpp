#include "schedules/fused_ring.h"

#include "kernels/allocate.h"
#include "kernels/matmul.h"
#include "kernels/sum_pieces.h"

namespace fusedtp {
namespace {

Tiling tiling_of(const Partition& partition, at::IntArrayRef whole, const Decision& decision, double taper) {
  const Box shard = partition.split(whole).shard(0);
  std::vector<int64_t> ends;
  int64_t end = 0;
  for (const Piece& piece : cut(shard, decision.how.pieces, taper)) {
    for (const Box& box : piece) end += box.tokens();
    if (!piece.empty()) ends.push_back(end);
  }
  return {partition.transport->rank(), partition.transport->size(), shard.extent(0), shard.extent(1), ends,
          decision.tile_columns};
}

// Adds the windows of a ring, one for each step and piece, without starting them. Step s sends to rank + s
// and receives from rank - s. `outgoing[r]` is the matrix of tokens to send to rank r.
std::vector<size_t> add_ring(const Transport& transport, Exchange& exchange, const fused::Shards& shards,
                             const at::Tensor& outgoing) {
  std::vector<size_t> windows;
  for (int64_t step = 1; step < transport.size(); ++step) {
    const int64_t to = transport.neighbour(step), from = transport.neighbour(-step);
    for (int i = 0; i < shards.pieces; ++i) {
      const at::Tensor piece = outgoing[to].slice(0, i ? shards.piece_ends[i - 1] : 0, shards.piece_ends[i]);
      windows.push_back(exchange.add(
          {{{to, piece}}, {{from, exchange.receive_buffer(from, piece.sizes(), piece.options())}}}));
    }
  }
  return windows;
}

// Views the receive buffer as [ranks, tokens, features], with the dtype and the features of `shard`.
at::Tensor as_shards(const PeerMemoryExchange::Landing& landing, const at::Tensor& shard) {
  return landing.regions.view(shard.scalar_type()).unflatten(1, {-1, shard.size(-1)});
}

}  // namespace

std::vector<at::Tensor> fused_gather_matmul(const at::Tensor& shard, at::TensorList weights,
                                            at::TensorList biases, const Partition& partition,
                                            const Decision& decision, bool keep,
                                            const std::function<void()>& meanwhile) {
  Transport& transport = *partition.transport;
  std::vector<int64_t> shape = partition.whole_shape(shard.sizes());
  const Tiling tiling = tiling_of(partition, shape, decision, gather_taper(transport.size()));
  const at::Tensor kept = keep ? allocate(shape, shard.options()) : at::Tensor();
  std::vector<at::Tensor> outputs;
  for (const at::Tensor& weight : weights) {
    shape.back() = weight.size(1);
    outputs.push_back(allocate(shape, shard.options()));
  }

  const auto exchange = transport.open(shard.nbytes());
  const at::Tensor to_all = as_matrix(shard).expand({transport.size(), -1, -1});
  for (size_t window : add_ring(transport, *exchange, tiling.shards, to_all)) exchange->start(window);
  if (meanwhile) meanwhile();
  const auto landing = exchange->in_place()->landing();
  gather_gemm(outputs, kept, shard, as_shards(landing, shard), weights, biases, tiling,
              arrivals_of(landing.flags, landing.flag_stride, landing.before, transport.timeout().count()));
  exchange->in_place()->skip_waits();
  exchange->finish();
  if (keep) outputs.push_back(kept);
  return outputs;
}

FusedScatter::FusedScatter(at::TensorList ins, at::TensorList weights, const Partition& partition,
                           const Decision& decision)
    : shape_(ins[0].sizes().vec()), rank_(partition.transport->rank()) {
  Transport& transport = *partition.transport;
  shape_.back() = weights[0].size(1);
  const Tiling tiling = tiling_of(partition, shape_, decision, scatter_taper(transport.size()));
  shape_ = partition.shard_shape(shape_);
  own_terms_ = allocate({transport.size(), tiling.shards.tokens(), shape_.back()}, ins[0].options());

  exchange_ = transport.open(own_terms_.nbytes() / transport.size());
  windows_ = add_ring(transport, *exchange_, tiling.shards, own_terms_);
  // A stream's wait for a counter has no timeout, so the waits are queued only after the launch has
  // succeeded.
  PeerMemoryExchange& peers = *exchange_->in_place();
  const std::vector<uint32_t> growth = gemm_scatter(own_terms_, ins, weights, tiling, peers.counters());
  for (size_t i = 0; i < windows_.size(); ++i) peers.start_when_counted(windows_[i], i, growth[i]);
}

at::Tensor FusedScatter::finish(const at::Tensor& bias) {
  const at::Tensor result = allocate(shape_, own_terms_.options());
  std::vector<at::Tensor> terms = as_shards(exchange_->in_place()->landing(), own_terms_).unbind();
  terms[rank_] = own_terms_[rank_];
  exchange_->wait_all(windows_);
  sum_pieces(result, terms, bias);
  exchange_->finish();
  return result;
}

}  // namespace fusedtp
