// The interface between the schedules and whatever moves bytes between ranks.
//
// A Transport belongs to one process group. A schedule opens an Exchange on it for one operation, and adds
// Windows to that exchange. A Window is a batch of Messages that are started and awaited together.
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

// A tensor to send to `peer`, or to receive from it. It may have any strides. The sender and the receiver
// must give the same shape and dtype. Empty messages are skipped.
struct Message {
  int64_t peer;
  at::Tensor data;
};

// A window is a batch of sends and receives that are started and awaited together, like an NCCL group call.
// Between two ranks, messages match in the order in which they are listed.
struct Window {
  // The collective that the messages amount to, which a backend may run in their place. Equal on all ranks.
  // kDirect means plain sends and receives. kAllGather and kAllToAll have one message to and from each peer,
  // all of one shape, and kAllToAll may also have one to this rank itself. kReduceScatter and kAllReduce have
  // no messages, and need a transport with `collectives`.
  enum class Pattern { kDirect, kAllGather, kAllToAll, kBroadcast, kReduceScatter, kAllReduce };

  std::vector<Message> sends;
  std::vector<Message> receives;
  Pattern pattern = Pattern::kDirect;
  // For kAllGather, all the receive buffers as one view, [ranks, ...], with equal strides on all ranks. A
  // transport with `collectives` fills this rank's part too. For kReduceScatter, the input, also [ranks,
  // ...].
  at::Tensor whole = {};
  // The contiguous output of kReduceScatter or kAllReduce. kAllReduce works in place, so this is its input
  // too.
  at::Tensor sum = {};
};

class PeerMemoryExchange;

// An exchange is all the traffic of one schedule on one group, as a sequence of windows. All ranks open their
// exchanges in the same order, add the same number of windows, and start them in the order they were added.
// On a GPU, "returns once" below means that the current stream waits; the host does not.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // Returns a contiguous buffer for the next message from `peer`, valid until finish(). On peer memory the
  // peer writes straight into that buffer, which saves a copy. A window takes either all of its receive
  // buffers from here or none. Ask for them in the order of its messages, right before adding the window.
  virtual at::Tensor receive_buffer(int64_t peer, at::IntArrayRef shape, const at::TensorOptions& options);
  // Declares a window and returns its index. Its receive buffers may be written from now on.
  virtual size_t add(Window window) = 0;
  // Starts the window's sends. The send buffers must hold their final values, and stay unchanged until
  // retire().
  virtual void start(size_t window) = 0;
  // Returns once the window's receives have landed. May be called again.
  virtual void wait(size_t window) = 0;
  // wait() for several windows. On peer memory, one kernel waits for them all.
  virtual void wait_all(const std::vector<size_t>& windows) {
    for (size_t window : windows) wait(window);
  }
  // Returns once the window's receives and sends are both complete, and drops its references to their
  // buffers. May be called again.
  virtual void retire(size_t window) = 0;
  // Retires every window. If an exchange is destroyed without this call, the ranks may be out of step, and
  // all transports refuse further use (see Transport::mark_broken).
  virtual void finish() = 0;

  // add() and start() in one.
  virtual size_t post(Window window) {
    const size_t index = add(std::move(window));
    start(index);
    return index;
  }

  // This exchange as a PeerMemoryExchange, or null unless the transport has `lands_in_place`.
  virtual PeerMemoryExchange* in_place() { return nullptr; }
};

// The further operations of an exchange on peer memory. Its messages arrive in a buffer that a kernel can
// read directly, and flags in that buffer announce them.
class PeerMemoryExchange : public Exchange {
 public:
  // Where the messages of this exchange arrive, and the flags that announce them. Valid until finish().
  struct Landing {
    static constexpr int64_t kAlignment = 16;

    // Bytes of shape [ranks, pair_bytes rounded up to kAlignment]. Row r holds the messages from rank r, end
    // to end. This rank's own row receives nothing, so the caller may use it as scratch memory.
    at::Tensor regions;
    // The n-th window with messages from rank r, counted from 1, has arrived once flags[r * flag_stride] has
    // reached before[r] + n.
    const uint32_t* flags;
    int64_t flag_stride;
    std::vector<uint32_t> before;
  };
  virtual Landing landing() const = 0;
  // Tells the exchange that the caller's kernel has waited for every flag, so that finish() need not. All
  // receive buffers must have come from receive_buffer().
  virtual void skip_waits() = 0;
  // Use this instead of wait() to read the window's messages without waiting for a copy: it returns views of
  // them in peer memory. A side stream copies them to their receive buffers, which are filled after retire().
  virtual std::vector<at::Tensor> wait_in_place(size_t window) = 0;

  // The counters in which a GPU kernel that computes the messages reports its progress. Call this right
  // before launching that kernel.
  virtual uint32_t* counters() = 0;
  // Use this instead of start(), after launching that kernel. The window is sent as soon as the kernel has
  // added `growth` to the counter with index `counter`.
  virtual void start_when_counted(size_t window, int64_t counter, uint32_t growth) = 0;

  PeerMemoryExchange* in_place() final { return this; }
};

// Moves tensors between the ranks of one process group, on one type of device.
class Transport {
 public:
  struct Facts {
    std::string name;
    int64_t rank = 0;
    int64_t size = 1;
    bool collectives = false;      // the backend runs a Window's pattern as its own collective, as NCCL does
    bool windows_compete = false;  // windows in flight share the link, as on Gloo, instead of queueing for it
    // Whether this is peer memory, where a sender writes straight into the receiver's buffer.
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
  // A number that identifies this transport among all that the process has ever made.
  int64_t serial() const { return serial_; }
  // The rank (rank() + step) modulo size(). `step` may be negative.
  int64_t neighbour(int64_t step) const { return ((rank() + step) % size() + size()) % size(); }

  // Opens an exchange. `pair_bytes` is an upper bound on the bytes that any one rank sends to any one other
  // rank in the whole exchange, and must be equal on all ranks.
  std::unique_ptr<Exchange> open(int64_t pair_bytes);
  // The process group's timeout, which limits each wait.
  virtual std::chrono::milliseconds timeout() const = 0;
  // The transport to use for a transfer that will not recur. A peer transport returns its group's c10d
  // transport, so that such a transfer does not enlarge the buffers, which never shrink.
  virtual Transport& for_one_off() { return *this; }
  // Set on an NCCL transport whose operations FUSEDTP_TRANSPORT=auto may move to peer memory. The call is
  // collective. It returns the same group's peer transport, with room for two exchanges of `pair_bytes` at
  // once. It returns null on every rank if that memory cannot be allocated, and during CUDA graph capture.
  std::function<std::shared_ptr<Transport>(int64_t pair_bytes)> peer_on_demand;
  // This buffer has memory only if `tune` found NCCL's collectives faster on copy engines.
  RegisteredBuffer registered;
  // Makes open() throw on every transport that this process has made so far. A rank that has abandoned an
  // operation in one group is out of step in its other groups too, and would otherwise wait for a timeout in
  // each.
  static void mark_broken() { ++failures_; }

  // All-gathers a string of the same length from every rank, and returns the strings in rank order. On a GPU
  // this blocks the host, so use it only for set-up.
  std::vector<std::string> share(const std::string& record, c10::Device device = at::kCPU);
  // Reads the environment variable `name`, and returns the index of its value in `values`, or 0 if it is
  // unset. Throws on every rank if the value is not in `values`, or if the ranks differ. It calls share(), so
  // use it only for set-up.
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

// Whether c10d sends a message of this shape as one transfer for each sample, a "run", which avoids packing
// samples that lie apart. That is done for [samples, rows, features] with a few large samples. Any other
// strided message is first copied to a contiguous buffer. Only the shape decides, since the sender's and the
// receiver's strides may differ.
bool travels_in_runs(const at::Tensor& data);

// The window of an all-gather: every rank sends `own` to all others, and receives into `whole`, which is
// [ranks, ...own's shape].
Window all_gather_window(const Transport& transport, const at::Tensor& own, const at::Tensor& whole);

// Replaces each message's data with a contiguous tensor. A tensor that goes to several peers in a row is
// copied once.
void pack(std::vector<Message>& sends);

}  // namespace fusedtp
