// Stands in for CUDA's header.
#pragma once

#include <array>

#include "float16.h"

using __nv_bfloat16 = Float16<7>;

inline std::array<__nv_bfloat16, 2> __floats2bfloat162_rn(float low, float high) {
  return {__nv_bfloat16(low), __nv_bfloat16(high)};
}
