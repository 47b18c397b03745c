// The GPU models, called cards here, whose rates are known without running `tune`.
#pragma once

#include <c10/core/Device.h>

#include <string_view>

#include "cost/machine.h"

namespace fusedtp {

// A device's card and its number of multiprocessors. It is plain data, so that ranks can exchange and compare
// its bytes.
struct Gpu {
  static constexpr int64_t kUnknown = -1;

  int64_t card = kUnknown;  // an index into kCards in cards.cpp
  int64_t multiprocessors = 0;

  bool operator==(const Gpu&) const = default;
};

Gpu gpu_named(std::string_view name, int64_t multiprocessors);
// Identifies a CUDA device. For a CPU, returns a default Gpu.
Gpu gpu_of(c10::Device device);

constexpr Links kLinksOfAnH100 = {3.2e11, 4e10};

// The published rates of `ranks` such GPUs on `hosts` hosts, over NCCL or else over copy engines. An unknown
// card gets an H100's rates. Over NCCL, the result is marked `guessed` for an unknown card, for several hosts
// and for more than 8 ranks.
Machine published_rates(const Gpu& gpu, int64_t element_size, bool nccl, int64_t ranks, int64_t hosts);

// Returns `machine` with all of its communication rates replaced by those of `other`.
Machine with_links_of(const Machine& other, Machine machine);

}  // namespace fusedtp
