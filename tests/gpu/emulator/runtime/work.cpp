// Enqueues each piece of work on its stream, and reports it to the race check and the modelled clock.
#include <algorithm>

#include "runtime/memory.h"
#include "runtime/process.h"
#include "runtime/races.h"
#include "runtime/streams.h"
#include "runtime/timeline.h"

namespace emulator {
namespace {

// The flags that this process has raised in its own memory, with the work that came before each value.
using RaisedFlags = std::map<std::pair<const uint32_t*, uint32_t>, Clock>;

}  // namespace

Work::Work(void* stream, const char* name, Kind kind)
    : stream_(streams::resolve(stream)), name_(name), kind_(kind), rights_(memory::unlock()) {
  const auto lock = locked();
  streams::enqueue(stream_);
  ready = stream_.end.seconds;
  count(static_cast<Counter>(kind));
}

Work::~Work() {
  const auto lock = locked();
  stream_.end.seconds = timeline::schedule(*this, kind_, stream_, name_);
  memory::restore(rights_);
}

void Work::touches(const void* start, size_t bytes, bool writes) {
  if (!start) return;
  touched_bytes_ += bytes;
  races::check(stream_, name_, start, bytes, writes);
}

// The write is atomic, and meant to meet a waiter's reads, so the race check is not told of it.
void Work::raise_flag(uint32_t* flag, uint32_t value) {
  const auto lock = locked();
  timeline::note_flag(flag, value, ready + seconds);
  if (!on_peer(flag)) the<RaisedFlags>()[{flag, value}] = stream_.end.clock;
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

void Work::after_flag(const uint32_t* flag, uint32_t value) {
  const auto lock = locked();
  ready = std::max(ready, timeline::flag_time(flag, value));
  // The flag may have skipped `value`, so this takes the first value that is at least as large.
  const auto raised = the<RaisedFlags>().lower_bound({flag, value});
  if (raised != the<RaisedFlags>().end() && raised->first.first == flag)
    stream_.end.advance_to({raised->second});
}

}  // namespace emulator
