// The norms' backward pass on one rank, for rows that are too wide for one block. On Hopper, the blocks of a
// cluster each hold a slice of the row. norm_backward.cu chooses between this and its own kernels.
#pragma once

#include "kernels/cuda/norm.h"

namespace fusedtp::cuda {

struct Clusters {
  int blocks;  // the blocks in each cluster
  int count;   // how many clusters run at once
};

// Finds the clusters to use for this width on the current device. It gives zero blocks, meaning no clusters,
// on GPUs other than Hopper, in a build without Hopper's code or with CUDA 12.0, and for rows of over 65536
// columns (32768 in float64).
const char* norm_find_clusters(const Norm& norm, bool sums_bias, Clusters& clusters);

// Writes `dx` and `partials`, with a cluster for each of `partial_rows`. Every row of every tensor must start
// on a 16-byte boundary.
const char* norm_cluster_gradient(const Norm& norm, const NormBackward& backward, void* dx,
                                  const Context& context);

}  // namespace fusedtp::cuda
