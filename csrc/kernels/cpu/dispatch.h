// How work reaches the CPU's kernels: in ranges of rows, and in one of the instruction sets that they have.
#pragma once

#include "kernels/cuda/kernels.h"

namespace fusedtp::cpu {

using cuda::Dtype;

struct Rows {
  int64_t begin, end;
};

bool uses_avx2();

// The fewest items that are worth a thread.
int64_t grain(int64_t elements_each);

}  // namespace fusedtp::cpu
