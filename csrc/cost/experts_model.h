// Predicts the time of a mixture's experts on one line of ranks, in both of their layouts.
#pragma once

#include "cost/grid_model.h"

namespace fusedtp {

// `count` experts from `hidden` features to `width` and back, of which each of `tokens` tokens takes
// `chosen`.
struct ExpertSizes {
  int64_t tokens, count;
  double chosen;
  int64_t hidden, width;
  bool gated;  // the first matmul has twice the width
};

// With `whole`, each rank has some of the experts. Otherwise it has a part of every expert's width.
// `unevenness` is the standard deviation of an expert's number of rows, as a fraction of their mean.
Passes predict_experts(const Cluster& cluster, Line line, const ExpertSizes& sizes, bool whole,
                       double unevenness);

// Whether a training step is faster with whole experts. It assumes H100s, half precision and routing as
// uneven as a trained model's. So the answer depends on the arguments alone, and all ranks get the same one.
bool whole_experts_are_faster(const ExpertSizes& sizes, int64_t ranks);

}  // namespace fusedtp
