#include "runtime/races.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "runtime/process.h"

namespace emulator::races {
namespace {

struct Touch {
  int stream = 0;
  int64_t tick = 0;  // the number of the work on its stream, or 0 for no access
  const char* name = "";
  bool writes = false;
};

struct Span {
  uintptr_t end;
  Touch write = {};
  std::map<int, Touch> reads = {};  // by stream
};

using Spans = std::map<uintptr_t, Span>;  // by start

struct Reports {
  std::set<std::string> printed;
  bool planting = false;
  std::string planted;
};

void report(const Touch& later, const Touch& earlier) {
  count(kRaces);
  char text[512];
  snprintf(text, sizeof(text), "%s %s on stream %d what %s %s on stream %d, and no event orders them\n",
           later.name, later.writes ? "writes" : "reads", later.stream, earlier.name,
           earlier.writes ? "wrote" : "read", earlier.stream);
  Reports& reports = the<Reports>();
  if (reports.planting) {
    reports.planted += text;
    return;
  }
  if (!reports.printed.insert(std::string(later.name) + earlier.name).second) return;
  // `run` takes its exit status from this file, and prints it too, since pytest hides stderr.
  FILE* log = fopen(mail_path("races").c_str(), "a");
  if (!log) fail("cannot log a race: %s", text);
  for (FILE* out : {stderr, log}) fprintf(out, "emulated-gpu: RACE: %s", text);
  fclose(log);
  if (setting("EMULATED_ABORT_ON_RACE", 0)) abort();
}

// Makes `at` a boundary between spans.
void cut(Spans& spans, uintptr_t at) {
  const auto next = spans.lower_bound(at);
  if (next == spans.begin()) return;
  Span& before = std::prev(next)->second;
  if (before.end <= at) return;
  spans.emplace_hint(next, at, before);
  before.end = at;
}

// The span that begins at the boundary `at`. A gap gets a new one, which goes no further than `end`.
Span& span_at(Spans& spans, uintptr_t at, uintptr_t end) {
  const auto next = spans.lower_bound(at);
  if (next != spans.end() && next->first == at) return next->second;
  return spans.emplace_hint(next, at, Span{next == spans.end() ? end : std::min(end, next->first)})->second;
}

}  // namespace

void check(const Stream& stream, const char* name, const void* start, size_t bytes, bool writes) {
  static const bool enabled = setting("EMULATED_RACES", 1);
  if (!enabled || !bytes || !on_device(start)) return;
  const auto lock = locked();
  const Clock& clock = stream.end.clock;
  const Touch mine = {stream.id, clock.at(stream.id), name, writes};
  const auto must_follow = [&](const Touch& earlier) {
    const auto known = clock.find(earlier.stream);
    if (earlier.tick > (known == clock.end() ? 0 : known->second)) report(mine, earlier);
  };

  Spans& spans = the<Spans>();
  const uintptr_t first = reinterpret_cast<uintptr_t>(start), end = first + bytes;
  cut(spans, first);
  cut(spans, end);
  for (uintptr_t at = first; at < end;) {
    Span& span = span_at(spans, at, end);
    must_follow(span.write);
    if (writes) {
      for (const auto& [id, read] : span.reads) must_follow(read);
    } else {
      span.reads[stream.id] = mine;
    }
    at = span.end;
  }
  if (writes) {
    forget(start, bytes);
    spans[first] = {end, mine};
  }
}

void forget(const void* start, size_t bytes) {
  const auto lock = locked();
  Spans& spans = the<Spans>();
  const auto first = reinterpret_cast<uintptr_t>(start);
  spans.erase(spans.lower_bound(first), spans.lower_bound(first + bytes));
}

// A test plants races between this call and emulated_end_planting. They do not fail the run.
extern "C" void emulated_begin_planting() {
  const auto lock = locked();
  the<Reports>().planting = true;
  the<Reports>().planted.clear();
}

// Returns the reports of the planted races, one to a line.
extern "C" const char* emulated_end_planting() {
  const auto lock = locked();
  the<Reports>().planting = false;
  return the<Reports>().planted.c_str();
}

}  // namespace emulator::races
