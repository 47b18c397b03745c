// What the preloaded library offers to the operators and kernels that run on it. Work runs at once, when it
// is enqueued. Streams exist only as clocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

struct Stream;

// One piece of device work. Device memory can be touched only while one exists on this thread.
class Work {
 public:
  enum Kind { kKernel, kCopy, kNccl };

  // `name` must last as long as the process.
  Work(void* stream, const char* name, Kind kind = kKernel);
  Work(const Work&) = delete;
  ~Work();

  // Each reports a race if earlier work on another stream touched these bytes and nothing orders the two.
  // A null pointer is an operand that was left out.
  void reads(const void* start, size_t bytes) { touches(start, bytes, false); }
  void writes(const void* start, size_t bytes) { touches(start, bytes, true); }
  void touches(const void* start, size_t bytes, bool writes);
  size_t touched_bytes() const { return touched_bytes_; }

  // Work that sees the flag at this value is ordered after this work, in the race check and on the clock.
  void raise_flag(uint32_t* flag, uint32_t value);
  void after_flag(const uint32_t* flag, uint32_t value);

  // For the modelled clock. The work starts no sooner than `ready`, and lasts `seconds`.
  double ready = 0, seconds = 0;
  bool on_link = false;

 private:
  Stream& stream_;
  const char* name_;
  Kind kind_;
  int rights_;
  size_t touched_bytes_ = 0;
};

bool on_device(const void* pointer);
bool on_peer(const void* pointer);

// Whether the modelled clock is on. A program may turn it on and off as it runs.
bool times_only();

// Under the modelled clock, arithmetic on larger floating-point tensors is timed but not carried out, so that
// their pages stay untouched. Otherwise eight ranks of a large model would not fit in memory.
constexpr size_t kLargeBytes = 1 << 20;

enum class Content { kIndices, kHalf, kOther };

// Whether a copy or a message is timed but not moved. Indices decide how much work follows, so they are
// always moved. A router's choices may also travel in float32 or as plain bytes.
inline bool hollow(size_t bytes, Content content = Content::kOther) {
  return times_only() && content != Content::kIndices &&
         bytes > (content == Content::kHalf ? 1 << 16 : kLargeBytes);
}

// Ends the process with a message and a backtrace.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Polls until `ready`. Fails after EMULATED_TIMEOUT seconds.
void await(const std::function<bool()>& ready, const char* what);

}  // namespace emulator
