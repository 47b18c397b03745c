#include "transport/peer_exchange.h"

#include <ATen/record_function.h>
#include <c10/util/accumulate.h>

#include <cstring>
#include <deque>
#include <numeric>

#include "kernels/join.h"
#include "kernels/views.h"

namespace fusedtp::peer {
namespace {

static_assert(PeerMemoryExchange::Landing::kAlignment == Lanes<Memory>::kAlignment);

// Below this, a plain memcpy beats building views for ATen's threaded copy.
constexpr size_t kSmallCopyBytes = 1 << 20;

bool is_small_and_plain(const at::Tensor& data) {
  return data.is_cpu() && data.is_contiguous() && data.nbytes() < kSmallCopyBytes && !data.is_conj() &&
         !data.is_neg();
}

char* address(const at::Tensor& buffer, int64_t offset) {
  return static_cast<char*>(buffer.mutable_data_ptr()) + offset;
}

using fusedtp::view_at;

at::Tensor view_at(const at::Tensor& buffer, int64_t offset, const at::Tensor& like) {
  return view_at(buffer, offset, like.sizes(), like.scalar_type());
}

std::vector<int64_t> peers_of(const std::vector<Message>& messages) {
  std::vector<int64_t> peers;
  for (const Message& message : messages) {
    if (std::ranges::find(peers, message.peer) == peers.end()) peers.push_back(message.peer);
  }
  return peers;
}

class LaneExchange final : public PeerMemoryExchange {
 public:
  LaneExchange(const Transport& transport, Lane<Memory>& lane)
      : rank_(transport.rank()), ranks_(transport.size()), lane_(lane), memory_(lane.memory()) {}

  ~LaneExchange() override {
    if (!finished_) Transport::mark_broken();
  }

  at::Tensor receive_buffer(int64_t peer, at::IntArrayRef shape, const at::TensorOptions& options) override {
    const int64_t bytes = c10::multiply_integers(shape) * options.dtype().itemsize();
    if (bytes == 0) return at::empty(shape, options);
    return view_at(own_bytes(), lane_.expect(peer, bytes), shape, options.dtype().toScalarType());
  }

  size_t add(Window window) override {
    const auto empty = [](const Message& message) { return message.data.numel() == 0; };
    std::erase_if(window.sends, empty);
    std::erase_if(window.receives, empty);
    State& state = windows_.emplace_back();
    for (const auto& [peer, data] : window.receives) {
      if (!data.is_alias_of(own_bytes())) state.offsets.push_back(lane_.expect(peer, data.nbytes()));
    }
    for (int64_t peer : peers_of(window.receives)) state.signals.push_back(lane_.expect_signal(peer));
    state.window = std::move(window);
    return windows_.size() - 1;
  }

  void start(size_t index) override {
    send(windows_.at(index), [&](int64_t peer, const auto& work) { return memory_.beside(peer, work); });
  }

  uint32_t* counters() override {
    // This wait is a kernel, which could not run once the caller's kernel fills the GPU.
    lane_.await_releases();
    return memory_.counters();
  }

  void start_when_counted(size_t index, int64_t counter, uint32_t growth) override {
    State& state = windows_.at(index);
    TORCH_INTERNAL_ASSERT(state.window.sends.size() == 1 && state.window.sends[0].data.is_contiguous());
    send(state,
         [&](int64_t peer, const auto& work) { return memory_.when_counted(counter, growth, peer, work); });
  }

  void wait(size_t index) override { wait_all({index}); }

  void wait_all(const std::vector<size_t>& indices) override {
    await(indices);
    Copies copies;
    for (size_t index : indices) copy_out(windows_[index], copies);
    copies.run();
  }

  std::vector<at::Tensor> wait_in_place(size_t index) override {
    await({index});
    State& state = windows_[index];
    std::vector<at::Tensor> landed;
    for (const Message& message : state.window.receives) {
      landed.push_back(state.offsets.empty()
                           ? message.data
                           : view_at(own_bytes(), state.offsets[landed.size()], message.data));
    }
    if (state.offsets.empty()) return landed;
    state.joins.push_back(memory_.beside(rank_, [&] {
      for (size_t i = 0; i < landed.size(); ++i) state.window.receives[i].data.copy_(landed[i]);
    }));
    state.offsets.clear();
    return landed;
  }

  void skip_waits() override {
    for (State& state : windows_) state.signals.clear();
  }

  void retire(size_t index) override {
    wait(index);
    for (const Memory::Join& join : windows_[index].joins) {
      if (join) join();
    }
    windows_[index] = {};
  }

  void finish() override {
    std::vector<size_t> all(windows_.size());
    std::iota(all.begin(), all.end(), 0);
    wait_all(all);
    for (size_t index : all) retire(index);
    if (std::exchange(finished_, true)) return;
    // The release runs on a side stream, since no later work of this rank depends on it.
    memory_.beside(rank_, [&] { lane_.release(); });
    memory_.end_exchange();
  }

  Landing landing() const override {
    Landing landing = {own_bytes().narrow(0, lane_.region(0), ranks_ * lane_.stride()).view({ranks_, -1}),
                       static_cast<const uint32_t*>(own_bytes().const_data_ptr()),
                       flag_offset(Flag::kReady, 1) / 4,
                       {}};
    for (int64_t peer = 0; peer < ranks_; ++peer) landing.before.push_back(lane_.signals_before(peer));
    return landing;
  }

 private:
  struct State {
    Window window;
    // The receives' offsets in this rank's buffer. They are cleared once the data is copied out.
    std::vector<int64_t> offsets;
    std::vector<Signal> signals;  // the signals still to be awaited: one from each peer that sends
    std::vector<Memory::Join> joins;
  };

  // Sends a window's messages. `schedule(peer, work)` decides when the `work` that sends to each peer runs.
  template <typename Schedule>
  void send(State& state, const Schedule& schedule) {
    std::vector<Message>& sends = state.window.sends;
    if (sends.empty()) return;
    RECORD_USER_SCOPE("fusedtp::send");
    // A copy engine needs contiguous memory. Packing and waiting are kernels, so they run on the caller's
    // stream.
    if (!sends[0].data.is_cpu()) pack(sends);
    lane_.await_releases();
    for (int64_t peer : peers_of(sends)) {
      state.joins.push_back(schedule(peer, [&] {
        for (const auto& [to, data] : sends) {
          if (to != peer) continue;
          const int64_t offset = lane_.claim(peer, data.nbytes());
          if (is_small_and_plain(data)) {
            std::memcpy(address(memory_.bytes(peer), offset), data.const_data_ptr(), data.nbytes());
          } else {
            view_at(memory_.bytes(peer), offset, data).copy_(data);
          }
          bytes_sent() += static_cast<int64_t>(data.nbytes());
        }
        lane_.signal(peer);
      }));
    }
  }

  void await(const std::vector<size_t>& indices) {
    std::vector<Signal> signals;
    for (size_t index : indices) {
      for (const Signal& signal : std::exchange(windows_.at(index).signals, {})) {
        const auto known = std::ranges::find(signals, signal.peer, &Signal::peer);
        if (known == signals.end()) {
          signals.push_back(signal);
        } else if (reached(signal.value, known->value)) {
          *known = signal;
        }
      }
    }
    if (signals.empty()) return;
    RECORD_USER_SCOPE("fusedtp::wait");
    lane_.await_signals(signals);
  }

  void copy_out(State& state, Copies& copies) {
    for (size_t i = 0; i < state.offsets.size(); ++i) {
      const at::Tensor& data = state.window.receives[i].data;
      if (is_small_and_plain(data)) {
        std::memcpy(data.mutable_data_ptr(), address(own_bytes(), state.offsets[i]), data.nbytes());
      } else {
        copies.add(data, view_at(own_bytes(), state.offsets[i], data));
      }
    }
    state.offsets.clear();
  }

  const at::Tensor& own_bytes() const { return memory_.bytes(rank_); }

  int64_t rank_, ranks_;
  Lane<Memory>& lane_;
  Memory& memory_;
  std::deque<State> windows_;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<Exchange> exchange_on(const Transport& transport, Lane<Memory>& lane) {
  return std::make_unique<LaneExchange>(transport, lane);
}

}  // namespace fusedtp::peer
