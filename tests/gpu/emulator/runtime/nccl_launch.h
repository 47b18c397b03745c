// One group of NCCL calls, as one piece of work. It counts what the group moves, and times it.
#pragma once

#include <map>

#include "cost/nccl_fits.h"
#include "emulator.h"
#include "runtime/mailboxes.h"

namespace emulator::nccl {

class Launch {
 public:
  Launch(void* stream, const char* name) : work_(stream, name, Work::kNccl), name_(name) {}
  ~Launch();

  void reads(const void* start, size_t bytes) { touches(start, bytes, false); }
  void writes(const void* start, size_t bytes) { touches(start, bytes, true); }
  void send(Mailboxes& comm, Operation operation, int to, const void* data, size_t bytes);
  void receive(Mailboxes& comm, Operation operation, int from, void* data, size_t bytes);

 private:
  void touches(const void* start, size_t bytes, bool writes);

  Work work_;
  const char* name_;
  int ranks_ = 1;
  fusedtp::Collective collective_ = fusedtp::kAllGather;  // which also stands for a broadcast and a reduce
  double collective_bytes_ = 0;
  std::map<int, double> sent_, received_;  // pairwise bytes, by peer
};

}  // namespace emulator::nccl
