// A rough model of one GPU in a node of 8 H100s on NVLink. The rates are published or inferred, never
// measured here. It knows nothing of host time, caches, NVLS, or a GEMM that falls into a second wave beside
// NCCL.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <tuple>

namespace emulator::h100 {

constexpr double kFlops = 700e12, kMemory = 2.8e12, kLink = 340e9;
// One NCCL channel's rate is the least certain figure, so EMULATED_CHANNEL (GB/s) can vary it.
inline const double kChannel = 1e9 * (getenv("EMULATED_CHANNEL") ? atof(getenv("EMULATED_CHANNEL")) : 20);
constexpr double kLaunch = 3e-6, kCollective = 15e-6, kSendReceive = 10e-6, kCopyEngine = 4e-6, kFlag = 2e-6;
constexpr double kBesideNccl =
    0.2;  // the share of its speed that a kernel loses while NCCL holds multiprocessors
constexpr int kMultiprocessors = 132;

inline double memory_bound(double bytes) {
  return kLaunch + bytes / kMemory;
}

// Rows, columns and efficiency.
constexpr std::tuple<double, double, double> kTiles[] = {
    {128, 256, 1}, {256, 128, 1}, {128, 128, .9}, {64, 128, .7}};

// One multiprocessor's time for one of those tiles.
inline double tile(double rows, double columns, int64_t k) {
  for (const auto& [high, wide, efficiency] : kTiles) {
    if (high == rows && wide == columns)
      return kMultiprocessors * 2 * rows * columns * k / (kFlops * efficiency);
  }
  abort();
}

// Whole waves of the best tile.
inline double gemm(int64_t batch, int64_t m, int64_t n, int64_t k) {
  double best = INFINITY;
  for (const auto& [rows, columns, efficiency] : kTiles) {
    const double waves = std::ceil(batch * std::ceil(m / rows) * std::ceil(n / columns) / kMultiprocessors);
    best = std::min(best, waves * tile(rows, columns, k));
  }
  return kLaunch + best;
}

// NCCL gives one peer 32 / ranks channels, and doubles that while a channel's part is over 16 MiB
// (enqueue.cc).
inline double to_one_peer(double bytes, int ranks) {
  int channels = 32;
  while (channels * ranks > 32 && channels > 1) channels /= 2;
  while (bytes / channels > 16 << 20 && channels < 32) channels *= 2;
  return bytes / std::min(kLink, channels * kChannel);
}

}  // namespace emulator::h100
