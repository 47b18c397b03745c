// The modelled clock. A device has multiprocessors and a link, and each does one thing at a time.
#pragma once

#include "emulator.h"

namespace emulator::timeline {

// Reserves time for the work on the device, and returns the time at which the work ends.
double schedule(const Work& work, Work::Kind kind, const Stream& stream, const char* name);

// When a flag took a value, for the process that waits for it. 0 if that is unknown.
void note_flag(const uint32_t* flag, uint32_t value, double seconds);
double flag_time(const uint32_t* flag, uint32_t value);

}  // namespace emulator::timeline
