// What is known about the hardware: the measurements of `tune`, or else published rates.
#pragma once

#include <optional>

#include "cost/cards.h"
#include "cost/cost_model.h"
#include "transport/transport.h"

namespace fusedtp {

// A tuned choice also serves token counts within this factor of its own.
constexpr double kTokenReach = 1.25;

// The form, pieces and streams for one problem, as `tune` stores them.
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

// The NCCL settings that `tune` found fastest. A value of 0 leaves a setting off.
struct NcclSettings {
  int64_t max_ctas = 0;      // the most thread blocks that NCCL may use
  int64_t carve_out = 0;     // the multiprocessors that cuBLAS leaves to NCCL
  int64_t window_bytes = 0;  // the size of the RegisteredBuffer, for all-gathers on copy engines
};

struct Tuning {
  std::vector<Rates> rates;
  std::vector<Choice> choices;
  NcclSettings nccl = {};
  // For an NCCL group, the result of `tune`'s trial of peer memory, which the code calls its verdict: the
  // choices that gave correct results and were faster there than on NCCL, best first. An entry in the whole
  // form means that the operation stays on NCCL.
  std::vector<Choice> peer_forward = {}, peer_backward = {};

  // The rates for `work` with the device and dtype of `like`, on the kind of transport that `team` is. They
  // are the measured ones if there are any, and otherwise estimates.
  Machine machine(const Gpu& gpu, const Workload& work, const Transport& team, const at::Tensor& like) const;
};

// Returns the choice for this problem, or for the one that differs least from it in the number of tokens
// alone, within kTokenReach. Returns null if there is none.
const Choice* nearest_choice(const std::vector<Choice>& choices, const Problem& problem);

// Returns the tuning file's entry for a group with these facts on `device`. It is defined in bindings.cpp,
// since Python reads the file.
Tuning stored_tuning(const Transport::Facts& facts, c10::Device device);

// Collective. Returns rank 0's stored_tuning(facts, device) on every rank. The data is sent over `carrier`,
// in tensors on the device `carried_on`.
Tuning shared_tuning(const Transport::Facts& facts, c10::Device device, Transport& carrier,
                     c10::Device carried_on);

}  // namespace fusedtp
