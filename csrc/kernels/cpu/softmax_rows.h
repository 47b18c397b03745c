// The CPU's softmax kernels, each for a range of rows. The arguments are those of the CUDA kernels.
#pragma once

#include "kernels/cpu/dispatch.h"
#include "kernels/cuda/softmax.h"

namespace fusedtp::cpu {

struct SoftmaxKernels {
  void (*sum_rows)(const cuda::SumRows&, Rows);
  void (*logit_gradient)(const cuda::LogitGradient&, Rows);
};

namespace DEFAULT {
extern const SoftmaxKernels kSoftmaxKernels;
}
namespace AVX2 {
extern const SoftmaxKernels kSoftmaxKernels;
}

}  // namespace fusedtp::cpu
