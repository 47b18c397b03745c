#include "runtime/process.h"

#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

extern "C" {
int64_t emulated_counters[emulator::kCounters];
int64_t emulated_sent[emulator::kChannels][emulator::kMaxPeers];
}

namespace emulator {

void count(Counter counter) {
  __atomic_add_fetch(&emulated_counters[counter], 1, __ATOMIC_RELAXED);
}

void count_sent(Channel channel, int peer, size_t bytes) {
  __atomic_add_fetch(&emulated_sent[channel][peer], bytes, __ATOMIC_RELAXED);
}

int setting(const char* name, int fallback) {
  const char* value = getenv(name);
  return value ? atoi(value) : fallback;
}

int device_count() {
  return setting("EMULATED_GPUS", 2);
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

bool times_only() {
  return setting("EMULATED_H100", 0);
}

double now_ms() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

std::string mail_path(const std::string& name) {
  const char* folder = getenv("EMULATED_MAIL");
  if (!folder) fail("EMULATED_MAIL is not set. Start the command with tests/gpu/emulator/run");
  return std::string(folder) + "/" + name;
}

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("emulated-gpu: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  va_end(arguments);
  void* frames[16];
  backtrace_symbols_fd(frames, backtrace(frames, std::size(frames)), STDERR_FILENO);
  _exit(70);
}

void await(const std::function<bool()>& ready, const char* what) {
  const double start = now_ms();
  for (int pause_us = 20; !ready(); pause_us = std::min(pause_us * 2, 2000)) {
    if (now_ms() - start > 1000.0 * setting("EMULATED_TIMEOUT", 300)) fail("timed out in %s", what);
    usleep(pause_us);
  }
}

}  // namespace emulator
