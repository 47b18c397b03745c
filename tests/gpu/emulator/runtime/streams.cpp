#include "runtime/streams.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "card.h"
#include "runtime/process.h"

namespace emulator {

void Moment::advance_to(const Moment& other) {
  for (const auto& [id, tick] : other.clock) clock[id] = std::max(clock[id], tick);
  seconds = std::max(seconds, other.seconds);
}

namespace streams {
namespace {

constexpr uintptr_t kLastDefaultHandle = 2;  // cudaStreamPerThread
constexpr int kRefusals = 64;

struct State {
  std::deque<Stream> all;
  std::map<int, Stream*> defaults;  // by device
  Moment host;
  int64_t waits_until_drop = -1;
};

bool on_watchdog() {
  char name[16];
  pthread_getname_np(pthread_self(), name, sizeof(name));
  return strstr(name, "nccl");
}

}  // namespace

Stream& create(int priority) {
  const auto lock = locked();
  auto& all = the<State>().all;
  return all.emplace_back(Stream{static_cast<int>(all.size()), current_device(), priority});
}

Stream& resolve(void* handle) {
  if (reinterpret_cast<uintptr_t>(handle) > kLastDefaultHandle) return *static_cast<Stream*>(handle);
  const auto lock = locked();
  Stream*& stream = the<State>().defaults[current_device()];
  if (!stream) stream = &create(0);
  return *stream;
}

void enqueue(Stream& stream) {
  const auto lock = locked();
  if (times_only()) the<State>().host.seconds += card::host_launch();
  stream.end.advance_to(the<State>().host);
  ++stream.end.clock[stream.id];
}

void record(Event& event, const Stream& stream) {
  const auto lock = locked();
  event = {{stream.end.clock, std::max(stream.end.seconds, the<State>().host.seconds)}, now_ms()};
}

void wait(Stream& stream, const Event& event) {
  const auto lock = locked();
  count(kWaits);
  if (the<State>().waits_until_drop-- != 0) stream.end.advance_to(event.moment);
}

// A query that succeeds orders all later work after the event, and so hides races. So the first few
// queries fail, as on a busy GPU. A query from NCCL's watchdog thread succeeds, but orders nothing.
bool query(Event& event) {
  const auto lock = locked();
  Moment& host = the<State>().host;
  const auto known = [&](const auto& entry) { return entry.second <= host.clock[entry.first]; };
  if (on_watchdog() || std::all_of(event.moment.clock.begin(), event.moment.clock.end(), known)) return true;
  if (++event.refusals < kRefusals) return false;
  host.advance_to({event.moment.clock});  // polling costs no modelled time
  return true;
}

void host_waits(const Moment& moment) {
  const auto lock = locked();
  the<State>().host.advance_to(moment);
  count(kSyncs);
}

void host_waits_for_device() {
  const auto lock = locked();
  Moment idle;
  for (const Stream& stream : the<State>().all) {
    if (stream.device == current_device()) idle.advance_to(stream.end);
  }
  host_waits(idle);
}

// Makes one cudaStreamWaitEvent do nothing: the next for 0, the one after it for 1, and none for -1.
extern "C" void emulated_drop_wait(int index) {
  const auto lock = locked();
  the<State>().waits_until_drop = index;
}

}  // namespace streams
}  // namespace emulator
