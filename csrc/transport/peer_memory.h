// Peer memory is memory that every rank of a group can write: shared memory on CPUs, symmetric memory on
// GPUs.
#pragma once

#include <chrono>

#include "transport/peer_protocol.h"
#include "transport/transport.h"

namespace fusedtp::peer {

// One buffer on each rank of a group, all mapped into this process.
class Memory : public Flags {
 public:
  // Calling a Join makes the current stream wait for the work that beside() started. It is empty on CPUs,
  // where that work has already run.
  using Join = std::function<void()>;

  // The whole buffer of `rank`, as a tensor of bytes.
  virtual const at::Tensor& bytes(int64_t rank) const = 0;
  // Runs `work` on a side stream: after what the current stream has queued so far, and concurrently with what
  // it queues next. On a CPU, `work` runs at once. `work` may copy to `peer` and raise a flag there, and
  // calls for the same peer run in order. If `peer` is this rank, `work` may make local copies and raise the
  // kReleased flag at any peer.
  virtual Join beside(int64_t peer, const std::function<void()>& work) = 0;

  // The counters in which a GPU kernel reports its progress. Call this right before launching that kernel.
  virtual uint32_t* counters() { TORCH_INTERNAL_ASSERT(false); }
  // Like beside(), but `work` does not wait for that kernel to end. It waits for the work queued before the
  // kernel, and then until the kernel has added `growth` to the counter with index `counter`.
  virtual Join when_counted(int64_t /*counter*/, uint32_t /*growth*/, int64_t /*peer*/,
                            const std::function<void()>& /*work*/) {
    TORCH_INTERNAL_ASSERT(false);
  }

  // The first is called when an exchange opens on this memory, and the second when that exchange has
  // finished.
  virtual void begin_exchange() {}
  virtual void end_exchange() {}

  std::chrono::milliseconds timeout{0};  // how long one wait for a peer may last
};

// Both functions allocate `bytes` on every rank. They are collective over `setup`, and fail on every rank or
// on none.
std::unique_ptr<Memory> make_shared_memory(Transport& setup, int64_t bytes);
std::unique_ptr<Memory> make_symmetric_memory(Transport& setup, const std::string& group, c10::Device device,
                                              int64_t bytes);

// Collective. If `problem` is not empty on some rank, every rank throws PeerMemoryUnavailable with the
// problem of the lowest such rank.
void agree_on_success(Transport& setup, const std::string& problem, c10::Device device);

// Returns an error message unless torch's symmetric memory uses its CUDA backend, and otherwise an empty
// string. With the other backends, every rank of the job must take part in an allocation.
std::string foreign_backend(c10::Device device);

// Whether the current CUDA stream is being captured in a graph.
bool capturing();

}  // namespace fusedtp::peer
