#include "transport/peer_transport.h"

#include <cstdio>

#include "transport/peer_exchange.h"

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
    TORCH_CHECK(
        device_.is_cpu() || !peer::capturing(),
        "fusedtp: the peer transport cannot be captured in a CUDA graph, since a replay would repeat its "
        "flags' values. Set FUSEDTP_TRANSPORT=c10d.");
    auto& lane = lanes_.begin(pair_bytes);
    lane.memory().timeout = timeout();
    lane.memory().begin_exchange();
    return peer::exchange_on(*this, lane);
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
  transport->open(0)->finish();  // an empty exchange, which throws here if the memory cannot be allocated
  return transport;
}

std::function<std::shared_ptr<Transport>(int64_t)> peer_on_demand(Transport& c10d, const std::string& group,
                                                                  c10::Device device) {
  return [&c10d, group, device, transport = std::shared_ptr<Transport>(), room = int64_t{-1},
          refused = false](int64_t pair_bytes) mutable -> std::shared_ptr<Transport> {
    if (peer::capturing() || (refused && pair_bytes > room)) return nullptr;
    try {
      if (!transport) {
        peer::agree_on_success(c10d, peer::foreign_backend(device), device);
        transport = make_peer_transport({std::shared_ptr<void>(), &c10d}, group, device);
      }
      for (int lane = 0; lane < 2 && pair_bytes > room; ++lane) transport->open(pair_bytes)->finish();
    } catch (const PeerMemoryUnavailable& error) {
      // This is printed, not raised as a warning, since a program may have turned warnings into errors.
      if (c10d.rank() == 0) std::fprintf(stderr, "%s Staying on NCCL.\n", error.what_without_backtrace());
      refused = true;
      return nullptr;
    }
    room = std::max(room, pair_bytes);
    return transport;
  };
}

}  // namespace fusedtp
