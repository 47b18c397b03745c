// What is needed to call a CPU kernel: a range of rows for each thread, and the choice of instruction set.
#pragma once

#include "kernels/cuda/kernels.h"

namespace fusedtp::cpu {

using cuda::Dtype;

struct Rows {
  int64_t begin, end;
};

bool uses_avx2();

// The grain size for at::parallel_for: the fewest items of `elements_each` elements that are worth a thread.
int64_t grain(int64_t elements_each);

}  // namespace fusedtp::cpu
