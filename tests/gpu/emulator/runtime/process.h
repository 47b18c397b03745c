// What belongs to the process as a whole: settings, counters and the lock.
#pragma once

#include <mutex>
#include <string>

#include "emulator.h"

namespace emulator {

// `Counts` in tests/support/emulator.py lists these in the same order. The first three equal Work::Kind.
enum Counter {
  kKernels,
  kCopies,
  kNcclLaunches,
  kSyncs,
  kRaces,
  kSendRecvCalls,
  kReductions,
  kWaits,
  kCounters
};
enum Channel { kPairwise, kCollective, kChannels };
constexpr int kMaxPeers = 256;

void count(Counter counter);
void count_sent(Channel channel, int peer, size_t bytes);

// Returns a type's singleton. It is never destroyed, since torch calls CUDA from static destructors.
template <typename T>
T& the() {
  static T& instance = *new T();
  return instance;
}

// Guards all of the emulator's state. It is never held while waiting for another rank.
[[nodiscard]] inline std::unique_lock<std::recursive_mutex> locked() {
  return std::unique_lock(the<std::recursive_mutex>());
}

int setting(const char* name, int fallback);
int device_count();
int& current_device();
double now_ms();

// A file in the folder that all processes of one run share.
std::string mail_path(const std::string& name);

}  // namespace emulator
