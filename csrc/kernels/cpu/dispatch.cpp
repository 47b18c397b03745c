#include "kernels/cpu/dispatch.h"

#include <ATen/Version.h>

#include <algorithm>

namespace fusedtp::cpu {

// This follows torch's choice, which takes both the processor and ATEN_CPU_CAPABILITY into account.
bool uses_avx2() {
  static const bool avx2 = at::get_cpu_capability().starts_with("AVX");
  return avx2;
}

int64_t grain(int64_t elements_each) {
  constexpr int64_t kGrainElements = 32768;
  return std::max<int64_t>(kGrainElements / std::max<int64_t>(elements_each, 1), 1);
}

}  // namespace fusedtp::cpu
