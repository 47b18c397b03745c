#include "schedules/gather.h"

#include "kernels/allocate.h"

namespace fusedtp {
namespace {

// A gather along the features is never a ring, since the consumer needs all of a token's features at once.
bool is_ring(const Split& split, const Pipelining& how) {
  return how.form == Form::kRing && split.axis() != kFeatureAxis;
}

bool reads_in_place(const Transport& transport, const Split& split, const Pipelining& how) {
  return transport.facts().lands_in_place && is_ring(split, how) && split.whole().extent(kFeatureAxis) > 0;
}

}  // namespace

// Queues every window that it can before the first matmul. On a GPU, a window that was queued later would
// wait for that matmul.
Gather::Gather(Transport& transport, const at::Tensor& shard, const Split& split, const Pipelining& how,
               bool keep, const std::vector<Box>& regions)
    : transport_(transport),
      split_(split),
      own_(split.shard(transport.rank())),
      shard_(shard.reshape(own_.shape())),
      whole_(!keep && reads_in_place(transport, split, how)
                 ? at::Tensor()
                 : allocate(split.whole().shape(), shard.options())),
      all_to_all_(how.all_to_all),
      in_place_(reads_in_place(transport, split, how)),
      exchange_(transport.open(split.largest_numel() * shard.element_size())) {
  const Box& all = split.whole();
  const std::vector<Box> wanted = regions.empty() ? std::vector{all} : regions;

  if (how.form == Form::kWhole) {
    const size_t window = add_slices(slices_of(split, how, /*batched=*/false), /*whole=*/true)[0];
    for (const Box& region : wanted) stages_.push_back({{window, {all.tokens_in(region)}}});
    return;
  }
  if (is_ring(split, how)) {
    for (const Box& region : wanted) add_ring(region, regions.empty() ? how.pieces : 1);
    if (keep) own_.of(whole_).copy_(shard_);
    return;
  }

  std::vector<Slice> slices;
  if (regions.empty()) slices = slices_of(split, how, /*batched=*/true);
  for (const Box& region : regions) slices.emplace_back(split.parts_in(region), /*batched=*/false);
  const std::vector<size_t> windows = add_slices(slices, /*whole=*/false);
  stages_.resize(wanted.size());
  for (size_t i = 0; i < slices.size(); ++i) {
    stages_[regions.empty() ? 0 : i].push_back({windows[i], slices[i].blocks});
  }
}

// Step s sends to rank + s and receives from rank - s, one window for each piece.
void Gather::add_ring(const Box& region, int64_t pieces) {
  const double ratio = gather_taper(transport_.size());
  const std::vector<Piece> outgoing = cut(own_.tokens_in(region), pieces, ratio);
  stages_.push_back({{std::nullopt, {own_.tokens_in(region)}}});
  std::vector<size_t> windows;
  for (int64_t step = 1; step < transport_.size(); ++step) {
    const int64_t to = transport_.neighbour(step), from = transport_.neighbour(-step);
    const std::vector<Piece> incoming = cut(split_.shard(from).tokens_in(region), pieces, ratio);
    for (int64_t i = 0; i < pieces; ++i) {
      Window window;
      for (const Box& box : outgoing[i]) window.sends.push_back({to, box.of(shard_, own_)});
      for (const Box& box : incoming[i]) {
        window.receives.push_back(
            {from, whole_.defined() ? box.of(whole_)
                                    : exchange_->receive_buffer(from, box.shape(), shard_.options())});
      }
      windows.push_back(exchange_->add(std::move(window)));
      stages_.back().push_back({windows.back(), incoming[i]});
    }
  }
  for (size_t window : windows) exchange_->start(window);
}

// Adds the windows of the whole or the sliced form, and returns for each slice the window that completes it.
// Every part is received straight into its position in the result.
//
// Between hosts, a part is sent to one rank of each other host (the first hop), which relays it within its
// host in the next window (the second hop). That window also has the next slice's first hop, so the network
// and the links inside the hosts work at the same time. The whole form skips this if it can use the backend's
// own all-gather, which relays by itself.
std::vector<size_t> Gather::add_slices(const std::vector<Slice>& slices, bool whole) {
  const bool relays =
      transport_.hosts().two_level() && !slices.empty() && !(whole && is_collective(slices[0]));
  std::vector<size_t> windows;
  for (size_t i = 0; i < slices.size() + relays; ++i) {
    if (relays) {
      Window window = i < slices.size() ? first_hop(slices[i]) : Window{};
      if (i > 0) add_second_hop(slices[i - 1], window);
      const size_t index = exchange_->add(std::move(window));
      i == 0 ? exchange_->start(index) : windows.push_back(index);
    } else if (const Slice& slice = slices[i]; is_collective(slice)) {
      const int axis = split_.axis();
      const at::Tensor block = slice.blocks[0].of(whole_);
      const at::Tensor by_rank =
          slice.blocks[0].repeats > 1
              ? block.unsqueeze(1)
              : block.unflatten(axis, {transport_.size(), slice.parts[0].extent(axis)}).movedim(axis, 0);
      const at::Tensor mine = slice.parts[transport_.rank()].of(shard_, own_);
      windows.push_back(exchange_->post(all_gather_window(transport_, mine, by_rank)));
    } else {
      Window window = first_hop(slice);
      if (slice.even() && !transport_.hosts().two_level()) window.pattern = Window::Pattern::kAllToAll;
      if (carries_own_part(slice)) {
        const Box& mine = slice.parts[transport_.rank()];
        window.sends.push_back({transport_.rank(), mine.of(shard_, own_)});
        window.receives.push_back({transport_.rank(), mine.of(whole_)});
      }
      windows.push_back(exchange_->post(std::move(window)));
    }
  }
  if (relays) std::tie(next_relay_, end_of_relays_) = std::pair(windows.front(), windows.back() + 1);

  for (const Slice& slice : slices) {
    const Box& mine = slice.parts[transport_.rank()];
    if (relays || !(is_collective(slice) || carries_own_part(slice)))
      mine.of(whole_).copy_(mine.of(shard_, own_));
  }
  return windows;
}

// Whether the backend's own all-gather moves this slice. An all-gather writes one block, so rows from the
// middle of each shard would have to be copied to their positions afterwards. That copy is free only with a
// registered buffer, out of which everything is copied anyway.
bool Gather::is_collective(const Slice& slice) const {
  return transport_.facts().collectives && !all_to_all_ && slice.even() && slice.blocks.size() == 1 &&
         (slice.blocks[0].repeats == 1 || transport_.registered.exists());
}

// Whether this rank sends its own rows to itself in NCCL's all-to-all, which saves launching a copy.
bool Gather::carries_own_part(const Slice& slice) const {
  return transport_.facts().collectives && !transport_.hosts().two_level() && slice.even() &&
         split_.axis() == 1 && slice.parts[0].extent(0) == 1;
}

Window Gather::first_hop(const Slice& slice) const {
  const Hosts& hosts = transport_.hosts();
  const int64_t rank = transport_.rank();
  const auto direct = [&](int64_t from, int64_t to) {
    return hosts.together(from, to) || hosts.relay(from, to) == to;
  };
  const at::Tensor mine = slice.parts[rank].of(shard_, own_);
  Window window;
  for (int64_t step = 1; step < transport_.size(); ++step) {
    const int64_t to = transport_.neighbour(step), from = transport_.neighbour(-step);
    if (direct(rank, to)) window.sends.push_back({to, mine});
    if (direct(from, rank)) window.receives.push_back({from, slice.parts[from].of(whole_)});
  }
  return window;
}

void Gather::add_second_hop(const Slice& slice, Window& window) const {
  const Hosts& hosts = transport_.hosts();
  const int64_t rank = transport_.rank();
  for (int64_t source = 0; source < transport_.size(); ++source) {
    if (hosts.together(source, rank)) continue;
    const at::Tensor part = slice.parts[source].of(whole_);
    const int64_t relay = hosts.relay(source, rank);
    if (relay != rank) window.receives.push_back({relay, part});
    for (int64_t to = 0; relay == rank && to < transport_.size(); ++to) {
      if (to != rank && hosts.together(to, rank)) window.sends.push_back({to, part});
    }
  }
}

// Waits for `window`. It first starts the relaying windows up to the one after it, so that the next transfer
// is already under way.
void Gather::await(size_t window) {
  for (; next_relay_ < std::min(window + 2, end_of_relays_); ++next_relay_) {
    exchange_->wait(next_relay_ - 1);
    exchange_->start(next_relay_);
  }
  exchange_->wait(window);
}

void Gather::consume(size_t region, const Consumer& consumer) {
  for (const Stage& stage : stages_.at(region)) {
    if (stage.window && in_place_) {
      const std::vector<at::Tensor> landed = exchange_->in_place()->wait_in_place(*stage.window);
      for (size_t i = 0; i < landed.size(); ++i) consumer(stage.ready[i], landed[i]);
      continue;
    }
    if (stage.window) await(*stage.window);
    for (const Box& box : stage.ready) {
      if (box.tokens() > 0) consumer(box, stage.window ? box.of(whole_) : box.of(shard_, own_));
    }
  }
}

bool Gather::batches() const {
  return std::ranges::any_of(stages_[0], [](const Stage& stage) {
    return std::ranges::any_of(stage.ready, [](const Box& box) { return box.repeats > 1; });
  });
}

void Gather::wait() {
  for (const std::vector<Stage>& stages : stages_) {
    for (const Stage& stage : stages) {
      if (stage.window) await(*stage.window);
    }
  }
}

at::Tensor Gather::finish() {
  if (end_of_relays_ > 0) await(end_of_relays_ - 1);
  exchange_->finish();
  return whole_;
}

}  // namespace fusedtp
