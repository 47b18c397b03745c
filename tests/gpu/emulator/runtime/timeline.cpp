#include "runtime/timeline.h"

#include <cstdio>
#include <map>

#include "card.h"
#include "runtime/memory.h"
#include "runtime/process.h"
#include "runtime/streams.h"

namespace emulator::timeline {
namespace {

class Resource {
 public:
  // Reserves the first free gap of `seconds` from `start` on, and returns the time at which it ends.
  double book(double start, double seconds) {
    auto next = busy_.upper_bound(start);
    if (next != busy_.begin()) start = std::max(start, std::prev(next)->second);
    for (; next != busy_.end() && next->first < start + seconds; ++next)
      start = std::max(start, next->second);
    if (busy_.size() > kRemembered) busy_.erase(busy_.begin());
    return busy_[start] = start + seconds;
  }

  double busy_between(double start, double end) const {
    auto next = busy_.upper_bound(start);
    if (next != busy_.begin()) --next;
    double total = 0;
    for (; next != busy_.end(); ++next) {
      total += std::max(0.0, std::min(next->second, end) - std::max(next->first, start));
    }
    return total;
  }

 private:
  static constexpr size_t kRemembered = 4096;
  std::map<double, double> busy_;  // the reserved intervals: start -> end
};

struct Device {
  Resource multiprocessors, link, nccl;
};

std::string flag_path(const uint32_t* flag, uint32_t value) {
  const auto allocation = memory::find(flag);
  if (!allocation) fail("a flag lies outside device memory");
  const auto offset = flag - static_cast<const uint32_t*>(allocation->start);
  return mail_path("flag-" + std::to_string(allocation->file) + "-" + std::to_string(offset) + "-" +
                   std::to_string(value));
}

}  // namespace

double schedule(const Work& work, Work::Kind kind, const Stream& stream, const char* name) {
  const auto lock = locked();
  Device& device = the<Device>();
  const bool kernel = kind == Work::kKernel;
  double seconds = work.seconds;
  if (kernel)
    seconds += card::loss_beside_nccl() * device.nccl.busy_between(work.ready, work.ready + seconds);
  double end = work.ready + seconds;
  if (times_only() && seconds > 0 && (work.on_link || kernel)) {
    end = (work.on_link ? device.link : device.multiprocessors).book(work.ready, seconds);
    if (kind == Work::kNccl) device.nccl.book(end - seconds, seconds);
  }
  static const int traced = setting("EMULATED_TRACE", -1);
  if (traced == stream.device && seconds > 0) {
    fprintf(stderr, "%12.1f +%7.1f us  stream %3d  %s\n", (end - seconds) * 1e6, seconds * 1e6, stream.id,
            name);
  }
  return end;
}

void note_flag(const uint32_t* flag, uint32_t value, double seconds) {
  if (!times_only()) return;
  const std::string path = flag_path(flag, value);
  FILE* out = fopen(path.c_str(), "w");
  if (!out || !fwrite(&seconds, sizeof(seconds), 1, out) || fclose(out))
    fail("cannot write %s", path.c_str());
}

double flag_time(const uint32_t* flag, uint32_t value) {
  FILE* in = times_only() ? fopen(flag_path(flag, value).c_str(), "r") : nullptr;
  if (!in) return 0;
  double seconds;
  const bool known = fread(&seconds, sizeof(seconds), 1, in);
  fclose(in);
  return known ? seconds : 0;
}

}  // namespace emulator::timeline
