// What the kernels' declarations share. Each file here compiles the source of its name in csrc/kernels/cuda,
// or stands in for it. include/cuda_runtime.h says what a declaration is.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/cuda/norm.h"

namespace fusedtp::cuda {

using emulator::Declaration;
using emulator::Launched;

// The element size of a kernel whose arguments do not tell it. `is_instance` is called with a value of each
// type in turn, and says whether the launched kernel is the template's instance for that type.
template <typename IsInstance>
int64_t element_bytes(IsInstance is_instance) {
  if (is_instance(double{})) return 8;
  if (is_instance(float{})) return 4;
  if (is_instance(__nv_bfloat16{}) || is_instance(__half{})) return 2;
  emulator::fail("a kernel was launched with the arguments of another, and has no declaration");
}

// The bytes of a norm's operands.
struct NormBytes {
  explicit NormBytes(const Norm& norm) {
    const int64_t wide = norm.dtype == Dtype::kFloat64 ? 8 : 4;
    const int64_t element = norm.dtype == Dtype::kFloat16 || norm.dtype == Dtype::kBFloat16 ? 2 : wide;
    activations = norm.rows * norm.width * element;
    parameter = norm.width * (norm.wide_parameters ? wide : element);
    row_pairs = norm.rows * 2 * wide;
    column_sums = norm.width * wide;
  }

  int64_t activations, parameter;
  int64_t row_pairs, column_sums;  // two wide values for each row, and one for each column
};

}  // namespace fusedtp::cuda
