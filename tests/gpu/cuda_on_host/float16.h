// A 16-bit IEEE-style float that rounds to nearest, ties to even.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

template <int kFraction>
struct Float16 {
  static constexpr int kBias = (1 << (14 - kFraction)) - 1, kOne = 1 << kFraction, kInfinity = 0x8000 - kOne;
  uint16_t bits;

  Float16() = default;

  explicit Float16(double value) : bits(std::isnan(value) ? 0x7fff : kInfinity) {
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - kBias);
      const int units = std::lrint(std::ldexp(std::abs(value), kFraction - exponent));
      bits = std::min((exponent + kBias - 1) * kOne + units, kInfinity);
    }
    bits |= std::signbit(value) << 15;
  }

  operator float() const {
    const int magnitude = bits & 0x7fff, field = std::max(magnitude / kOne, 1);
    const float finite =
        std::ldexp(static_cast<float>(magnitude - (field - 1) * kOne), field - kBias - kFraction);
    return (bits >> 15 ? -1 : 1) * (magnitude < kInfinity ? finite : magnitude == kInfinity ? INFINITY : NAN);
  }
};
