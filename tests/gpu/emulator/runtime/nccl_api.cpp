// Stands in for NCCL. Each call is some sends and some receives, and a group does all its sends first.
#include <nccl.h>
#include <sys/random.h>

#include <cinttypes>
#include <cstdio>
#include <utility>

#include "runtime/mailboxes.h"
#include "runtime/nccl_launch.h"
#include "runtime/process.h"
#include "runtime/reductions.h"

using namespace emulator;
using namespace emulator::nccl;

struct ncclComm : Mailboxes {
  using Mailboxes::Mailboxes;
  int splits = 0;
};

namespace {

using Step = std::function<void(Launch&)>;

struct Call {
  const char* name;
  cudaStream_t stream;
  Step sends, receives;
};

thread_local int depth = 0;
thread_local std::vector<Call> pending;

ncclResult_t flush() {
  if (depth || pending.empty()) return ncclSuccess;
  const std::vector<Call> group = std::exchange(pending, {});
  Launch launch(group[0].stream, group[0].name);
  for (const Call& call : group) {
    if (call.stream != group[0].stream) fail("a group of NCCL calls on several streams is not emulated");
    if (call.sends) call.sends(launch);
  }
  for (const Call& call : group) {
    if (call.receives) call.receives(launch);
  }
  return ncclSuccess;
}

ncclResult_t enqueue(Call call) {
  pending.push_back(std::move(call));
  return flush();
}

Content content_of(ncclDataType_t type) {
  if (type == ncclInt32 || type == ncclInt64) return Content::kIndices;
  return type == ncclFloat16 || type == ncclBfloat16 ? Content::kHalf : Content::kOther;
}

// One rank's message to another.
struct Message {
  Message(size_t count, ncclDataType_t type)
      : bytes(count * width(type)), moves(!hollow(bytes, content_of(type))) {}

  // The address of message number `index` in a buffer, or null if the message is only timed.
  char* in(const void* buffer, int index = 0) const {
    return moves ? static_cast<char*>(const_cast<void*>(buffer)) + index * bytes : nullptr;
  }

  size_t bytes;
  bool moves;
};

// Sends a message to every rank: the same one, or the next one in the buffer if they are `distinct`.
Step to_all(ncclComm_t comm, Operation operation, const void* in, Message message, bool distinct = false) {
  return [=](Launch& launch) {
    launch.reads(in, message.bytes * (distinct ? comm->size : 1));
    for (int rank = 0; rank < comm->size; ++rank) {
      launch.send(*comm, operation, rank, message.in(in, distinct ? rank : 0), message.bytes);
    }
  };
}

Step to_one(ncclComm_t comm, Operation operation, int peer, const void* in, Message message) {
  return [=](Launch& launch) {
    launch.reads(in, message.bytes);
    launch.send(*comm, operation, peer, message.in(in), message.bytes);
  };
}

Step from_all(ncclComm_t comm, Operation operation, void* out, Message message) {
  return [=](Launch& launch) {
    launch.writes(out, message.bytes * comm->size);
    for (int rank = 0; rank < comm->size; ++rank) {
      launch.receive(*comm, operation, rank, message.in(out, rank), message.bytes);
    }
  };
}

Step from_one(ncclComm_t comm, Operation operation, int peer, void* out, Message message) {
  return [=](Launch& launch) {
    launch.writes(out, message.bytes);
    launch.receive(*comm, operation, peer, message.in(out), message.bytes);
  };
}

Step reduced(ncclComm_t comm, Operation operation, void* out, size_t count, ncclDataType_t type,
             ncclRedOp_t op) {
  return [=](Launch& launch) {
    const Message message(count, type);
    std::vector<char> term(message.moves ? message.bytes : 0);
    launch.writes(out, message.bytes);
    launch.receive(*comm, operation, 0, message.in(out), message.bytes);
    for (int rank = 1; rank < comm->size; ++rank) {
      launch.receive(*comm, operation, rank, message.in(term.data()), message.bytes);
      const int divisor = op == ncclAvg && rank == comm->size - 1 ? comm->size : 1;
      fold(out, term.data(), term.size() / width(type), type, op, divisor);
    }
  };
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  uint64_t number;
  if (getrandom(&number, sizeof(number), 0) < 0) return ncclSystemError;
  *id = {};
  snprintf(id->internal, sizeof(id->internal), "%" PRIx64, number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (size > kMaxPeers) fail("expected at most %d ranks, got %d", kMaxPeers, size);
  *comm = new ncclComm(id.internal, rank, size);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  struct {
    int color, key;
  } mine = {color, key}, theirs;
  for (int peer = 0; peer < comm->size; ++peer) comm->post(Operation::kSplit, peer, &mine, sizeof(mine), 0);
  int rank = 0, size = 0;
  for (int peer = 0; peer < comm->size; ++peer) {
    comm->take(Operation::kSplit, peer, &theirs, sizeof(theirs));
    if (theirs.color != color) continue;
    ++size;
    if (std::pair(theirs.key, peer) < std::pair(key, comm->rank)) ++rank;
  }
  const std::string name = comm->name + "." + std::to_string(comm->splits++) + "." + std::to_string(color);
  *part = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm(name, rank, size);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t) {
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t) {
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

// Memory

ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) {
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t, void* buffer, size_t, ncclWindow_t* window, int) {
  *window = static_cast<ncclWindow_t>(buffer);
  return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t) {
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** pointer, size_t bytes) {
  return cudaMalloc(pointer, bytes) == cudaSuccess ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclMemFree(void* pointer) {
  cudaFree(pointer);
  return ncclSuccess;
}

// Transfers

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (depth == 0) return ncclInvalidUsage;
  --depth;
  return flush();
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  emulator::count(kSendRecvCalls);
  return enqueue({__func__, stream, to_one(comm, Operation::kSendRecv, peer, in, {count, type}), nullptr});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  emulator::count(kSendRecvCalls);
  return enqueue({__func__, stream, nullptr, from_one(comm, Operation::kSendRecv, peer, out, {count, type})});
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const Message message(count, type);
  return enqueue({__func__, stream, to_all(comm, Operation::kAllGather, in, message),
                  from_all(comm, Operation::kAllGather, out, message)});
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  const Message message(count, type);
  return enqueue({__func__, stream, to_all(comm, Operation::kAllToAll, in, message, /*distinct=*/true),
                  from_all(comm, Operation::kAllToAll, out, message)});
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  emulator::count(kReductions);
  return enqueue({__func__, stream, to_all(comm, Operation::kAllReduce, in, {count, type}),
                  reduced(comm, Operation::kAllReduce, out, count, type, op)});
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  emulator::count(kReductions);
  const Message message(count, type);
  return enqueue({__func__, stream, to_all(comm, Operation::kReduceScatter, in, message, /*distinct=*/true),
                  reduced(comm, Operation::kReduceScatter, out, count, type, op)});
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  emulator::count(kReductions);
  return enqueue({__func__, stream, to_one(comm, Operation::kReduce, root, in, {count, type}),
                  comm->rank == root ? reduced(comm, Operation::kReduce, out, count, type, op) : nullptr});
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const Message message(count, type);
  const bool is_root = comm->rank == root;
  const auto receives = [=](Launch& launch) {
    if (!is_root || in != out) launch.writes(out, message.bytes);  // in place, the root only reads
    launch.receive(*comm, Operation::kBroadcast, root, message.in(out), message.bytes);
  };
  return enqueue(
      {__func__, stream, is_root ? to_all(comm, Operation::kBroadcast, in, message) : nullptr, receives});
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// Newer NCCLs take tuning hints with each collective. They change nothing here.
#ifdef NCCL_COLLCONFIG_INITIALIZER

ncclResult_t ncclAllGatherConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAllGather(in, out, count, type, comm, stream);
}

ncclResult_t ncclAlltoAllConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                                cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAlltoAll(in, out, count, type, comm, stream);
}

ncclResult_t ncclAllReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAllReduce(in, out, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatterConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                     ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                     const ncclCollConfig_t*) {
  return ncclReduceScatter(in, out, count, type, op, comm, stream);
}

ncclResult_t ncclReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                              int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclReduce(in, out, count, type, op, root, comm, stream);
}

ncclResult_t ncclBroadcastConfig(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclBroadcast(in, out, count, type, root, comm, stream);
}

#endif

}  // extern "C"
