// Stands in for CUDA's header.
#pragma once

#include <array>
#include <bit>

#include "float16.h"

using __half = Float16<10>;

inline __half __ushort_as_half(uint16_t bits) {
  return std::bit_cast<__half>(bits);
}

inline std::array<__half, 2> __floats2half2_rn(float low, float high) {
  return {__half(low), __half(high)};
}
