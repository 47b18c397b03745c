// A c10d backend for ranks that are threads. It is as unforgiving as NCCL is allowed to be:
//   - each rank has one queue across all groups, and only the work at its head makes progress;
//   - messages match by order, tags are ignored, and sizes and dtypes must be equal;
//   - a send does not end until its receive is at the head of the peer's queue;
//   - a receive buffer holds NaN until wait(), and a send buffer must stay unchanged until then.
// It has no reductions, which would round in the backend. It logs each rank's calls and GEMMs, in order.
#include <ATen/record_function.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/headeronly/version.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <condition_variable>
#include <deque>

namespace {

struct Transfer {
  bool sending;
  std::string group;
  int peer;  // a global rank
  at::Tensor buffer, payload;
  bool matched = false;
};

struct Job {
  std::vector<Transfer> transfers;
  bool waited = false;

  bool done() const {
    return std::all_of(transfers.begin(), transfers.end(), [](const Transfer& t) { return t.matched; });
  }
};

struct Rank {
  std::deque<std::shared_ptr<Job>> queue;
  std::shared_ptr<Job> awaited;
  std::vector<std::pair<std::string, int64_t>> log;
  int unwaited = 0;
  bool left = false;
};

std::mutex world_mutex;
std::condition_variable changed;
std::vector<Rank> ranks;
std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> groups;
std::string failure;
thread_local int this_rank = -1;

at::Tensor bytes_of(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), {static_cast<int64_t>(tensor.nbytes())}, at::kByte);
}

Transfer* first_open(Job& job, bool sending, const std::string& group, int peer) {
  for (Transfer& t : job.transfers) {
    if (!t.matched && t.sending == sending && t.group == group && t.peer == peer) return &t;
  }
  return nullptr;
}

// Pairs sends with receives wherever it can. If every rank then waits or has left, that is a deadlock.
void make_progress() {
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      auto& queue = ranks[rank].queue;
      for (; !queue.empty() && queue.front()->done(); moved = true) queue.pop_front();
      if (queue.empty()) continue;
      for (Transfer& send : queue.front()->transfers) {
        if (!send.sending || send.matched || ranks[send.peer].queue.empty()) continue;
        Transfer* receive = first_open(*ranks[send.peer].queue.front(), false, send.group, rank);
        if (!receive) continue;
        if (receive->buffer.numel() != send.buffer.numel() ||
            receive->buffer.dtype() != send.buffer.dtype()) {
          failure = c10::str("mismatch: rank ", rank, " sent ", send.buffer.sizes(), " into ",
                             receive->buffer.sizes());
        }
        receive->payload = send.payload;
        receive->matched = send.matched = moved = true;
      }
    }
  }
  const auto stuck = [](const Rank& rank) { return rank.left || (rank.awaited && !rank.awaited->done()); };
  if (failure.empty() && std::all_of(ranks.begin(), ranks.end(), stuck)) failure = "deadlock";
  changed.notify_all();
}

class StrictWork : public c10d::Work {
 public:
  explicit StrictWork(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  bool wait(std::chrono::milliseconds) override {
    std::unique_lock lock(world_mutex);
    Rank& rank = ranks[this_rank];
    TORCH_CHECK(!std::exchange(job_->waited, true), "strict: waited twice");
    rank.awaited = job_;
    make_progress();
    changed.wait(lock, [&] { return job_->done() || !failure.empty(); });
    TORCH_CHECK(failure.empty(), "strict: ", failure);
    rank.awaited.reset();
    --rank.unwaited;
    int64_t received = 0;
    for (const Transfer& t : job_->transfers) {
      TORCH_CHECK(!t.sending || at::equal(bytes_of(t.buffer), t.payload),
                  "strict: a send buffer changed in flight");
      if (!t.sending) received += bytes_of(t.buffer).copy_(t.payload).numel();
    }
    job_->transfers.clear();
    rank.log.emplace_back("wait", received);
    return true;
  }

 private:
  std::shared_ptr<Job> job_;
};

class StrictBackend : public c10d::Backend {
  using Tensors = std::vector<at::Tensor>;
  using WorkPointer = c10::intrusive_ptr<c10d::Work>;

 public:
  StrictBackend(std::string group, std::vector<int> members, int rank)
      : Backend(rank, members.size()), group_(std::move(group)), members_(std::move(members)) {}

  const std::string getBackendName() const override { return "strict"; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override {
    TORCH_CHECK(!window_, "strict: nested window");
    window_.emplace();
  }
  WorkPointer endCoalescing() override { return enqueue(*std::exchange(window_, std::nullopt), "window"); }
  WorkPointer send(Tensors& tensors, int peer, int) override {
    return single(transfer(true, peer, tensors[0]));
  }
  WorkPointer recv(Tensors& tensors, int peer, int) override {
    return single(transfer(false, peer, tensors[0]));
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && (rank_ == options.rootRank || peer == options.rootRank)) {
        transfers.push_back(transfer(rank_ == options.rootRank, peer, tensors[0], "/broadcast"));
      }
    }
    return enqueue(transfers, "broadcast");
  }

#if TORCH_VERSION_MINOR >= 14
  WorkPointer all_gather_single(at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions&) override {
    return all_gather({out}, {in});
  }
  WorkPointer all_gather_single_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::AllgatherOptions&) override {
    return all_gather(outs, ins);
  }
#else
  WorkPointer _allgather_base(at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions&) override {
    return all_gather({out}, {in});
  }
  WorkPointer allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                              const c10d::AllgatherOptions&) override {
    return all_gather(outs, ins);
  }
#endif

  WorkPointer alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions&) override {
    TORCH_CHECK(std::ssize(outs) == size_ && std::ssize(ins) == size_, "strict: all-to-all sizes");
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ && ins[peer].numel() + outs[peer].numel() == 0) continue;
      transfers.push_back(transfer(true, peer, ins[peer], "/all-to-all"));
      transfers.push_back(transfer(false, peer, outs[peer], "/all-to-all"));
    }
    return enqueue(transfers, "all_to_all");
  }

 private:
  WorkPointer all_gather(const Tensors& outs, const Tensors& ins) {
    std::vector<Transfer> transfers;
    for (size_t i = 0; i < outs.size(); ++i) {
      TORCH_CHECK(outs[i].numel() == size_ * ins[i].numel(), "strict: all-gather sizes");
      for (int peer = 0; peer < size_; ++peer) {
        const at::Tensor slot = outs[i].view({size_, -1})[peer];
        if (slot.data_ptr() == ins[i].data_ptr() && peer == rank_) continue;
        transfers.push_back(transfer(true, peer, ins[i], "/gather"));
        transfers.push_back(transfer(false, peer, slot, "/gather"));
      }
    }
    return enqueue(transfers, "all_gather");
  }

  Transfer transfer(bool sending, int peer, const at::Tensor& buffer, const char* kind = "") {
    TORCH_CHECK(buffer.is_contiguous() && buffer.numel() > 0,
                "strict: expected a contiguous tensor with elements");
    if (!sending) bytes_of(buffer).fill_(0xff);  // NaN in every floating-point type
    return {sending, group_ + kind, members_.at(peer), buffer,
            sending ? bytes_of(buffer).clone() : at::Tensor()};
  }

  WorkPointer single(Transfer one) {
    if (!window_) return enqueue({std::move(one)}, "single");
    window_->push_back(std::move(one));
    return nullptr;
  }

  WorkPointer enqueue(std::vector<Transfer> transfers, const char* kind) {
    TORCH_CHECK(!window_, "strict: a collective inside a window");
    if (transfers.empty()) return nullptr;
    const std::lock_guard lock(world_mutex);
    Rank& rank = ranks[this_rank];
    rank.queue.push_back(std::make_shared<Job>(Job{std::move(transfers)}));
    rank.log.emplace_back(kind, 0);
    ++rank.unwaited;
    return c10::make_intrusive<StrictWork>(rank.queue.back());
  }

  std::string group_;
  std::vector<int> members_;
  std::optional<std::vector<Transfer>> window_;
};

// Logs the rows of each GEMM.
std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  const std::string name = call.name();
  const bool adds = name == "aten::addmm" || name == "aten::addmm_";
  if (adds || name == "aten::mm")
    ranks[this_rank].log.emplace_back("gemm", call.inputs()[adds].toTensor().size(0));
  return nullptr;
}

}  // namespace

PYBIND11_MODULE(strict_backend, module) {
  module.def("reset", [](int size) {
    groups.clear();
    ranks.assign(size, {});
    failure.clear();
  });
  // Registers "<name>/<global rank>" for each member.
  module.def("make_group", [](const std::string& name, const std::vector<int>& members) {
    const auto store = c10::make_intrusive<c10d::HashStore>();
    for (int rank = 0; rank < std::ssize(members); ++rank) {
      groups.push_back(c10::make_intrusive<c10d::ProcessGroup>(store, rank, members.size()));
      groups.back()->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::CUSTOM,
                                c10::make_intrusive<StrictBackend>(name, members, rank));
      groups.back()->setDefaultBackend(c10d::ProcessGroup::BackendType::CUSTOM);
      groups.back()->setGroupName(c10::str(name, "/", members[rank]));
      c10d::register_process_group(groups.back()->getGroupName(), groups.back());
    }
  });
  module.def("enter", [](int rank) {
    this_rank = rank;
    at::addThreadLocalCallback(at::RecordFunctionCallback(observe).needsInputs(true));
  });
  // Returns the number of transfers that this rank never waited for.
  module.def("leave", [] {
    const pybind11::gil_scoped_release release;  // freeing a tensor under the mutex may take the GIL
    const std::lock_guard lock(world_mutex);
    ranks[this_rank].left = true;
    if (!std::all_of(ranks.begin(), ranks.end(), [](const Rank& rank) { return rank.left; })) make_progress();
    return ranks[this_rank].unwaited;
  });
  module.def("take_log", [] { return std::exchange(ranks[this_rank].log, {}); });
}
