// A flag in memory that processes share. A wait spins briefly and then sleeps, so ranks may outnumber cores.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

#include "transport/peer_protocol.h"

namespace fusedtp::peer {

// One rank raises the flag, and one other rank waits for it. Zero-filled memory is a valid initial state.
class SharedFlag {
 public:
  void raise(uint32_t value) {
    value_.store(value);
    if (sleeping_.load()) syscall(SYS_futex, &value_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  bool has(uint32_t wanted) const { return reached(value_.load(), wanted); }

  // Returns once the flag has reached `wanted`. After each sleep it calls `check(time waited)`, which may
  // throw to end the wait.
  template <typename Check>
  void await(uint32_t wanted, const Check& check) {
    if (has(wanted)) return;
    const auto start = std::chrono::steady_clock::now();
    // The peer may be waiting for this core, so the loop yields it.
    while (std::chrono::steady_clock::now() - start < kSpin) {
      if (has(wanted)) return;
      sched_yield();
    }
    for (sleeping_.store(1);; check(std::chrono::steady_clock::now() - start)) {
      const uint32_t seen = value_.load();
      if (!reached(seen, wanted)) syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &kNap, nullptr, 0);
      if (has(wanted)) break;
    }
    sleeping_.store(0);
  }

 private:
  static constexpr std::chrono::microseconds kSpin{100};
  static constexpr timespec kNap = {0, 100'000'000};

  std::atomic<uint32_t> value_, sleeping_;
};

}  // namespace fusedtp::peer
