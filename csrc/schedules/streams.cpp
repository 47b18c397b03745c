#include "schedules/streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

namespace fusedtp {
namespace {

// Returns the same two streams for a device at every call, because torch's pool is small, and cuBLAS keeps a
// workspace for each stream that it has seen.
std::vector<c10::Stream> side_streams(c10::Device device) {
  static std::mutex mutex;
  static std::map<c10::DeviceIndex, std::vector<c10::Stream>> by_device;
  const std::lock_guard lock(mutex);
  std::vector<c10::Stream>& streams = by_device[device.index()];
  const c10::impl::VirtualGuardImpl runtime(device.type());
  while (streams.size() < 2) streams.push_back(runtime.getStreamFromGlobalPool(device));
  return streams;
}

c10::Event now_on(c10::Stream stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

}  // namespace

Streams::Streams(c10::Device device, int64_t count) {
  if (count == 1 || device.is_cpu()) return;
  sides_ = side_streams(device);
  caller_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// During an exception, makes the caller's stream wait for the side streams. The GEMMs' operands are about to
// be freed on the caller's stream, and may still be in use.
Streams::~Streams() {
  if (std::uncaught_exceptions() == 0) return;
  try {
    for (c10::Stream side : sides_) now_on(side).block(*caller_);
  } catch (const c10::Error&) {  // the device itself has failed, which the first exception reports
  }
}

void Streams::run(const Work& work, Work then) {
  if (sides_.empty()) {
    work();
    if (then) then();
    return;
  }
  std::swap(sides_[0], sides_[1]);
  now_on(*caller_).block(sides_[0]);
  {
    const c10::StreamGuard guard(sides_[0]);
    work();
  }
  Pending issued = {now_on(sides_[0]), std::move(then)};
  drain();
  pending_ = std::move(issued);
}

void Streams::drain() {
  const std::optional<Pending> pending = std::exchange(pending_, std::nullopt);
  if (!pending) return;
  pending->ended.block(*caller_);
  if (pending->then) pending->then();
}

}  // namespace fusedtp
