// How the ranks of a communicator reach each other. A message is a file in shared memory. Sends never block,
// so deadlocks are not found here.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator::nccl {

enum class Operation {
  kSendRecv,
  kAllToAll,
  kAllGather,
  kAllReduce,
  kReduceScatter,
  kReduce,
  kBroadcast,
  kSplit
};

class Mailboxes {
 public:
  Mailboxes(std::string name, int rank, int size)
      : name(std::move(name)), rank(rank), size(size), peers_(size) {}

  // `ready` is the modelled time at which the sender can begin. With null `data`, only the size travels.
  void post(Operation operation, int to, const void* data, size_t bytes, double ready);
  // Returns the sender's `ready`. Fails if the sender is in another operation, or has another size.
  double take(Operation operation, int from, void* data, size_t bytes);

  const std::string name;
  const int rank, size;

 private:
  // Collectives and point-to-point messages are numbered separately, and each kind matches in order.
  struct Queue {
    int64_t posted = 0, taken = 0;
  };
  struct Peer {
    Queue collectives, singles;
  };

  Queue& queue(Operation operation, int peer);
  std::string path(Operation operation, int from, int to, int64_t number) const;

  std::vector<Peer> peers_;
};

}  // namespace emulator::nccl
