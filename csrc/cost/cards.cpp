#include "cost/cards.h"

#ifdef FUSEDTP_CUDA
#include <c10/cuda/CUDAException.h>
#endif

#include <cmath>
#include <cstdlib>

namespace fusedtp {
namespace {

struct Card {
  // A substring of the device's name. The name implies the link too: the PCIe and NVL boards of these GPUs
  // have other names, and so count as unknown.
  std::string_view name;
  double half_flops, single_flops, memory;
  double copy_engines;  // bytes a second to peers
  NodeFits nccl;
};

// The half-precision rates are those of large GEMMs in NVIDIA's timings (see nccl_fits.h). The others are
// about 80% of the data sheets' figures.
constexpr Card kCards[] = {{"H100 80GB HBM3", 7e14, 5e13, 2.7e12, 3.4e11, kFitsOfH100s},
                           {"A100-SXM", 2.5e14, 1.6e13, 1.6e12, 2.1e11, kFitsOfA100s},
                           {"NVIDIA B200", 1.5e15, 6e13, 6.4e12, 6.5e11, kFitsOfB200s},
                           {"RTX PRO 6000", 4e14, 1e14, 1.4e12, 2.5e10, kFitsOfRtxPro6000s}};
constexpr int64_t kMostRanksMeasured = 8;

// NCCL takes 24 of an H100's 132 multiprocessors.
constexpr double kShareOfNccl = 24.0 / 132;
// The fixed cost of each copy to a peer, as torch's all-gathers on copy engines imply it (pytorch#182850).
constexpr double kCopySeconds = 1e-5;
// The host's seconds for one collective, and for one copy to a peer. A c10d collective took 122 us under the
// profiler (pytorch#138773), and we assume that the profiler triples the time. A copy to a peer is about nine
// calls into CUDA.
constexpr double kHostCollective = 4e-5, kHostCopy = 1.5e-5;

}  // namespace

Gpu gpu_named(std::string_view name, int64_t multiprocessors) {
  const Card* card =
      std::ranges::find_if(kCards, [&](const Card& each) { return name.find(each.name) != name.npos; });
  return {card == std::end(kCards) ? Gpu::kUnknown : card - kCards, multiprocessors};
}

Gpu gpu_of([[maybe_unused]] c10::Device device) {
#ifdef FUSEDTP_CUDA
  if (device.is_cuda()) {
    int index = device.index();
    if (!device.has_index()) C10_CUDA_CHECK(cudaGetDevice(&index));
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
    // With this setting NCCL does not use the link that the name implies, so the card counts as unknown.
    const char* no_peers = std::getenv("NCCL_P2P_DISABLE");
    return gpu_named(no_peers && std::atoi(no_peers) ? "" : properties.name, properties.multiProcessorCount);
  }
#endif
  return {};
}

Machine published_rates(const Gpu& gpu, int64_t element_size, bool nccl, int64_t ranks, int64_t hosts) {
  const Card& card = kCards[gpu.card == Gpu::kUnknown ? 0 : gpu.card];
  Machine machine = {element_size == 2 ? card.half_flops : card.single_flops, 0, 0, 4e-6, 0};
  machine.memory = card.memory;
  machine.multiprocessors = gpu.multiprocessors;
  if (!nccl) {
    machine.copy_engines = true;
    machine.bandwidth = card.copy_engines;
    machine.latency = kCopySeconds;
    machine.host = kHostCopy;
    return machine;
  }
  const Fits& fits = card.nccl.of(ranks);
  const Links links = {1e9 * fits[kAllToAll].gigabytes, kLinksOfAnH100.between};
  // Of the shards that a rank needs, one from each other host crosses its own network link.
  machine.bandwidth = links.to_all(ranks, hosts - 1);
  machine.pair_bandwidth = links.to_one(ranks, hosts - 1);
  machine.latency = 1e-6 * fits[kAllToAll].fixed_us;
  machine.nccl_multiprocessors = std::llround(kShareOfNccl * gpu.multiprocessors);
  machine.host = kHostCollective;
  machine.guessed = gpu.card == Gpu::kUnknown || hosts > 1 || ranks > kMostRanksMeasured;
  if (!machine.guessed) machine.collectives = fits;
  return machine;
}

Machine with_links_of(const Machine& other, Machine machine) {
  machine.bandwidth = other.bandwidth;
  machine.pair_bandwidth = other.pair_bandwidth;
  machine.latency = other.latency;
  machine.host = other.host;
  machine.collectives = other.collectives;
  machine.nccl_multiprocessors = other.nccl_multiprocessors;
  machine.copy_engines = other.copy_engines;
  machine.guessed = other.guessed;
  return machine;
}

}  // namespace fusedtp
