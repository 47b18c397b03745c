#include "runtime/mailboxes.h"

#include <unistd.h>

#include <cstdio>

#include "runtime/process.h"

namespace emulator::nccl {
namespace {

struct Label {
  Operation operation;
  size_t bytes;
  double ready;
};

const char* name_of(Operation operation) {
  constexpr const char* kNames[] = {"send/recv",         "ncclAlltoAll", "ncclAllGather", "ncclAllReduce",
                                    "ncclReduceScatter", "ncclReduce",   "ncclBroadcast", "ncclCommSplit"};
  return kNames[static_cast<int>(operation)];
}

}  // namespace

void Mailboxes::post(Operation operation, int to, const void* data, size_t bytes, double ready) {
  const std::string file = path(operation, rank, to, queue(operation, to).posted++), draft = file + "~";
  const Label label = {operation, bytes, ready};
  FILE* out = fopen(draft.c_str(), "w");
  const bool written = out && fwrite(&label, sizeof(label), 1, out) &&
                       (!data || !bytes || fwrite(data, bytes, 1, out)) && fclose(out) == 0;
  if (!written || rename(draft.c_str(), file.c_str())) fail("cannot write %s: %m", draft.c_str());
}

double Mailboxes::take(Operation operation, int from, void* data, size_t bytes) {
  const std::string file = path(operation, from, rank, queue(operation, from).taken++);
  await([&] { return access(file.c_str(), F_OK) == 0; }, name_of(operation));
  FILE* in = fopen(file.c_str(), "r");
  Label label;
  if (!in || !fread(&label, sizeof(label), 1, in)) fail("cannot read %s: %m", file.c_str());
  if (label.operation != operation || label.bytes != bytes) {
    fail("rank %d is in %s of %zu bytes, and rank %d in %s of %zu", rank, name_of(operation), bytes, from,
         name_of(label.operation), label.bytes);
  }
  if (data && bytes && !fread(data, bytes, 1, in)) fail("cannot read %s: %m", file.c_str());
  fclose(in);
  unlink(file.c_str());
  return label.ready;
}

Mailboxes::Queue& Mailboxes::queue(Operation operation, int peer) {
  if (peer < 0 || peer >= size) fail("%s names rank %d of %d", name_of(operation), peer, size);
  return operation == Operation::kSendRecv ? peers_[peer].singles : peers_[peer].collectives;
}

std::string Mailboxes::path(Operation operation, int from, int to, int64_t number) const {
  return mail_path(name + (operation == Operation::kSendRecv ? "-p-" : "-c-") + std::to_string(from) + "-" +
                   std::to_string(to) + "-" + std::to_string(number));
}

}  // namespace emulator::nccl
