// The seam between the schedules and whatever moves bytes between ranks.
#pragma once

#include <ATen/ATen.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/hosts.h"
#include "transport/registered_buffer.h"

namespace fusedtp {

// A view of any strides. Both ends must give the same shape and dtype. Empty messages are skipped.
struct Message {
  int64_t peer;
  at::Tensor data;
};

// Messages that progress together. Between two ranks, messages match in the order they are listed.
struct Window {
  // Says that the messages spell a collective, which a backend may then use. Equal on all ranks.
  // kAllGather and kAllToAll have one message to and from each peer, all of one shape.
  // kAllToAll may also have one to this rank. The two sums have no messages, and need a transport with
  // `collectives`.
  enum class Pattern { kDirect, kAllGather, kAllToAll, kBroadcast, kReduceScatter, kAllReduce };

  std::vector<Message> sends;
  std::vector<Message> receives;
  Pattern pattern = Pattern::kDirect;
  // kAllGather: the receive buffers as one view, [ranks, ...], with equal strides on all ranks. A transport
  // with `collectives` fills the own part too. kReduceScatter: the terms, in the same shape.
  at::Tensor whole = {};
  // The dense result of a sum. For kAllReduce it holds this rank's term at first.
  at::Tensor sum = {};
};

class PeerMemoryExchange;

// One schedule's traffic on one group. All ranks open their exchanges in the same order, add the same
// number of windows, and start them in the order they were added. On a GPU, "returns once" below means
// that the current stream waits; the host does not.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // A dense buffer for `peer`'s next message, which lasts until finish(). On peer memory that is where the
  // message lands, which saves a copy. Either all of a window's buffers come from here, in the order of its
  // messages and right before it is added, or none does.
  virtual at::Tensor receive_buffer(int64_t peer, at::IntArrayRef shape, const at::TensorOptions& options);
  // Declares a window and returns its index. Its receive buffers may be written from now on.
  virtual size_t add(Window window) = 0;
  // Sends. The send buffers hold their final values, and stay untouched until retire().
  virtual void start(size_t window) = 0;
  // Returns once the window's receives have landed. May be called again.
  virtual void wait(size_t window) = 0;
  // The same for several, which on peer memory is one kernel.
  virtual void wait_all(const std::vector<size_t>& windows) {
    for (size_t window : windows) wait(window);
  }
  // Returns once its sends have left too, and lets go of its buffers. May be called again.
  virtual void retire(size_t window) = 0;
  // Retires every window. An exchange that is dropped without this breaks the transport.
  virtual void finish() = 0;

  // add() and start() in one.
  virtual size_t post(Window window) {
    const size_t index = add(std::move(window));
    start(index);
    return index;
  }

  // Null unless the transport `lands_in_place`.
  virtual PeerMemoryExchange* in_place() { return nullptr; }
};

// What a schedule can do when messages land in memory that it can read, and flags say so.
class PeerMemoryExchange : public Exchange {
 public:
  // Valid until finish().
  struct Landing {
    static constexpr int64_t kAlignment = 16;

    // [ranks, pair_bytes rounded up to kAlignment]: each sender's messages end to end. The own row is free to
    // use.
    at::Tensor regions;
    // The n-th window with messages from rank r has landed once flags[r * flag_stride] is n past before[r].
    const uint32_t* flags;
    int64_t flag_stride;
    std::vector<uint32_t> before;
  };
  virtual Landing landing() const = 0;
  // Says that a kernel has waited for every flag. All buffers are from receive_buffer().
  virtual void skip_waits() = 0;
  // Stands in for wait(), and returns the window's messages where they lie. They are copied to their buffers
  // beside what follows, and are there after retire().
  virtual std::vector<at::Tensor> wait_in_place(size_t window) = 0;

  // For a GPU kernel that makes the messages, and counts its progress. Call this right before launching it.
  virtual uint32_t* counters() = 0;
  // Stands in for start(), after that launch: sends as soon as the counter has grown by so much.
  virtual void start_when_counted(size_t window, int64_t counter, uint32_t growth) = 0;

  PeerMemoryExchange* in_place() final { return this; }
};

class Transport {
 public:
  struct Facts {
    std::string name;
    int64_t rank = 0;
    int64_t size = 1;
    bool collectives = false;      // a Window's pattern becomes the backend's own collective
    bool windows_compete = false;  // those in flight share the link, instead of queueing for it
    bool lands_in_place = false;
    Hosts hosts = {};
  };

  explicit Transport(Facts facts) : facts_(std::move(facts)) {}
  virtual ~Transport() = default;

  const Facts& facts() const { return facts_; }
  Facts& facts() { return facts_; }
  int64_t rank() const { return facts_.rank; }
  int64_t size() const { return facts_.size; }
  const Hosts& hosts() const { return facts_.hosts; }
  // No two transports of a process ever have the same.
  int64_t serial() const { return serial_; }
  // The rank `step` places round the ring; `step` may be negative.
  int64_t neighbour(int64_t step) const { return ((rank() + step) % size() + size()) % size(); }

  // `pair_bytes` bounds what any one rank sends to any other in this exchange. Equal on all ranks.
  std::unique_ptr<Exchange> open(int64_t pair_bytes);
  // The group's limit on a wait.
  virtual std::chrono::milliseconds timeout() const = 0;
  // For a transfer that will not recur, and so should not make any lasting buffer grow.
  virtual Transport& for_one_off() { return *this; }
  // Set where `auto` may move an operation from NCCL to peer memory. Collective. Returns the same group's
  // peer transport, with room for two such exchanges at once, or null on every rank if that cannot serve.
  std::function<std::shared_ptr<Transport>(int64_t pair_bytes)> peer_on_demand;
  // Set where `tune` found NCCL's copy-engine collectives to win.
  RegisteredBuffer registered;
  // Breaks every transport that this process has so far. A rank that has dropped out of one group's operation
  // is out of step in its other groups too, and would otherwise wait out a timeout in each.
  static void mark_broken() { ++failures_; }

  // Every rank's record, in rank order. All have one length. On a GPU the host waits: use it for set-up.
  std::vector<std::string> share(const std::string& record, c10::Device device = at::kCPU);
  // The place in `values` of an environment variable's value; 0 if it is unset. Throws on every rank if it
  // is none of them, or if the ranks differ. As share(), for set-up.
  size_t agree_on_setting(const char* name, const std::vector<std::string>& values, c10::Device device);

 private:
  virtual std::unique_ptr<Exchange> open_exchange(int64_t pair_bytes) = 0;

  Facts facts_;
  static inline std::atomic<int> failures_ = 0;
  const int failures_before_ = failures_;
  static inline std::atomic<int64_t> made_ = 0;
  const int64_t serial_ = made_++;
};

// The transport of a registered process group. The first call for a group and device type is collective.
std::shared_ptr<Transport> transport_for(const std::string& group, c10::Device device);

// Payload bytes that this process has handed to any transport.
std::atomic<int64_t>& bytes_sent();

// Whether a message of this shape is a few long samples, which c10d takes one by one where they lie.
// Anything else that is strided is packed. Shapes alone decide: the two ends may differ in their strides.
bool travels_in_runs(const at::Tensor& data);

// The window in which every rank sends `own` to all others. `whole` is [ranks, ...own's shape].
Window all_gather_window(const Transport& transport, const at::Tensor& own, const at::Tensor& whole);

// Makes the messages dense. A tensor that goes to several peers is packed once.
void pack(std::vector<Message>& sends);

}  // namespace fusedtp
