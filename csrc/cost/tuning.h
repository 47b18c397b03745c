// What is known about the hardware: the measurements of `tune`, or else published rates.
#pragma once

#include <optional>

#include "cost/cards.h"
#include "cost/cost_model.h"
#include "transport/transport.h"

namespace fusedtp {

// A tuned choice also serves token counts within this factor of its own.
constexpr double kTokenReach = 1.25;

struct Choice {
  Problem problem;
  int64_t pieces;
  Form form;
  int64_t streams = 1;
};

// What has been measured for one element size.
struct Rates {
  int64_t element_size;
  Machine machine;
};

// The settings for NCCL that `tune` found to win. Each is off at 0.
struct NcclSettings {
  int64_t max_ctas = 0;      // a cap on NCCL's blocks
  int64_t carve_out = 0;     // the multiprocessors that cuBLAS leaves to NCCL
  int64_t window_bytes = 0;  // of the registered buffer in which copy engines carry the all-gathers
};

struct Tuning {
  std::vector<Rates> rates;
  std::vector<Choice> choices;
  NcclSettings nccl = {};
  // The verdict of `tune` on an NCCL group: the choices that were right and faster on peer memory, the best
  // first. The whole form stands for NCCL.
  std::vector<Choice> peer_forward = {}, peer_backward = {};

  // For `like`'s device and dtype, on a transport like `team`'s.
  Machine machine(const Gpu& gpu, const Workload& work, const Transport& team, const at::Tensor& like) const;
};

// The choice for this problem, or for the nearest number of tokens that is near enough.
const Choice* nearest_choice(const std::vector<Choice>& choices, const Problem& problem);

// What the tuning file has for such a group. Defined in bindings.cpp, since Python reads the file.
Tuning stored_tuning(const Transport::Facts& facts, c10::Device device);

// Collective. What rank 0's file has for a group with these facts on `device`. It travels over `carrier`,
// in tensors on `carried_on`.
Tuning shared_tuning(const Transport::Facts& facts, c10::Device device, Transport& carrier,
                     c10::Device carried_on);

}  // namespace fusedtp
