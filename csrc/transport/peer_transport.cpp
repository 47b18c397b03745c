#include "transport/peer_transport.h"

#include <ATen/record_function.h>

#include <cstring>
#include <deque>

#include "transport/peer_memory.h"

namespace fusedtp {
namespace peer {

void agree_on_success(Transport& setup, const std::string& problem, c10::Device device) {
  constexpr size_t kLength = 512;
  std::string record = problem.substr(0, kLength - 1);
  record.resize(kLength);
  const std::vector<std::string> records = setup.share(record, device);
  for (size_t rank = 0; rank < records.size(); ++rank) {
    if (!records[rank][0]) continue;
    throw PeerMemoryUnavailable(c10::str("fusedtp: the peer transport cannot run. On rank ", rank, ": ",
                                         records[rank].c_str(), ". FUSEDTP_TRANSPORT=c10d does without it."),
                                nullptr);
  }
}

}  // namespace peer

namespace {

using Lane = peer::Lane<peer::Memory>;
static_assert(Exchange::Landing::kAlignment == peer::Lanes<peer::Memory>::kAlignment);

// Below this, a plain memcpy beats building views for ATen's threaded copy.
constexpr size_t kSmallCopyBytes = 1 << 20;

void copy(const at::Tensor& buffer, int64_t offset, const at::Tensor& data, bool into_buffer) {
  char* place = static_cast<char*>(buffer.mutable_data_ptr()) + offset;
  if (data.is_cpu() && data.is_contiguous() && data.nbytes() < kSmallCopyBytes && !data.is_conj() &&
      !data.is_neg()) {
    into_buffer ? std::memcpy(place, data.const_data_ptr(), data.nbytes())
                : std::memcpy(data.mutable_data_ptr(), place, data.nbytes());
    return;
  }
  const at::Tensor view = buffer.narrow(0, offset, data.nbytes()).view(data.scalar_type()).view(data.sizes());
  into_buffer ? view.copy_(data) : data.copy_(view);
}

// Received data is copied out of the lane, so nothing that outlives the exchange points into it.
class PeerExchange final : public Exchange {
 public:
  PeerExchange(Transport& transport, Lane& lane) : transport_(transport), lane_(lane) {}

  ~PeerExchange() override {
    if (!finished_) Transport::mark_broken();
  }

  size_t add(Window window) override {
    const auto empty = [](const Message& message) { return message.data.numel() == 0; };
    std::erase_if(window.sends, empty);
    std::erase_if(window.receives, empty);
    State& state = windows_.emplace_back();
    for (const auto& [peer, data] : window.receives)
      state.offsets.push_back(lane_.expect(peer, data.nbytes()));
    for (int64_t peer : peers_of(window.receives))
      state.signals.emplace_back(peer, lane_.expect_signal(peer));
    state.window = std::move(window);
    return windows_.size() - 1;
  }

  void start(size_t index) override {
    State& state = windows_.at(index);
    std::vector<Message>& sends = state.window.sends;
    if (sends.empty()) return;
    RECORD_USER_SCOPE("fusedtp::send");
    // A copy engine takes dense memory. Packing and waiting are kernels, so they stay on the caller's stream.
    if (!sends[0].data.is_cpu()) pack(sends);
    std::vector<int64_t> offsets;
    for (const auto& [peer, data] : sends) offsets.push_back(lane_.claim(peer, data.nbytes()));
    state.join = lane_.memory().beside([&] {
      for (int64_t peer : peers_of(sends)) {
        for (size_t i = 0; i < sends.size(); ++i) {
          if (sends[i].peer != peer) continue;
          copy(lane_.memory().bytes(peer), offsets[i], sends[i].data, /*into_buffer=*/true);
          bytes_sent() += static_cast<int64_t>(sends[i].data.nbytes());
        }
        lane_.signal(peer);
      }
    });
  }

  void wait(size_t index) override {
    State& state = windows_.at(index);
    if (state.window.receives.empty()) return;
    RECORD_USER_SCOPE("fusedtp::wait");
    for (const auto& [peer, value] : state.signals) lane_.await_signal(peer, value);
    for (size_t i = 0; i < state.offsets.size(); ++i) {
      copy(own_bytes(), state.offsets[i], state.window.receives[i].data, /*into_buffer=*/false);
    }
    state.window.receives.clear();
  }

  void retire(size_t index) override {
    wait(index);
    if (windows_[index].join) windows_[index].join();
    windows_[index] = {};
  }

  void finish() override {
    for (size_t index = 0; index < windows_.size(); ++index) retire(index);
    if (std::exchange(finished_, true)) return;
    lane_.release();
    lane_.memory().end_exchange();
  }

  Landing landing() const override {
    Landing landing = {own_bytes()
                           .narrow(0, lane_.region(0), transport_.size() * lane_.stride())
                           .view({transport_.size(), -1}),
                       static_cast<const uint32_t*>(own_bytes().const_data_ptr()),
                       peer::flag_offset(peer::Flag::kReady, 1) / 4,
                       {}};
    for (int64_t peer = 0; peer < transport_.size(); ++peer)
      landing.before.push_back(lane_.signals_before(peer));
    return landing;
  }

  void leave_in_place(bool wait) override {
    RECORD_USER_SCOPE("fusedtp::wait");
    for (State& state : windows_) {
      for (size_t i = 0; wait && i < state.signals.size(); ++i)
        lane_.await_signal(state.signals[i].first, state.signals[i].second);
      state.window.receives.clear();
    }
  }

 private:
  struct State {
    Window window;
    std::vector<int64_t> offsets;                       // of the receives
    std::vector<std::pair<int64_t, uint32_t>> signals;  // one from each peer that sends
    peer::Memory::Join join;
  };

  static std::vector<int64_t> peers_of(const std::vector<Message>& messages) {
    std::vector<int64_t> peers;
    for (const Message& message : messages) {
      if (std::find(peers.begin(), peers.end(), message.peer) == peers.end()) peers.push_back(message.peer);
    }
    return peers;
  }

  const at::Tensor& own_bytes() const { return lane_.memory().bytes(transport_.rank()); }

  Transport& transport_;
  Lane& lane_;
  std::deque<State> windows_;
  bool finished_ = false;
};

class PeerTransport final : public Transport {
 public:
  PeerTransport(std::shared_ptr<Transport> c10d, const std::string& group, c10::Device device)
      : Transport({.name = device.is_cpu() ? "shared memory" : "symmetric memory",
                   .rank = c10d->rank(),
                   .size = c10d->size(),
                   .lands_in_place = true,
                   .hosts = c10d->hosts()}),
        c10d_(std::move(c10d)),
        device_(device),
        lanes_(rank(), size(), [this, group](int64_t bytes) {
          const c10::InferenceMode buffers_outlive_it(false);
          const at::AutoDispatchBelowADInplaceOrView no_autograd;
          return device_.is_cpu() ? peer::make_shared_memory(*c10d_, bytes)
                                  : peer::make_symmetric_memory(*c10d_, group, device_, bytes);
        }) {}

  std::chrono::milliseconds timeout() const override { return c10d_->timeout(); }
  Transport& for_one_off() override { return *c10d_; }

 private:
  std::unique_ptr<Exchange> open_exchange(int64_t pair_bytes) override {
    if (!device_.is_cpu()) peer::refuse_capture();
    Lane& lane = lanes_.begin(pair_bytes);
    lane.memory().timeout = timeout();
    lane.memory().begin_exchange();
    return std::make_unique<PeerExchange>(*this, lane);
  }

  std::shared_ptr<Transport> c10d_;
  c10::Device device_;
  peer::Lanes<peer::Memory> lanes_;
};

}  // namespace

std::shared_ptr<Transport> make_peer_transport(std::shared_ptr<Transport> c10d, const std::string& group,
                                               c10::Device device) {
  const c10::DeviceGuard guard(device);
  auto transport = std::make_shared<PeerTransport>(std::move(c10d), group, device);
  transport->open(0)->finish();  // finds out now whether the memory can be had
  return transport;
}

}  // namespace fusedtp
