// Predicts the time of whole layers on a grid that need not exist, with the schedules that a real run would
// choose.
#pragma once

#include "cost/cluster.h"
#include "cost/cost_model.h"

namespace fusedtp {

struct Passes {
  Cost forward, backward;
};

// A linear from k to n features, on a grid's whole batch of `samples` sequences of `length` tokens. The
// number of shards into which the grid splits the batch must divide `samples`.
struct LinearSizes {
  int64_t samples, length, k, n;
};

// A column-wise or row-wise linear of the 1D or 3D scheme, on the grid's three axes. See schedules/linear.h.
Passes predict_linear(const Cluster& cluster, Line x, Line y, Line z, bool column, const LinearSizes& sizes);

// A linear of the 2D or 2.5D scheme. See schedules/summa.h.
Passes predict_summa(const Cluster& cluster, Line depth, Line row, Line col, const LinearSizes& sizes);

// The fused loss and its gradients, on one line that splits both the tokens and the classes. See
// schedules/head.h.
Cost predict_head(const Cluster& cluster, Line line, int64_t tokens, int64_t features, int64_t classes);

}  // namespace fusedtp
