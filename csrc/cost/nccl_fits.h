// How long NCCL's collectives take within one node, for each of four GPU models. This header needs no torch,
// since both the cost model and the GPU emulator's clock include it.
//
// These are fits to the timings that NVIDIA publishes in github.com/ai-dynamo/aiconfigurator (commit
// 095f58a51, Apache 2.0): nccl-tests in half precision, on buffers that are not registered. From 8 to 256 MiB
// each is within 15% of its measurements.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace fusedtp {

enum Collective { kAllGather, kReduceScatter, kAllToAll, kAllReduce, kCollectives };

// One collective's time as a function of the bytes that a rank sends. For a given tensor, an all-reduce sends
// twice as many bytes as the other collectives.
struct Fit {
  double least_us = 0;   // the time of a tiny message
  double fixed_us = 0;   // the part of a large message's time that does not depend on its size
  double gigabytes = 0;  // gigabytes a second; 0 if unknown
  double step_us = 0;    // added above kStepBytes, where NCCL changes its protocol

  static constexpr double kLargeBytes = 4 << 20, kStepBytes = 10 << 20;

  constexpr double seconds(double bytes) const {
    const double fixed = least_us + (fixed_us - least_us) * std::min(bytes / kLargeBytes, 1.0);
    return 1e-6 * (fixed + (bytes > kStepBytes ? step_us : 0)) + 1e-9 * bytes / gigabytes;
  }
};

using Fits = std::array<Fit, kCollectives>;

struct NodeFits {
  Fits of_2, of_4, of_8;

  constexpr const Fits& of(int64_t ranks) const { return ranks <= 2 ? of_2 : ranks <= 4 ? of_4 : of_8; }
};

// On NVLink.
constexpr NodeFits kFitsOfA100s = {{{{9, 32, 144}, {9, 29, 165}, {11, 34, 161}, {10, 43, 192}}},
                                   {{{11, 42, 185}, {11, 38, 197}, {12, 29, 183}, {14, 55, 211}}},
                                   {{{15, 41, 187}, {15, 47, 204}, {13, 32, 192}, {22, 66, 214}}}};
constexpr NodeFits kFitsOfH100s = {{{{5, 20, 245}, {6, 15, 223}, {7, 18, 274}, {6, 21, 295}}},
                                   {{{7, 25, 308}, {7, 17, 295}, {8, 20, 287}, {10, 26, 341}}},
                                   {{{11, 23, 318}, {10, 23, 329}, {8, 20, 298}, {16, 49, 433}}}};
constexpr NodeFits kFitsOfB200s = {{{{9, 20, 454}, {9, 17, 412}, {9, 17, 322}, {10, 25, 551}}},
                                   {{{11, 38, 658}, {12, 35, 630}, {10, 19, 478}, {16, 62, 742}}},
                                   {{{18, 36, 850, 44}, {16, 35, 810, 38}, {11, 23, 531}, {26, 57, 630}}}};
// On PCIe.
constexpr NodeFits kFitsOfRtxPro6000s = {{{{6, 15, 32.0}, {6, 19, 30.8}, {7, 6, 26.0}, {7, 20, 37.2}}},
                                         {{{10, 9, 23.3}, {10, 10, 23.3}, {8, 44, 24.1}, {14, 11, 25.2}}},
                                         {{{15, 17, 22.9}, {16, 28, 23.3}, {13, 97, 17.4}, {26, 10, 23.1}}}};

}  // namespace fusedtp
