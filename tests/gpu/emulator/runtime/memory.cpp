#include "runtime/memory.h"

#include <sys/mman.h>

#include <map>

#include "runtime/process.h"
#include "runtime/races.h"

namespace emulator::memory {
namespace {

using Allocations = std::map<const void*, Allocation>;

// The protection key of device memory. It is negative on a CPU that has no such keys.
int key() {
  static const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return key;
}

}  // namespace

void* allocate(size_t bytes, int device) {
  ++bytes;  // so that an empty allocation, and the end of any, has an address of its own
  void* start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  adopt({start, bytes, device});
  return start;
}

void adopt(const Allocation& mapped) {
  const auto lock = locked();
  if (mapped.device != kPinned && key() >= 0)
    pkey_mprotect(mapped.start, mapped.bytes, PROT_READ | PROT_WRITE, key());
  the<Allocations>()[mapped.start] = mapped;
}

void release(void* pointer) {
  const auto lock = locked();
  if (const auto found = find(pointer)) {
    munmap(found->start, found->bytes);
    races::forget(found->start, found->bytes);
    the<Allocations>().erase(found->start);
  }
}

std::optional<Allocation> find(const void* pointer) {
  const auto lock = locked();
  const auto next = the<Allocations>().upper_bound(pointer);
  if (next == the<Allocations>().begin()) return std::nullopt;
  const Allocation& before = std::prev(next)->second;
  if (pointer >= static_cast<const char*>(before.start) + before.bytes) return std::nullopt;
  return before;
}

int unlock() {
  if (key() < 0) return 0;
  const int rights = pkey_get(key());
  pkey_set(key(), 0);
  return rights;
}

void restore(int rights) {
  if (key() >= 0) pkey_set(key(), rights);
}

}  // namespace emulator::memory

namespace emulator {

bool on_device(const void* pointer) {
  const auto found = memory::find(pointer);
  return found && found->device != memory::kPinned;
}

bool on_peer(const void* pointer) {
  const auto found = memory::find(pointer);
  return found && found->peers;
}

}  // namespace emulator

extern "C" int emulated_guards_memory() {
  return emulator::memory::key() >= 0;
}
