// Streams, events and the host. Each is a point in two kinds of time: a vector clock for the race check, and
// modelled seconds.
#pragma once

#include <cstdint>
#include <map>

namespace emulator {

// For each stream, the last work that is known to have ended.
using Clock = std::map<int, int64_t>;

struct Moment {
  Clock clock;
  double seconds = 0;

  void advance_to(const Moment& other);
};

struct Stream {
  int id, device, priority;
  Moment end = {};  // when all the work that has been enqueued ends
};

struct Event {
  Moment moment;
  double recorded_ms = 0;  // on the wall clock
  int refusals = 0;
};

namespace streams {

Stream& create(int priority);
// Returns the stream of a handle, which may be one of CUDA's special handles for the default stream.
Stream& resolve(void* handle);
// Puts new work at the stream's end, after all that the host has waited for.
void enqueue(Stream& stream);

void record(Event& event, const Stream& stream);
void wait(Stream& stream, const Event& event);
bool query(Event& event);

void host_waits(const Moment& moment);
void host_waits_for_device();

}  // namespace streams
}  // namespace emulator
