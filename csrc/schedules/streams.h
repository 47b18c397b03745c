// Runs a schedule's GEMMs on the caller's stream, or alternately on two side streams, so that one GEMM's last
// wave can share the GPU with the next one's first. Transfers, waits and sums always stay on the caller's
// stream.
#pragma once

#include <c10/core/Event.h>

#include <functional>
#include <optional>
#include <vector>

namespace fusedtp {

class Streams {
 public:
  using Work = std::function<void()>;

  // By default, everything runs on the caller's stream.
  Streams() = default;
  Streams(c10::Device device, int64_t count);
  ~Streams();

  // Runs `work` after all that the caller has issued, and `then` on the caller's stream once `work` has
  // ended. With two streams, `then` is put off until the next run() has issued its work, or until drain().
  // What `work` touches must live until `then` has run.
  void run(const Work& work, Work then = {});
  void drain();

 private:
  struct Pending {
    c10::Event ended;
    Work then;
  };

  std::vector<c10::Stream> sides_;
  std::optional<c10::Stream> caller_;
  std::optional<Pending> pending_;
};

}  // namespace fusedtp
