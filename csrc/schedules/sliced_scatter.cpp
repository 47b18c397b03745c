#include "schedules/sliced_scatter.h"

#include "kernels/allocate.h"
#include "kernels/sum_pieces.h"

namespace fusedtp {
namespace {

std::vector<at::Tensor> defined(std::vector<at::Tensor> terms) {
  std::erase_if(terms, [](const at::Tensor& term) { return !term.defined(); });
  return terms;
}

}  // namespace

SlicedScatter::SlicedScatter(Transport& transport, const Split& split, const at::TensorOptions& options,
                             const Pipelining& how, const at::Tensor& bias, bool batched)
    : transport_(transport),
      own_(split.shard(transport.rank())),
      slices_(slices_of(split, how, batched)),
      result_(allocate(own_.shape(), options)),
      bias_(own_.features_of(bias, 0)),
      exchange_(transport.open(split.largest_numel() * result_.element_size())) {
  for (const Slice& slice : slices_)
    regions_.insert(regions_.end(), slice.blocks.begin(), slice.blocks.end());
}

void SlicedScatter::produce(const Producer& producer, Streams&& streams) {
  size_t region = 0;
  std::vector<std::vector<at::Tensor>> partials(slices_.size());
  for (size_t i = 0; i < slices_.size(); ++i) {
    for (const Box& block : slices_[i].blocks)
      partials[i].push_back(allocate(block.shape(), result_.options()));
    streams.run(
        [&] {
          for (const at::Tensor& partial : partials[i]) producer(region++, partial);
        },
        [&, i] { send(i, std::move(partials[i])); });
  }
  streams.drain();
}

// Posts the window of one slice. `partials` has this rank's term of each block of the slice.
void SlicedScatter::send(size_t index, std::vector<at::Tensor> partials) {
  const Slice& slice = slices_[index];
  const Hosts& hosts = transport_.hosts();
  const int64_t rank = transport_.rank(), ranks = transport_.size();
  Sums& sums = sums_.emplace_back(Sums{std::vector<std::vector<at::Tensor>>(ranks), {}});
  Window window;
  if (slice.even() && !slice.blocks.empty() && !hosts.two_level())
    window.pattern = Window::Pattern::kAllToAll;

  at::Tensor strided;  // this rank's own term, if it is to be made contiguous while the others travel
  const at::Tensor mine = slice.parts[rank].of(result_, own_);
  for (int64_t step = 0; step < ranks; ++step) {
    // With relays, one rank may send another several terms. Messages match by order, so both ranks go through
    // the targets in ascending order.
    const int64_t target = hosts.two_level() ? step : transport_.neighbour(step);
    const Box& part = slice.parts[target];
    if (part.tokens() == 0) continue;
    const at::Tensor term = part.of(partials[slice.block_of[target]], slice.blocks[slice.block_of[target]]);
    const bool stays = term.is_contiguous() || (travels_in_runs(term) && !transport_.facts().lands_in_place);
    const int64_t collector = hosts.two_level() ? hosts.relay(target, rank) : target;
    if (collector != rank) {
      window.sends.push_back({collector, stays ? term : term.contiguous()});
      continue;
    }
    at::Tensor& kept = (sums.terms[target] = std::vector<at::Tensor>(ranks))[rank];
    if (target != rank || term.is_contiguous()) {
      kept = term.contiguous();
    } else if (kept = mine; stays) {
      strided = term;
    } else {
      mine.copy_(term);
    }
  }
  partials.clear();  // frees the terms that were packed into copies, before the receive buffers are allocated

  for (int64_t target = 0; target < ranks; ++target) {
    for (int64_t step = 1; step < ranks && !sums.terms[target].empty(); ++step) {
      const int64_t from = transport_.neighbour(-step);
      if (hosts.two_level() && !hosts.together(from, rank)) continue;
      sums.terms[target][from] =
          exchange_->receive_buffer(from, slice.parts[target].shape(), result_.options());
      window.receives.push_back({from, sums.terms[target][from]});
    }
  }
  // The previous slice's first hop has had a whole GEMM's time to arrive, so its second hop joins this
  // window.
  const bool passes_on = hosts.two_level() && index > 0;
  if (passes_on) add_second_hop(index - 1, window);
  sums.windows.push_back(exchange_->post(std::move(window)));
  if (passes_on) sums_[index - 1].windows.push_back(sums.windows[0]);
  if (strided.defined()) mine.copy_(strided);
}

void SlicedScatter::add_second_hop(size_t index, Window& window) {
  const Hosts& hosts = transport_.hosts();
  const int64_t rank = transport_.rank();
  Sums& sums = sums_[index];
  exchange_->wait(sums.windows[0]);
  for (int64_t target = 0; target < transport_.size(); ++target) {
    if (target == rank || sums.terms[target].empty()) continue;
    const at::Tensor own_term = sums.terms[target][rank];
    const std::vector<at::Tensor> terms = defined(std::exchange(sums.terms[target], {}));
    // The sum overwrites a received term, since this rank's own term may be the caller's tensor.
    const at::Tensor sum = terms[0].is_same(own_term) ? terms.back() : terms[0];
    if (terms.size() > 1) sum_pieces(sum, terms);
    window.sends.push_back({target, sum});
  }
  for (const std::vector<int64_t>& members : hosts.members()) {
    if (sums.terms[rank].empty() || hosts.together(members[0], rank)) continue;
    const int64_t from = hosts.relay(rank, members[0]);
    sums.terms[rank][from] = allocate(slices_[index].parts[rank].shape(), result_.options());
    window.receives.push_back({from, sums.terms[rank][from]});
  }
}

void SlicedScatter::advance() {
  if (!has_second_round() || sums_.empty() || std::exchange(advanced_, true)) return;
  Window window;
  add_second_hop(sums_.size() - 1, window);
  sums_.back().windows.push_back(exchange_->post(std::move(window)));
}

at::Tensor SlicedScatter::finish() {
  advance();
  for (size_t i = 0; i < sums_.size(); ++i) {
    exchange_->wait_all(sums_[i].windows);
    const at::Tensor mine = slices_[i].parts[transport_.rank()].of(result_, own_);
    sum_pieces(mine, defined(sums_[i].terms[transport_.rank()]), bias_);
  }
  exchange_->finish();
  sums_.clear();
  return result_;
}

}  // namespace fusedtp
