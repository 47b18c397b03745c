// Keeps a process group to one thread at a time.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <string>

namespace fusedtp {

// Ranks match their transfers by order alone, and two threads in one group have no order. So the second is
// refused. The other ranks may have let the other call in, or both, and nothing here can tell. The first call
// therefore runs to its end, so that they are not left inside it, and then fails too, as all later ones do.
class Claim {
 public:
  // Throws if another thread holds one of the groups. Skips empty names, and those that this thread holds.
  explicit Claim(c10::ArrayRef<std::string> groups);
  Claim(const Claim&) = delete;
  ~Claim() { release(); }

  // Lets go of the groups. Throws if a thread was refused meanwhile.
  void finish();

 private:
  bool release();

  c10::SmallVector<std::string, 4> groups_;
};

}  // namespace fusedtp
