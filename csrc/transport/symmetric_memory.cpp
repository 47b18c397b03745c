// Peer memory on GPUs, built on torch's symmetric memory. Copy engines move the data and stream operations
// write the flags, so neither needs a multiprocessor while a persistent GEMM holds them all.
//
// A wait for a peer is a kernel, because a kernel can time out and a stream's wait cannot. It runs on the
// caller's stream, so it is never queued behind a persistent GEMM of its own exchange. A stream's wait is
// used only for a counter that a kernel on this GPU raises, and only after that kernel has been launched.
#include "transport/peer_memory.h"

#include "kernels/cuda_launch.h"

#ifdef FUSEDTP_CUDA

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <cuda.h>

#include <torch/headeronly/version.h>
#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/symm_mem/SymmetricMemory.hpp>

#include "kernels/fused_gemm.h"

namespace fusedtp::peer {
namespace {

namespace symmetric = c10d::symmetric_memory;

std::shared_ptr<c10::Event> now_on(c10::Stream stream) {
  auto event = std::make_shared<c10::Event>(c10::kCUDA);
  event->record(stream);
  return event;
}

void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
#else
  C10_CUDA_CHECK(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr));
#endif
  TORCH_CHECK(function, "fusedtp: the driver has no ", name);
  return function;
}

// Queues waits for values and writes of values on a stream, in the given order, with one driver call for each
// batch.
void operate_on_memory(c10::Stream stream, std::vector<CUstreamBatchMemOpParams> operations) {
  constexpr size_t kMostInBatch = 255;
  static const auto batch =
      reinterpret_cast<CUresult (*)(CUstream, unsigned, CUstreamBatchMemOpParams*, unsigned)>(
          driver_function("cuStreamBatchMemOp"));
  for (size_t first = 0; first < operations.size(); first += kMostInBatch) {
    const CUresult status = batch(c10::cuda::CUDAStream(stream).stream(),
                                  std::min(operations.size() - first, kMostInBatch), &operations[first], 0);
    TORCH_CHECK(status == CUDA_SUCCESS, "fusedtp: cuStreamBatchMemOp failed with error ",
                static_cast<int>(status));
  }
}

CUstreamBatchMemOpParams waiting_for(const uint32_t* counter, uint32_t value) {
  CUstreamBatchMemOpParams wait = {};
  wait.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  wait.waitValue.address = reinterpret_cast<CUdeviceptr>(counter);
  wait.waitValue.value = value;
  wait.waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ;  // this comparison is right even after the counter wraps
  return wait;
}

// The default flags put a fence before the write, so whoever sees it also sees the stream's earlier work.
CUstreamBatchMemOpParams writing(void* flag, uint32_t value) {
  CUstreamBatchMemOpParams write = {};
  write.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
  write.writeValue.address = reinterpret_cast<CUdeviceptr>(flag);
  write.writeValue.value = value;
  write.writeValue.flags = CU_STREAM_WRITE_VALUE_DEFAULT;
  return write;
}

// Whether another rank of the group is on this GPU. Collective.
bool shares_its_gpu(Transport& setup, c10::Device device) {
  std::string bus(32, 0);
  C10_CUDA_CHECK(cudaDeviceGetPCIBusId(bus.data(), bus.size(), device.index()));
  return std::ranges::count(setup.share(bus, device), bus) > 1;
}

// The side streams of one device. All groups share them, because torch's pool of streams is small, and NCCL's
// streams come from it too.
struct Engine {
  // The first two streams send, to alternate peers, so that the link stays busy while one of them sets up a
  // copy or writes a flag. The third makes local copies and releases buffers, so that no send queues behind
  // those.
  std::array<c10::Stream, 3> streams;
  std::mutex mutex = {};
  std::shared_ptr<c10::Event> last_exchange = {};
};

Engine& engine_of(c10::Device device) {
  static std::mutex mutex;
  static std::map<c10::DeviceIndex, Engine*> engines;  // never destroyed: CUDA may be gone by then
  const std::lock_guard lock(mutex);
  Engine*& engine = engines[device.index()];
  const auto stream = [&] {
    return c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index()).unwrap();
  };
  if (!engine) engine = new Engine{{stream(), stream(), stream()}};
  return *engine;
}

// Throws on every rank if a rendezvous would hang. Before 2.16, torch identifies a rendezvous by the number
// of earlier ones in the process and by the group's name, and either can differ between ranks.
void check_in_step([[maybe_unused]] Transport& setup, [[maybe_unused]] const std::string& group,
                   [[maybe_unused]] c10::Device device) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 16
  static std::atomic<int64_t> made = 0;
  std::string key = c10::str(made.load(), "/", group);
  key.resize(128);
  const std::vector<std::string> keys = setup.share(key, device);
  const bool alike = std::count(keys.begin(), keys.end(), key) == std::ssize(keys);
  agree_on_success(
      setup,
      alike ? "" : "its ranks have been in different groups, for which symmetric memory needs torch 2.16",
      device);
  ++made;
#endif
}

class SymmetricMemory final : public Memory {
 public:
  SymmetricMemory(Transport& setup, const std::string& group, c10::Device device, int64_t bytes)
      : rank_(setup.rank()), ranks_(setup.size()), engine_(engine_of(device)) {
    const auto together = [&](const auto& step) {
      std::string problem;
      try {
        step();
      } catch (const c10::Error& error) {
        problem =
            c10::str("no symmetric memory (the GPUs need peer access): ", error.what_without_backtrace());
      } catch (const std::exception& error) {
        problem = c10::str("no symmetric memory: ", error.what());
      }
      // Agreeing also synchronises every rank's stream. So all flags are zero before any is raised, and the
      // buffer that this one replaces is idle.
      agree_on_success(setup, problem, device);
    };
    for (c10::Stream stream : engine_.streams) now_on(stream)->block(current());
    check_in_step(setup, group, device);
    const int64_t flag_bytes = data_offset(setup.size());
    together([&] {
      allocation_ = symmetric::empty_strided_p2p({bytes}, {1}, at::kByte, device, std::nullopt, std::nullopt);
      allocation_.narrow(0, 0, flag_bytes).zero_();
    });
    const bool shared = shares_its_gpu(setup, allocation_.device());
    together([&] {
      handle_ = symmetric::rendezvous(allocation_, group);
      TORCH_CHECK(handle_, "the rendezvous gave nothing");
      for (int rank = 0; rank < setup.size(); ++rank)
        buffers_.push_back(handle_->get_buffer(rank, {bytes}, at::kByte, 0));
      // Load the wait kernel and the fused GEMM here. A kernel's first launch may wait for the device to go
      // idle, which never happens while another kernel waits for a peer.
      await(Flag::kReady, {{rank_, 0}});
      load_fused_gemm(allocation_.device(), shared);
    });
  }

  const at::Tensor& bytes(int64_t rank) const override { return buffers_[rank]; }

  // Makes exchanges run in the order they were issued, even on different streams. Otherwise two ranks could
  // each fill their GPU with a different fused GEMM, and each would block the sends that the other's GEMM is
  // waiting for.
  void begin_exchange() override {
    const std::lock_guard lock(engine_.mutex);
    if (engine_.last_exchange) engine_.last_exchange->block(current());
  }

  void end_exchange() override {
    const std::lock_guard lock(engine_.mutex);
    engine_.last_exchange = now_on(current());
  }

  Join beside(int64_t peer, const std::function<void()>& work) override {
    now_on(current())->block(stream_for(peer));
    return run_on(stream_for(peer), work);
  }

  uint32_t* counters() override {
    before_counting_ = now_on(current());
    return first_counter();
  }

  Join when_counted(int64_t counter, uint32_t growth, int64_t peer,
                    const std::function<void()>& work) override {
    before_counting_->block(stream_for(peer));
    operate_on_memory(stream_for(peer),
                      {waiting_for(first_counter() + counter, counted_.at(counter) += growth)});
    return run_on(stream_for(peer), work);
  }

  void raise(Flag flag, const std::vector<Signal>& signals) override {
    std::vector<CUstreamBatchMemOpParams> writes;
    for (const auto& [peer, value] : signals)
      writes.push_back(
          writing(static_cast<char*>(buffers_[peer].mutable_data_ptr()) + flag_offset(flag, rank_), value));
    operate_on_memory(current(), std::move(writes));
  }

  void await(Flag flag, const std::vector<Signal>& signals) override {
    const auto* flags = static_cast<const uint32_t*>(allocation_.const_data_ptr());
    cuda::AwaitFlags all = {{}, 0, timeout.count()};
    for (const Signal& signal : signals) {
      all.waits[all.count++] = {flags + flag_offset(flag, signal.peer) / 4, signal.value,
                                static_cast<int>(signal.peer)};
      if (all.count < cuda::kMaxFlags && &signal != &signals.back()) continue;
      FUSEDTP_LAUNCH(allocation_, await_flags, all);
      all.count = 0;
    }
  }

 private:
  c10::Stream current() const { return c10::cuda::getCurrentCUDAStream(engine_.streams[0].device_index()); }

  c10::Stream stream_for(int64_t peer) const {
    return engine_.streams[peer == rank_ ? 2 : (peer - rank_ + ranks_) % ranks_ % 2];
  }

  Join run_on(c10::Stream stream, const std::function<void()>& work) {
    const c10::StreamGuard guard(stream);
    work();
    return [this, done = now_on(stream)] { done->block(current()); };
  }

  uint32_t* first_counter() const {
    return static_cast<uint32_t*>(allocation_.mutable_data_ptr()) + counters_offset(ranks_) / 4;
  }

  int64_t rank_, ranks_;
  Engine& engine_;
  at::Tensor allocation_;
  c10::intrusive_ptr<symmetric::SymmetricMemory> handle_;
  std::vector<at::Tensor> buffers_;
  std::array<uint32_t, kCounters> counted_ = {};  // each counter's value once all launched kernels have ended
  std::shared_ptr<c10::Event> before_counting_;
};

}  // namespace

std::unique_ptr<Memory> make_symmetric_memory(Transport& setup, const std::string& group, c10::Device device,
                                              int64_t bytes) {
  return std::make_unique<SymmetricMemory>(setup, group, device, bytes);
}

std::string foreign_backend(c10::Device device) {
  const std::string backend = symmetric::get_backend(device).value_or("none");
  return backend == "CUDA" ? "" : "expected torch's symmetric memory to use its CUDA backend, got " + backend;
}

bool capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace fusedtp::peer

#else

namespace fusedtp::peer {

std::unique_ptr<Memory> make_symmetric_memory(Transport&, const std::string&, c10::Device device, int64_t) {
  refuse_device(at::empty({0}, device));
}

std::string foreign_backend(c10::Device) {
  return "this build has no CUDA";
}

bool capturing() {
  return false;
}

}  // namespace fusedtp::peer

#endif
