// NCCL and Gloo need their calls in opposite orders. A backend that coalesces (NCCL) runs each group's work
// in order on one stream, so a window's sends and receives must be issued together, and no receive may be
// issued early. A backend that does not (Gloo) moves data only once the receive is posted, so receives are
// posted as soon as their window is added.
#include "transport/c10d_transport.h"

#include <ATen/record_function.h>
#include <torch/headeronly/version.h>

#include <deque>

#include "kernels/allocate.h"
#include "transport/peer_memory.h"

#define FUSEDTP_RENAMED_COLLECTIVES (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14)

namespace fusedtp {
namespace {

using Backend = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;

// Gloo matches sends and receives by tag. Each exchange takes its own tag, far above the small ones that
// applications use.
constexpr int kFirstTag = 1 << 29;
constexpr int kTagCount = 1 << 20;

constexpr size_t kSmallBytes = 128 << 10;

std::vector<Message> cut_into_runs(const std::vector<Message>& messages) {
  std::vector<Message> runs;
  for (const auto& [peer, data] : messages) {
    if (travels_in_runs(data)) {
      for (int64_t i = 0; i < data.size(0); ++i) runs.push_back({peer, data.select(0, i)});
    } else if (data.numel() > 0) {
      runs.push_back({peer, data});
    }
  }
  return runs;
}

// Returns a flat alias of a contiguous tensor that does not own its memory, to be passed to NCCL. The backend
// of torch 2.11 to 2.14 calls recordStream on what it sends and receives, which keeps a freed block from
// reuse until the GPU has caught up with the host. The alias avoids that. It is safe because the exchange
// holds the real tensor until the caller's stream has waited for the transfer.
at::Tensor borrowed(const at::Tensor& dense, caffe2::TypeMeta dtype) {
  const c10::Storage& owner = dense.storage();
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner.nbytes(),
                       c10::DataPtr(const_cast<void*>(owner.data()), dense.device()));
  at::Tensor flat = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(dense.options().computeDispatchKey()), dtype);
  const int64_t each = dense.element_size() / dtype.itemsize();
  flat.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef{dense.numel() * each}, {1},
                                                    dense.storage_offset() * each);
  return flat;
}

// Data that is moved but not summed is passed as bytes. NCCL does not support some dtypes, and would throw in
// the middle of a window.
at::Tensor borrowed_bytes(const at::Tensor& dense) {
  return borrowed(dense, caffe2::TypeMeta::Make<uint8_t>());
}

// Whether to run one collective for each sample of `whole`, [ranks, samples, ...], instead of packing it.
bool goes_by_sample(const at::Tensor& whole) {
  return travels_in_runs(whole.select(0, 0)) && whole.select(1, 0).is_contiguous();
}

class C10dExchange final : public Exchange {
 public:
  C10dExchange(Transport& transport, Backend backend, int tag)
      : transport_(transport), backend_(std::move(backend)), tag_(tag) {}

  ~C10dExchange() override {
    if (finished_) return;
    Transport::mark_broken();
    // NCCL may still write to the windows' buffers, so they are leaked, and the allocator never reuses them.
    if (coalesces()) new std::deque<State>(std::move(windows_));
  }

  size_t add(Window window) override {
    const size_t index = declare(std::move(window));
    if (!coalesces()) issue_receives(windows_[index]);
    return index;
  }

  // On Gloo, a small window issues its sends before its receives. Posting a receive makes the peer answer
  // while this thread is in its next Gloo call. Gloo's own thread then spins on the lock that this call
  // holds, for a whole time slice if it has taken this thread's core. Sending first avoids that, but the peer
  // then learns of the receive only after the data, which would delay a large window.
  size_t post(Window window) override {
    const auto small = [](const Message& message) { return message.data.nbytes() <= kSmallBytes; };
    if (coalesces() || !std::all_of(window.sends.begin(), window.sends.end(), small)) {
      return Exchange::post(std::move(window));
    }
    const size_t index = declare(std::move(window));
    start(index);
    issue_receives(windows_[index]);
    return index;
  }

  void start(size_t index) override {
    RECORD_USER_SCOPE("fusedtp::send");
    State& state = windows_.at(index);
    Window& window = state.window;
    pack(window.sends);
    for (const auto& [peer, data] : window.sends) {
      if (peer != transport_.rank()) bytes_sent() += static_cast<int64_t>(data.nbytes());
    }

    if (window.pattern == Window::Pattern::kReduceScatter) return reduce_scatter(state);
    if (window.pattern == Window::Pattern::kAllReduce) return all_reduce(state);
    if (window.pattern == Window::Pattern::kAllGather) return all_gather(state);
    if (window.pattern == Window::Pattern::kAllToAll) return all_to_all(state);
    if (window.pattern == Window::Pattern::kBroadcast) return broadcast(state);
    if (!coalesces()) return issue_sends(state);
    if (window.sends.empty() && window.receives.empty()) return;

    // While coalescing, send() and recv() return placeholders. Only the Work of endCoalescing() is real.
    State borrowed = {{window.sends, window.receives}, {}, {}, {}};
    for (auto* messages : {&borrowed.window.sends, &borrowed.window.receives}) {
      for (Message& message : *messages) message.data = borrowed_bytes(message.data);
    }
    backend_->startCoalescing();
    issue_sends(borrowed);
    issue_receives(borrowed);
    state.arriving = {backend_->endCoalescing()};
  }

  void wait(size_t index) override {
    State& state = windows_.at(index);
    if (state.arriving.empty()) return;
    RECORD_USER_SCOPE("fusedtp::wait");
    wait_once(state.arriving);
    for (auto& [destination, packed] : state.unpack) destination.copy_(packed);
    state.unpack.clear();
    state.window.receives.clear();
    if (coalesces()) state.window = {};  // the coalesced Work covered the sends too
  }

  void retire(size_t index) override {
    wait(index);
    wait_once(windows_[index].leaving);
    windows_[index] = {};
  }

  void finish() override {
    for (size_t index = 0; index < windows_.size(); ++index) retire(index);
    transport_.registered.take_back(this);
    finished_ = true;
  }

 private:
  struct State {
    Window window;  // keeps every buffer alive until its transfer has been waited for
    // Pairs of a caller's receive buffer and the contiguous buffer that receives in its place.
    std::vector<std::pair<at::Tensor, at::Tensor>> unpack;
    std::vector<Work> arriving, leaving;
    bool in_registered_buffer = false;
  };

  bool coalesces() const { return transport_.facts().collectives; }

  // Waits for the works and forgets them. Gloo's sends and receives ignore the group's set_timeout(), so the
  // timeout is passed here. NCCL gets none, since a wait with a timeout would block the host.
  void wait_once(std::vector<Work>& works) {
    for (const Work& work : works) {
      if (work) work->wait(coalesces() ? kNoTimeout : transport_.timeout());
    }
    works.clear();  // a second wait on a Gloo transfer would block
  }

  // Borrows a tensor like `whole` from the registered buffer, or returns an undefined one. Nothing is
  // borrowed during CUDA graph capture, since a replay would use the buffer while another exchange may hold
  // it.
  at::Tensor registered_like(const at::Tensor& whole) {
    return transport_.registered.exists() && !peer::capturing() ? transport_.registered.lend(whole, this)
                                                                : at::Tensor();
  }

  size_t declare(Window window) {
    State& state = windows_.emplace_back();
    const bool in_runs =
        window.pattern == Window::Pattern::kAllToAll && travels_in_runs(window.sends[0].data);
    if (!coalesces() || in_runs) window.pattern = Window::Pattern::kDirect;
    if (window.pattern == Window::Pattern::kDirect) {
      window.sends = cut_into_runs(window.sends);
      window.receives = cut_into_runs(window.receives);
    }
    const auto make_dense = [&](at::Tensor& buffer) {
      if (buffer.is_contiguous()) return;
      const at::Tensor packed = allocate(buffer.sizes(), buffer.options());
      state.unpack.emplace_back(std::exchange(buffer, packed), packed);
    };
    if (window.pattern != Window::Pattern::kAllGather) {
      for (Message& message : window.receives) make_dense(message.data);
    } else if (const at::Tensor staged = registered_like(window.whole); staged.defined()) {
      state.in_registered_buffer = true;
      state.unpack.emplace_back(std::exchange(window.whole, staged), staged);
    } else if (!goes_by_sample(window.whole)) {
      make_dense(window.whole);
    }
    state.window = std::move(window);
    return windows_.size() - 1;
  }

  void issue_sends(State& state) {
    for (const auto& [peer, data] : state.window.sends) {
      std::vector<at::Tensor> one = {data};
      state.leaving.push_back(backend_->send(one, static_cast<int>(peer), tag_));
    }
  }

  void issue_receives(State& state) {
    for (const auto& [peer, data] : state.window.receives) {
      std::vector<at::Tensor> one = {data};
      state.arriving.push_back(backend_->recv(one, static_cast<int>(peer), tag_));
    }
  }

  // Runs one all-gather, or one for each sample if the ranks' parts interleave in the result. Before torch
  // 2.15, the all-gathers of all samples are one launch.
  void all_gather(State& state) {
    const at::Tensor& whole = state.window.whole;
    at::Tensor part = state.window.sends[0].data;
    if (part.numel() == 0) return;
    // Copy engines can read only the registered buffer, so the input is copied there and gathered in place.
    if (state.in_registered_buffer) part = whole.select(0, transport_.rank()).copy_(part);
    if (whole.is_contiguous()) {
      at::Tensor output = borrowed_bytes(whole), input = borrowed_bytes(part);
#if FUSEDTP_RENAMED_COLLECTIVES
      state.arriving = {backend_->all_gather_single(output, input)};
#else
      state.arriving = {backend_->_allgather_base(output, input)};
#endif
      return;
    }
    std::vector<at::Tensor> outputs, inputs;
    for (int64_t sample = 0; sample < part.size(0); ++sample) {
      outputs.push_back(borrowed_bytes(whole.select(1, sample)));
      inputs.push_back(borrowed_bytes(part.select(0, sample)));
    }
#if FUSEDTP_RENAMED_COLLECTIVES
    state.arriving = {backend_->all_gather_single_coalesced(outputs, inputs)};
#else
    state.arriving = {backend_->allgather_into_tensor_coalesced(outputs, inputs)};
#endif
  }

  // Runs one reduce-scatter, or one for each sample if the ranks' parts interleave in the input.
  void reduce_scatter(State& state) {
    at::Tensor &whole = state.window.whole, &sum = state.window.sum;
    bytes_sent() += static_cast<int64_t>(whole.nbytes() - sum.nbytes());
    if (!goes_by_sample(whole)) whole = whole.contiguous();
    if (whole.is_contiguous()) {
      at::Tensor output = borrowed(sum, sum.dtype()), input = borrowed(whole, sum.dtype());
#if FUSEDTP_RENAMED_COLLECTIVES
      state.arriving = {backend_->reduce_scatter_single(output, input)};
#else
      state.arriving = {backend_->_reduce_scatter_base(output, input)};
#endif
      return;
    }
    std::vector<at::Tensor> outputs, inputs;
    for (int64_t sample = 0; sample < sum.size(0); ++sample) {
      outputs.push_back(borrowed(sum.select(0, sample), sum.dtype()));
      inputs.push_back(borrowed(whole.select(1, sample), sum.dtype()));
    }
#if FUSEDTP_RENAMED_COLLECTIVES
    state.arriving = {backend_->reduce_scatter_single_coalesced(outputs, inputs)};
#else
    state.arriving = {backend_->reduce_scatter_tensor_coalesced(outputs, inputs)};
#endif
  }

  void all_reduce(State& state) {
    const at::Tensor& sum = state.window.sum;
    bytes_sent() += 2 * static_cast<int64_t>(sum.nbytes()) * (transport_.size() - 1) / transport_.size();
    std::vector<at::Tensor> one = {borrowed(sum, sum.dtype())};
    state.arriving = {backend_->allreduce(one)};
  }

  // Moves the same data as coalesced sends and receives would, but costs the host only one call.
  void all_to_all(State& state) {
    const Window& window = state.window;
    if (window.sends[0].data.numel() == 0) return;
    const at::Tensor nothing = borrowed_bytes(window.sends[0].data).narrow(0, 0, 0);
    std::vector<at::Tensor> outputs(transport_.size(), nothing), inputs = outputs;
    for (const auto& [peer, data] : window.sends) inputs[peer] = borrowed_bytes(data);
    for (const auto& [peer, data] : window.receives) outputs[peer] = borrowed_bytes(data);
    state.arriving = {backend_->alltoall(outputs, inputs)};
  }

  void broadcast(State& state) {
    const bool root = state.window.receives.empty();
    const Message& message = root ? state.window.sends.front() : state.window.receives.front();
    if (message.data.numel() == 0) return;
    std::vector<at::Tensor> one = {borrowed_bytes(message.data)};
    c10d::BroadcastOptions options;
    options.rootRank = root ? transport_.rank() : message.peer;
    state.arriving = {backend_->broadcast(one, options)};
  }

  Transport& transport_;
  Backend backend_;
  int tag_;
  std::deque<State> windows_;
  bool finished_ = false;
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(Facts facts, const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::DeviceType device)
      : Transport(std::move(facts)), group_(group), device_(device) {}

  std::chrono::milliseconds timeout() const override { return backend()->getBackendOptions()->timeout; }

 private:
  Backend backend() const {
    const auto group = group_.lock();
    TORCH_CHECK(group, "fusedtp: the process group was destroyed");
    return group->getBackend(device_);
  }

  std::unique_ptr<Exchange> open_exchange(int64_t) override {
    opened_ = (opened_ + 1) % kTagCount;
    return std::make_unique<C10dExchange>(*this, backend(), kFirstTag + opened_);
  }

  // This points to the group and not to its backend. Even a weak pointer would delay the backend's
  // destructor, so its threads would outlive destroy_process_group(), and could abort the process as Python
  // exits.
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  c10::DeviceType device_;
  int opened_ = 0;
};

}  // namespace

std::shared_ptr<Transport> make_c10d_transport(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                               c10::Device device) {
  const c10::DeviceGuard guard(device);
  const Backend backend = group->getBackend(device.type());
  const bool coalesces = backend->supportsCoalescing();
  TORCH_CHECK_VALUE(coalesces || device.is_cpu(), "fusedtp: expected an NCCL group for tensors on ", device,
                    ", got backend '", backend->getBackendName(), "'");
  return std::make_shared<C10dTransport>(
      Transport::Facts{backend->getBackendName(), group->getRank(), group->getSize(), coalesces, !coalesces},
      group, device.type());
}

}  // namespace fusedtp
