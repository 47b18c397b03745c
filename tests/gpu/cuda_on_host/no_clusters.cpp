// Stands in for norm_cluster.cu. Blocks run one at a time here, so the device has no clusters.
#include "kernels/cuda/norm_cluster.h"

namespace fusedtp::cuda {

const char* norm_find_clusters(const Norm&, bool, Clusters& clusters) {
  clusters = {};
  return nullptr;
}

const char* norm_cluster_gradient(const Norm&, const NormBackward&, void*, const Context&) {
  return "clusters do not run on the host";
}

}  // namespace fusedtp::cuda
