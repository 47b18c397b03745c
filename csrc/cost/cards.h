// The GPUs whose rates are known without `tune`.
#pragma once

#include <c10/core/Device.h>

#include <string_view>

#include "cost/machine.h"

namespace fusedtp {

// What a device says of itself. Plain data, so that ranks can compare it.
struct Gpu {
  static constexpr int64_t kUnknown = -1;

  int64_t card = kUnknown;  // its place in the table of cards
  int64_t multiprocessors = 0;

  bool operator==(const Gpu&) const = default;
};

Gpu gpu_named(std::string_view name, int64_t multiprocessors);
// A CPU gives the default.
Gpu gpu_of(c10::Device device);

constexpr Links kLinksOfAnH100 = {3.2e11, 4e10};

// The published rates of `ranks` such GPUs on so many hosts, over NCCL or over copy engines. An H100's stand
// in for those that are unknown, and the result is then marked as a guess.
Machine published_rates(const Gpu& gpu, int64_t element_size, bool nccl, int64_t ranks, int64_t hosts);

// The same GPU with the links of `other`.
Machine with_links_of(const Machine& other, Machine machine);

}  // namespace fusedtp
