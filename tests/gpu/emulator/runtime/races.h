// The race check. It keeps, for each span of device memory, the last write and each stream's last read since.
#pragma once

#include <cstddef>

#include "runtime/streams.h"

namespace emulator::races {

// Records that the stream's newest work, called `name`, touches these bytes, and reports any race.
void check(const Stream& stream, const char* name, const void* start, size_t bytes, bool writes);
void forget(const void* start, size_t bytes);

}  // namespace emulator::races
