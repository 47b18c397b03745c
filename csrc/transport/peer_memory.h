// Memory that every rank of a group can write: shared memory on CPUs, symmetric memory on GPUs.
#pragma once

#include <chrono>

#include "transport/peer_protocol.h"
#include "transport/transport.h"

namespace fusedtp::peer {

class Memory : public Flags {
 public:
  // Holds back what follows until some work beside it has ended. May be empty.
  using Join = std::function<void()>;

  // All of that rank's bytes.
  virtual const at::Tensor& bytes(int64_t rank) const = 0;
  // Runs `work` after the work so far and beside what follows. It may copy to `peer`, and raise its flag.
  // What is for one peer keeps its order. With the own rank, it may copy locally, and raise any peer's
  // release.
  virtual Join beside(int64_t peer, const std::function<void()>& work) = 0;

  // For GPUs. Call this right before launching the kernel that raises the counters.
  virtual uint32_t* counters() { TORCH_INTERNAL_ASSERT(false); }
  // As beside(), after the work before that kernel, and once it has made the counter grow by so much.
  virtual Join when_counted(int64_t /*counter*/, uint32_t /*growth*/, int64_t /*peer*/,
                            const std::function<void()>& /*work*/) {
    TORCH_INTERNAL_ASSERT(false);
  }

  // Called as an exchange opens and once it has finished.
  virtual void begin_exchange() {}
  virtual void end_exchange() {}

  std::chrono::milliseconds timeout{0};  // of each wait
};

// Both are collective over `setup`, and fail on every rank or on none.
std::unique_ptr<Memory> make_shared_memory(Transport& setup, int64_t bytes);
std::unique_ptr<Memory> make_symmetric_memory(Transport& setup, const std::string& group, c10::Device device,
                                              int64_t bytes);

// Throws the first rank's `problem` on all ranks, if any has one.
void agree_on_success(Transport& setup, const std::string& problem, c10::Device device);

// Empty if torch's symmetric memory is on its CUDA backend. Others allocate together with the whole job.
std::string foreign_backend(c10::Device device);

// Whether the current CUDA stream is being captured in a graph.
bool capturing();

}  // namespace fusedtp::peer
