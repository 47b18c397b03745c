#include "runtime/nccl_launch.h"

#include "h100.h"
#include "runtime/process.h"

namespace emulator::nccl {

Launch::~Launch() {
  work_.on_link = true;
  work_.seconds = collective_bytes_ ? h100::kCollective + collective_bytes_ / h100::kLink : 0;
  for (const auto* direction : {&sent_, &received_}) {
    double total = 0;
    for (const auto& [peer, bytes] : *direction) {
      total += bytes;
      const double slowest = std::max(h100::to_one_peer(bytes, ranks_), total / h100::kLink);
      work_.seconds = std::max(work_.seconds, h100::kSendReceive + slowest);
    }
  }
}

void Launch::send(Mailboxes& comm, Operation operation, int to, const void* data, size_t bytes) {
  comm.post(operation, to, data, bytes, work_.ready);
  const bool pairwise = operation == Operation::kSendRecv || operation == Operation::kAllToAll;
  if (to != comm.rank) count_sent(pairwise ? kPairwise : kCollective, to, bytes);
  if (operation == Operation::kSendRecv) {
    sent_[to] += bytes;
    ranks_ = comm.size;
  }
}

void Launch::receive(Mailboxes& comm, Operation operation, int from, void* data, size_t bytes) {
  work_.ready = std::max(work_.ready, comm.take(operation, from, data, bytes));
  ranks_ = comm.size;
  if (operation == Operation::kSendRecv) {
    received_[from] += bytes;
  } else if (from != comm.rank) {
    if (operation == Operation::kAllToAll) received_[from] += bytes;  // NCCL builds it from sends
    collective_bytes_ += bytes * (operation == Operation::kAllReduce ? 2.0 / comm.size : 1);
  }
}

void Launch::touches(const void* start, size_t bytes, bool writes) {
  if (bytes && !on_device(start)) fail("%s was given host memory", name_);
  work_.touches(start, bytes, writes);
}

}  // namespace emulator::nccl
