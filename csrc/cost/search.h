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

// Returns the best schedule with the given `form` and number of `pieces`, and searches for whichever is not
// given. If the two contradict each other, `pieces` prevails. A request for the fused form is ignored if the
// workload is not fusable.
Pipelining best_pipelining(const Workload& work, const Machine& machine, std::optional<Form> form = {},
                           std::optional<int64_t> pieces = {});

}  // namespace fusedtp
