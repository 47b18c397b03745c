// What is known about the hardware: the measurements of `tune`, or else round figures.
#pragma once

#include <optional>

#include "schedules/cost_model.h"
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

struct Tuning {
  std::vector<Rates> rates;
  std::vector<Choice> choices;
  int64_t nccl_max_ctas = 0;  // 0: no cap
  // The verdict of `tune` on an NCCL group: the choices that were right and faster on peer memory, the best
  // first. The whole form stands for NCCL.
  std::vector<Choice> peer_forward = {}, peer_backward = {};

  // For `like`'s device and dtype, on a transport like `team`'s.
  Machine machine(const Workload& work, const Transport& team, const at::Tensor& like) const;
};

// The choice for this problem, or for the nearest number of tokens that is near enough.
const Choice* nearest_choice(const std::vector<Choice>& choices, const Problem& problem);

constexpr Links kLinksOfAnH100 = {3.2e11, 4e10};
Machine round_figures_for_an_h100(int64_t element_size, bool nccl, int64_t ranks, int64_t hosts);

// The same GPU on its other transport, with round figures for that one's links.
Machine with_nccl(const Machine& machine, const Problem& problem);
Machine with_copy_engines(const Machine& machine);

// What the tuning file has for such a group. Defined in bindings.cpp, since Python reads the file.
Tuning stored_tuning(const Transport::Facts& facts, c10::Device device);

// Collective. What rank 0's file has for a group with these facts on `device`. It travels over `carrier`,
// in tensors on `carried_on`.
Tuning shared_tuning(const Transport::Facts& facts, c10::Device device, Transport& carrier,
                     c10::Device carried_on);

}  // namespace fusedtp
