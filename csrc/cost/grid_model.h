// Predicts whole layers on a grid that need not exist, with the choices that a real run would make.
#pragma once

#include "cost/cluster.h"
#include "cost/cost_model.h"

namespace fusedtp {

struct Passes {
  Cost forward, backward;
};

// A linear from k to n features, on a grid's whole batch. The grid's blocks of the batch must divide it.
struct LinearSizes {
  int64_t samples, length, k, n;
};

// 1D and 3D: see linear.h.
Passes predict_linear(const Cluster& cluster, Line x, Line y, Line z, bool column, const LinearSizes& sizes);

// 2D and 2.5D: see summa.h.
Passes predict_summa(const Cluster& cluster, Line depth, Line row, Line col, const LinearSizes& sizes);

// The fused loss and its gradients, on one line that splits the tokens and the classes: see head.h.
Cost predict_head(const Cluster& cluster, Line line, int64_t tokens, int64_t features, int64_t classes);

}  // namespace fusedtp
