// norm_cluster_kernel is never launched: wide rows take the kernels of norm_backward.cu, as on other GPUs.
#include "no_clusters.cpp"
