// The CPU's norm kernels, each for a range of rows. norm_rows.cpp is compiled once for each instruction set.
// The arguments are those of the CUDA kernels, except that the weight and the bias are always float32, or
// float64 for float64 data.
#pragma once

#include "kernels/cpu/dispatch.h"
#include "kernels/cuda/norm.h"

namespace fusedtp::cpu {

using cuda::Norm;
using cuda::NormBackward;
using cuda::NormForward;

struct NormKernels {
  const char* instruction_set;
  void (*statistics)(const Norm&, Rows, void* statistics);
  void (*forward)(const Norm&, Rows, const NormForward&);
  // Computes each of these outputs whose pointer is not null: the NormBackward's `partials` (one row of
  // them), `own_sums` and `dx`.
  void (*backward)(const Norm&, Rows, const NormBackward&, void* own_sums, const void* all_sums, int ranks,
                   void* dx);
};

namespace DEFAULT {
extern const NormKernels kNormKernels;
}
namespace AVX2 {
extern const NormKernels kNormKernels;
}

}  // namespace fusedtp::cpu
