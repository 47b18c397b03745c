// The peer-memory protocol, for any kind of memory that all ranks can write. It needs no torch.
//
// Each rank owns a buffer with a region for each sender, and two flags for each peer. A flag is a counter
// that only grows, and to raise it is to write its next value. A sender writes into its region of the
// receiver's buffer, and then raises its `ready` flag in that buffer. The exchanges on a buffer are numbered,
// and that number is the epoch. When an exchange ends, the receiver raises its `released` flag at every peer
// to the epoch. No sender writes into a buffer until its owner has released the previous epoch. Exchanges
// alternate between several sets of buffers, called lanes, so a sender rarely has to wait for a release.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

namespace fusedtp::peer {

enum class Flag { kReady, kReleased };

// Flags lie in front of the data, each on a cache line of its own, and start at zero.
constexpr int64_t kFlagBytes = 128;

constexpr int64_t flag_offset(Flag flag, int64_t writer) {
  return (2 * writer + static_cast<int64_t>(flag)) * kFlagBytes;
}

// The flags are followed by this many counters, in which the owner's kernels report their progress.
constexpr int64_t kCounters = 512;

constexpr int64_t counters_offset(int64_t ranks) {
  return flag_offset(Flag::kReady, ranks);
}

constexpr int64_t data_offset(int64_t ranks) {
  return counters_offset(ranks) + kCounters * sizeof(uint32_t);
}

// Whether `value` >= `wanted`, for a 32-bit counter that may have wrapped around.
constexpr bool reached(uint32_t value, uint32_t wanted) {
  return static_cast<int32_t>(value - wanted) >= 0;
}

// A value to write to a peer's flag, or to wait for from that peer.
struct Signal {
  int64_t peer;
  uint32_t value;
};

class Flags {
 public:
  virtual ~Flags() = default;
  // Sets this rank's flag in each peer's memory, after everything that this rank has read or written so far.
  virtual void raise(Flag flag, const std::vector<Signal>& signals) = 0;
  // Makes later work wait until each peer's flag in this rank's memory has reached the signal's value.
  virtual void await(Flag flag, const std::vector<Signal>& signals) = 0;
};

// A lane is one buffer on every rank, and serves one exchange at a time. This class tracks the offsets and
// flag values of that exchange. Sender and receiver both know each message's size, so they compute the same
// offsets and values, and send no metadata.
template <typename Memory>
class Lane {
 public:
  Lane(int64_t rank, int64_t ranks) : rank_(rank), peers_(ranks) {}

  Memory& memory() const { return *memory_; }
  int64_t capacity() const { return capacity_; }
  bool busy() const { return busy_; }
  int64_t stride() const { return stride_; }
  int64_t region(int64_t sender) const { return data_offset(std::ssize(peers_)) + sender * stride_; }

  void adopt(std::unique_ptr<Memory> memory, int64_t capacity) {
    memory_ = std::move(memory);
    capacity_ = capacity;
    epoch_ = 0;
    std::fill(peers_.begin(), peers_.end(), Peer{});
  }

  // Starts an exchange in which each sender's region is `stride` bytes long.
  void begin(int64_t stride) {
    busy_ = true;
    writable_ = false;
    stride_ = stride;
    ++epoch_;
    for (Peer& peer : peers_) peer = {peer.signals_sent, peer.signals_expected, peer.signals_expected};
  }

  // Waits, once in each exchange, until every peer has released the previous epoch. One wait covers all
  // peers, since on a GPU each wait is a kernel launch.
  void await_releases() {
    if (std::exchange(writable_, true)) return;
    memory_->await(Flag::kReleased, for_all_peers(epoch_ - 1));
  }

  // Reserves `bytes` for this rank's next message to `peer`, and returns their offset in the peer's buffer.
  int64_t claim(int64_t peer, int64_t bytes) {
    await_releases();
    return region(rank_) + advance(peers_[peer].bytes_sent, bytes);
  }
  void signal(int64_t peer) { memory_->raise(Flag::kReady, {{peer, ++peers_[peer].signals_sent}}); }

  // expect() returns the offset in this rank's buffer at which the next message from `peer` will arrive.
  // expect_signal() returns the value to which that peer will next raise its `ready` flag.
  int64_t expect(int64_t peer, int64_t bytes) {
    return region(peer) + advance(peers_[peer].bytes_expected, bytes);
  }
  Signal expect_signal(int64_t peer) { return {peer, ++peers_[peer].signals_expected}; }
  uint32_t signals_before(int64_t peer) const { return peers_[peer].signals_before; }
  void await_signals(const std::vector<Signal>& signals) { memory_->await(Flag::kReady, signals); }

  // Tells the peers that they may overwrite this rank's buffer. Every peer is told, even one that sent
  // nothing, because the next exchange may have another stride, which moves all the regions.
  void release() {
    memory_->raise(Flag::kReleased, for_all_peers(epoch_));
    busy_ = false;
  }

 private:
  struct Peer {
    uint32_t signals_sent = 0, signals_expected = 0, signals_before = 0;
    int64_t bytes_sent = 0, bytes_expected = 0;
  };

  std::vector<Signal> for_all_peers(uint32_t value) const {
    std::vector<Signal> signals;
    for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer != rank_) signals.push_back({peer, value});
    }
    return signals;
  }

  int64_t advance(int64_t& used, int64_t bytes) const {
    if (used + bytes > stride_) throw std::length_error("fusedtp: an exchange sends more than it declared");
    return std::exchange(used, used + bytes);
  }

  int64_t rank_, capacity_ = 0, stride_ = 0;
  std::vector<Peer> peers_;
  std::unique_ptr<Memory> memory_;
  uint32_t epoch_ = 0;
  bool busy_ = false, writable_ = false;
};

// The lanes of one group. Every rank makes the same calls with the same sizes, so all ranks pick the same
// lane and enlarge it at the same time.
template <typename Memory>
class Lanes {
 public:
  // Collective. Allocates a buffer of `bytes` on every rank.
  using Allocate = std::function<std::unique_ptr<Memory>(int64_t bytes)>;

  static constexpr int64_t kAlignment = 16;
  static constexpr int64_t kLeastBytes = 256 << 10;

  Lanes(int64_t rank, int64_t ranks, Allocate allocate)
      : rank_(rank), ranks_(ranks), allocate_(std::move(allocate)) {
    for (size_t lane = 0; lane < kFirstLanes; ++lane)
      lanes_.push_back(std::make_unique<Lane<Memory>>(rank, ranks));
  }

  // Starts an exchange on a free lane, with room for `pair_bytes` from each sender.
  Lane<Memory>& begin(int64_t pair_bytes) {
    const int64_t stride = (pair_bytes + kAlignment - 1) / kAlignment * kAlignment;
    const int64_t needed = data_offset(ranks_) + ranks_ * stride;
    Lane<Memory>& lane = next_free(needed);
    if (needed > lane.capacity()) {
      // A lane grows by at least half, so that slowly rising token counts cause few reallocations.
      const int64_t capacity = std::max({needed, lane.capacity() / 2 * 3, kLeastBytes});
      lane.adopt(allocate_(capacity), capacity);
    }
    lane.begin(stride);
    return lane;
  }

 private:
  static constexpr size_t kFirstLanes = 2;

  // Picks the next lane that is not busy, and adds a lane if all are. An added lane is only needed while many
  // exchanges are open at once, so one that would have to grow is picked only if no other lane is free.
  Lane<Memory>& next_free(int64_t needed) {
    for (const bool any : {false, true}) {
      for (size_t tried = 0; tried < lanes_.size(); ++tried) {
        turn_ = (turn_ + 1) % lanes_.size();
        Lane<Memory>& lane = *lanes_[turn_];
        if (!lane.busy() && (any || turn_ < kFirstLanes || needed <= lane.capacity())) return lane;
      }
    }
    return *lanes_.emplace_back(std::make_unique<Lane<Memory>>(rank_, ranks_));
  }

  int64_t rank_, ranks_;
  Allocate allocate_;
  std::vector<std::unique_ptr<Lane<Memory>>> lanes_;
  size_t turn_ = 0;
};

}  // namespace fusedtp::peer
