// Keeps a process group to one thread at a time.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <string>

namespace fusedtp {

// While a Claim lives, its thread is the only one that may use the given process groups.
//
// Ranks match their transfers by order alone, and the calls of two threads have no agreed order, so a second
// thread gets an error. The other ranks may have admitted the other thread's call, or both calls, and this
// rank cannot tell. The first thread's call therefore runs to its end, so that the other ranks are not left
// waiting in it. That call then fails too, as do all later calls on the group.
class Claim {
 public:
  // Throws if another thread holds one of the groups. Skips empty names, and groups that this thread already
  // holds.
  explicit Claim(c10::ArrayRef<std::string> groups);
  Claim(const Claim&) = delete;
  ~Claim() { release(); }

  // Releases the groups. Throws if another thread tried to claim one of them meanwhile.
  void finish();

 private:
  bool release();

  c10::SmallVector<std::string, 4> groups_;
};

}  // namespace fusedtp
