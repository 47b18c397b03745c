#include "schedules/all_reduce.h"

#include "kernels/allocate.h"
#include "kernels/sum_pieces.h"
#include "schedules/slices.h"

namespace fusedtp {

bool AllReduce::is_small(const Transport& transport, const Box& whole, const at::TensorOptions& options) {
  const int64_t bytes = whole.tokens() * whole.extent(kFeatureAxis) * options.dtype().itemsize();
  return transport.facts().collectives && bytes <= kSmallBytes;
}

AllReduce::AllReduce(Transport& transport, const Box& whole, const at::TensorOptions& options,
                     const Pipelining& how, const at::Tensor& bias)
    : transport_(transport), result_(allocate(whole.shape(), options)), bias_(bias) {
  const bool small = is_small(transport, whole, options);
  two_rounds_ = transport.size() > 2 && !small;
  regions_ = cut(whole, how);
  int64_t pair_bytes = 0;  // no rank's part is larger than rank 0's
  for (size_t piece = 0; piece < regions_.size(); ++piece) pair_bytes += part(piece, 0).of(result_).nbytes();
  terms_exchange_ = transport.open(pair_bytes);
  if (two_rounds_) sums_exchange_ = transport.open(pair_bytes);

  // Window i of both exchanges belongs to piece i. This rank's terms are computed straight into `result_`.
  for (size_t piece = 0; piece < regions_.size(); ++piece) {
    const at::Tensor mine = part(piece, transport.rank()).of(result_);
    if (small) {
      const at::Tensor all = allocate({transport.size(), 1, mine.size(1), mine.size(2)}, options);
      terms_.push_back(all.unbind());
      terms_exchange_->add(all_gather_window(transport, mine, all));
      continue;
    }
    Window window;
    if (divides(piece)) window.pattern = Window::Pattern::kAllToAll;
    std::vector<at::Tensor>& terms = terms_.emplace_back(transport.size());
    terms[transport.rank()] = mine;
    for (int64_t step = 1; step < transport.size(); ++step) {
      const int64_t to = transport.neighbour(step), from = transport.neighbour(-step);
      window.sends.push_back({to, part(piece, to).of(result_)});
      window.receives.push_back(
          {from, terms[from] = terms_exchange_->receive_buffer(from, mine.sizes(), options)});
    }
    terms_exchange_->add(std::move(window));
  }
}

// The rows of a piece that `rank` sums.
Box AllReduce::part(size_t piece, int64_t rank) const {
  const Box& box = regions_[piece];
  if (!two_rounds_) return box;
  const int64_t rows = (box.extent(1) + transport_.size() - 1) / transport_.size();
  const auto edge = [&](int64_t index) { return std::min(box.lo[1] + index * rows, box.hi[1]); };
  return box.with(1, edge(rank), edge(rank + 1));
}

void AllReduce::produce(const Producer& producer, Streams&& streams) {
  for (size_t piece = 0; piece < regions_.size(); ++piece) {
    streams.run([&] { producer(piece, regions_[piece].of(result_)); },
                [this, piece] {
                  terms_exchange_->start(piece);
                  if (two_rounds_)
                    sum_pieces_before(piece);  // the previous piece has had a whole matmul's time to arrive
                });
  }
  streams.drain();
}

void AllReduce::sum_pieces_before(size_t end) {
  for (; summed_ < end; ++summed_) {
    terms_exchange_->retire(summed_);  // the sends must be done, since the sums overwrite their buffers
    const at::Tensor mine = part(summed_, transport_.rank()).of(result_);
    sum_pieces(mine, terms_[summed_], bias_);
    terms_[summed_].clear();
    if (!two_rounds_) continue;

    if (divides(summed_)) {
      const at::Tensor by_rank =
          regions_[summed_].of(result_).view({transport_.size(), 1, mine.size(1), mine.size(2)});
      sums_exchange_->post(all_gather_window(transport_, mine, by_rank));
      continue;
    }
    Window window;
    for (int64_t step = 1; step < transport_.size(); ++step) {
      const int64_t from = transport_.neighbour(-step);
      window.sends.push_back({transport_.neighbour(step), mine});
      window.receives.push_back({from, part(summed_, from).of(result_)});
    }
    sums_exchange_->post(std::move(window));
  }
}

void AllReduce::advance() {
  if (two_rounds_) sum_pieces_before(regions_.size());
}

at::Tensor AllReduce::finish() {
  sum_pieces_before(regions_.size());
  terms_exchange_->finish();
  if (sums_exchange_) sums_exchange_->finish();
  return result_;
}

}  // namespace fusedtp
