// Device memory is host memory behind a protection key, so that host code faults on it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

namespace emulator::memory {

constexpr int kPinned = -1;

struct Allocation {
  void* start;
  size_t bytes;
  int device;          // the device's index, or kPinned
  bool peers = false;  // whether this is another process's memory, mapped here
  ino_t file = 0;      // the inode, which identifies shared memory in all processes
};

// Returns null if there is no room.
void* allocate(size_t bytes, int device);
void adopt(const Allocation& mapped);
void release(void* pointer);
std::optional<Allocation> find(const void* pointer);

// Lets this thread touch device memory. Returns the rights that it had, for `restore`.
int unlock();
void restore(int rights);

}  // namespace emulator::memory
