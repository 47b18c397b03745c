#include "runtime/nccl_launch.h"

#include "card.h"
#include "runtime/process.h"

namespace emulator::nccl {

Launch::~Launch() {
  work_.on_link = true;
  if (collective_bytes_) work_.seconds = card::collective(collective_, collective_bytes_, ranks_);
  // Sends and receives are timed as an all-to-all, unless so few peers take part that their channels limit.
  for (const auto* direction : {&sent_, &received_}) {
    double total = 0;
    for (const auto& [peer, bytes] : *direction) {
      total += bytes;
      work_.seconds = std::max(work_.seconds, card::collective(fusedtp::kAllToAll, total, ranks_));
      if (std::ssize(*direction) < ranks_ - 1)
        work_.seconds = std::max(work_.seconds, card::to_one_peer(bytes, ranks_));
    }
  }
}

void Launch::send(Mailboxes& comm, Operation operation, int to, const void* data, size_t bytes) {
  comm.post(operation, to, data, bytes, work_.ready);
  const bool pairwise = operation == Operation::kSendRecv || operation == Operation::kAllToAll;
  ranks_ = comm.size;
  if (to == comm.rank) return;
  count_sent(pairwise ? kPairwise : kCollective, to, bytes);
  if (pairwise) sent_[to] += bytes;
}

void Launch::receive(Mailboxes& comm, Operation operation, int from, void* data, size_t bytes) {
  work_.ready = std::max(work_.ready, comm.take(operation, from, data, bytes));
  ranks_ = comm.size;
  if (from == comm.rank) return;  // the measured times include a rank's own part
  if (operation == Operation::kSendRecv || operation == Operation::kAllToAll) {
    received_[from] += bytes;
    return;
  }
  collective_ = operation == Operation::kAllReduce       ? fusedtp::kAllReduce
                : operation == Operation::kReduceScatter ? fusedtp::kReduceScatter
                                                         : fusedtp::kAllGather;
  collective_bytes_ += bytes * (operation == Operation::kAllReduce ? 2.0 / comm.size : 1);
}

void Launch::touches(const void* start, size_t bytes, bool writes) {
  if (bytes && !on_device(start)) fail("%s was given host memory", name_);
  work_.touches(start, bytes, writes);
}

}  // namespace emulator::nccl
