// Finds the form and the pieces for which the cost model predicts the least time.
#pragma once

#include <array>
#include <optional>

#include "cost/cost_model.h"

namespace fusedtp {

// The rates may be wrong, so a schedule must promise this gain to replace a simpler one.
constexpr double kClearGain = 0.04;

// The numbers of pieces worth trying. 0 means no pipelining.
constexpr std::array<int64_t, 11> kCandidates = {0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12};

// What is given is kept. If the two contradict each other, the pieces prevail. The fused form is
// given up for work that does not suit it.
Pipelining best_pipelining(const Workload& work, const Machine& machine, std::optional<Form> form = {},
                           std::optional<int64_t> pieces = {});

}  // namespace fusedtp
