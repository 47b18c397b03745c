// A rough model of one GPU in a node of them. The rates are published or inferred, never measured here. It
// knows nothing of caches, or of a GEMM that falls into a second wave beside NCCL.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <tuple>
#include <vector>

#include "cost/nccl_fits.h"
#include "emulator.h"

namespace emulator::card {

struct Card {
  std::string_view setting;
  const char* name;  // as the driver gives it
  int capability, multiprocessors;
  double flops, memory;  // FLOP/s of a GEMM in whole waves, and bytes/s of a copy in memory
  double link;           // bytes a second that copy engines send to peers
  fusedtp::NodeFits nccl;
};

constexpr Card kCards[] = {
    {"a100", "NVIDIA A100-SXM4-80GB", 8, 108, 250e12, 1.7e12, 200e9, fusedtp::kFitsOfA100s},
    {"h100", "NVIDIA H100 80GB HBM3", 9, 132, 700e12, 2.8e12, 340e9, fusedtp::kFitsOfH100s},
    {"b200", "NVIDIA B200", 10, 148, 1500e12, 6.5e12, 600e9, fusedtp::kFitsOfB200s},
    {"rtx-pro-6000", "NVIDIA RTX PRO 6000", 12, 188, 400e12, 1.5e12, 25e9, fusedtp::kFitsOfRtxPro6000s}};

inline const Card& chosen() {
  const char* wanted = getenv("EMULATED_CARD");
  const Card* card = std::ranges::find(kCards, wanted ? wanted : "h100", &Card::setting);
  if (card == std::end(kCards))
    fail("expected EMULATED_CARD to be a100, h100, b200 or rtx-pro-6000, got '%s'", wanted);
  return *card;
}

inline double number(const char* setting, double fallback) {
  return getenv(setting) ? atof(getenv(setting)) : fallback;
}

constexpr double kLaunch = 3e-6, kSendReceive = 10e-6, kFlag = 2e-6;

// The share of its speed that a kernel loses while NCCL holds multiprocessors.
inline double loss_beside_nccl() {
  return number("EMULATED_NCCL_LOSS", 0.2);
}

// The host's time to enqueue one piece of work. By default the host is infinitely fast.
inline double host_launch() {
  return 1e-6 * number("EMULATED_HOST_US", 0);
}

// torch's all-gathers on copy engines reach 25% to 50% of NCCL's rate from 1 to 16 MiB, and draw level at 64
// (pytorch#182850). With seven copies each on 8 H100s, that puts a copy's fixed cost at 5 to 14 us.
inline double copy_to_peer(double bytes) {
  return 1e-6 * number("EMULATED_COPY_US", 10) + bytes / chosen().link;
}

inline double memory_bound(double bytes) {
  return kLaunch + bytes / chosen().memory;
}

// The tiles that a GEMM may use: rows, columns, and the share of the card's FLOP/s that they reach.
constexpr std::tuple<double, double, double> kTiles[] = {
    {128, 256, 1}, {256, 128, 1}, {128, 128, .9}, {64, 128, .7}};

// One multiprocessor's time for one tile of kTiles, in seconds.
inline double tile(double rows, double columns, int64_t k) {
  for (const auto& [high, wide, efficiency] : kTiles) {
    if (high == rows && wide == columns)
      return chosen().multiprocessors * 2 * rows * columns * k / (chosen().flops * efficiency);
  }
  abort();
}

// A GEMM's seconds, with the fastest of kTiles. A wave of tiles that is not full takes as long as a full one.
inline double gemm(int64_t batch, int64_t m, int64_t n, int64_t k) {
  double best = INFINITY;
  for (const auto& [rows, columns, efficiency] : kTiles) {
    const double tiles = batch * std::ceil(m / rows) * std::ceil(n / columns);
    best = std::min(best, std::ceil(tiles / chosen().multiprocessors) * tile(rows, columns, k));
  }
  return kLaunch + best;
}

// A matmul of [m, k] by [k, n].
struct Product {
  int64_t m, n, k;
  double bytes(double itemsize) const { return m && n ? itemsize * (m * k + k * n + m * n) : 0; }
};

// A grouped GEMM's seconds. torch launches one kernel to describe the groups, and then one of CUTLASS's,
// whose multiprocessors take the tiles of all groups in turn (GroupMM.cu). The tiles' rates are a GEMM's.
inline double grouped_gemm(const std::vector<Product>& groups, double itemsize) {
  double best = INFINITY, bytes = 0;
  for (const auto& [rows, columns, efficiency] : kTiles) {
    std::vector<double> busy(chosen().multiprocessors);
    size_t next = 0;
    for (const auto& [m, n, k] : groups) {
      const double seconds = tile(rows, columns, k);
      for (int64_t left = std::ceil(m / rows) * std::ceil(n / columns); left > 0; --left)
        busy[next++ % busy.size()] += seconds;
    }
    best = std::min(best, std::ranges::max(busy));
  }
  for (const Product& group : groups) bytes += group.bytes(itemsize);
  return kLaunch + std::max(kLaunch + best, memory_bound(bytes));
}

// Sorting `rows` rows of `length` keys, each with an int64 index. torch sorts up to 4096 keys in one kernel
// (Sort.h). Beyond that, CUB's radix sort counts the digits, and then moves all pairs once for each 8 bits.
inline double sort(int64_t length, int64_t rows, double key_bytes) {
  const double keys = length * rows, pass = memory_bound(2 * keys * (key_bytes + sizeof(int64_t)));
  return length <= 4096 ? pass : memory_bound(keys * key_bytes) + key_bytes * pass;
}

// A collective's seconds, if each rank sends `bytes`.
inline double collective(fusedtp::Collective kind, double bytes, int ranks) {
  return chosen().nccl.of(ranks)[kind].seconds(bytes);
}

// NCCL gives one peer 32 / ranks channels, and doubles that while a channel's part is over 16 MiB
// (enqueue.cc). One channel's rate is the least certain figure.
inline double to_one_peer(double bytes, int ranks) {
  int channels = 32;
  while (channels * ranks > 32 && channels > 1) channels /= 2;
  while (bytes / channels > 16 << 20 && channels < 32) channels *= 2;
  return kSendReceive + bytes / (channels * 1e9 * number("EMULATED_CHANNEL", 20));
}

}  // namespace emulator::card
