#include "schedules/ring_scatter.h"

#include "kernels/allocate.h"
#include "kernels/sum_pieces.h"

namespace fusedtp {

RingScatter::RingScatter(Transport& transport, const Split& split, const at::TensorOptions& options,
                         int64_t pieces, const at::Tensor& bias)
    : own_(split.shard(transport.rank())),
      result_(allocate(own_.shape(), options)),
      bias_(own_.features_of(bias, 0)),
      exchange_(transport.open(split.largest_numel() * result_.element_size())) {
  const double ratio = scatter_taper(transport.size());
  const std::vector<Piece> incoming = cut(own_, pieces, ratio);
  for (const Piece& piece : incoming) {
    for (const Box& box : piece) {
      sums_.push_back({box, std::vector<at::Tensor>(transport.size()), {}});
      sums_.back().terms[transport.rank()] = box.of(result_, own_);
    }
  }

  // Step s sends to rank + s and receives from rank - s, one window for each piece.
  for (int64_t step = 1; step < transport.size(); ++step) {
    const int64_t to = transport.neighbour(step), from = transport.neighbour(-step);
    const std::vector<Piece> outgoing = cut(split.shard(to), pieces, ratio);
    auto sum = sums_.begin();
    for (int64_t i = 0; i < pieces; ++i) {
      Window window;
      Stage& stage = stages_.emplace_back();
      for (const Box& box : outgoing[i]) {
        regions_.push_back(box);
        stage.partials.push_back(allocate(box.shape(), options));
        window.sends.push_back({to, stage.partials.back()});
      }
      const auto first = sum;
      for (const Box& box : incoming[i]) {
        window.receives.push_back(
            {from, (sum++)->terms[from] = exchange_->receive_buffer(from, box.shape(), options)});
      }
      stage.window = exchange_->add(std::move(window));
      for (auto added = first; added != sum; ++added) added->windows.push_back(stage.window);
    }
  }
  regions_.push_back(own_);
}

void RingScatter::produce(const Producer& producer, Streams&& streams) {
  size_t region = 0;
  for (const Stage& stage : stages_) {
    streams.run(
        [&] {
          for (const at::Tensor& partial : stage.partials) producer(region++, partial);
        },
        [this, window = stage.window] { exchange_->start(window); });
  }
  streams.run([&] { producer(region, result_); });
  streams.drain();
  stages_.clear();
}

at::Tensor RingScatter::finish() {
  for (const Sum& sum : sums_) {
    exchange_->wait_all(sum.windows);
    sum_pieces(sum.box.of(result_, own_), sum.terms, bias_);
  }
  exchange_->finish();
  sums_.clear();
  return result_;
}

}  // namespace fusedtp
