// Memory for the kernels to work on, and its comparison with a float64 reference.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "kernels/cuda/common.cuh"

using fusedtp::cuda::Dtype;

inline std::string current_case;

inline void require(bool condition, const std::string& what) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s: %s\n", current_case.c_str(), what.c_str());
  std::exit(1);
}

inline void launched(const char* error) {
  require(!error, error ? error : "");
}

inline Dtype wide(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32;
}

// The largest relative error of one rounding.
inline double roundoff(Dtype dtype) {
  constexpr double kRoundoffs[] = {0x1p-53, 0x1p-24, 0x1p-8, 0x1p-11};
  return kRoundoffs[static_cast<int>(dtype)];
}

// A tensor that starts out as NaN. It ends where its allocation ends, so AddressSanitizer sees any overrun.
class Tensor {
 public:
  Tensor(Dtype dtype, int64_t count, bool misaligned = false)
      : dtype_(dtype),
        item_(dtype == Dtype::kFloat64   ? 8
              : dtype == Dtype::kFloat32 ? 4
                                         : 2),
        skip_(misaligned),
        bytes_((count + skip_) * item_, '\xff') {}

  void* at(int64_t i = 0) { return bytes_.data() + (skip_ + i) * item_; }
  std::string bytes() const { return {bytes_.begin(), bytes_.end()}; }

  double get(int64_t i) {
    double value;
    with_item(i, [&](auto& item) { value = item; });
    return value;
  }

  // Stores the value, and returns it as rounded to the dtype.
  double set(int64_t i, double value) {
    with_item(i, [&]<typename T>(T& item) { item = static_cast<T>(value); });
    return get(i);
  }

  // Allows one rounding to this dtype, and a few in the wide type on terms whose sizes add up to `terms`.
  void expect(const char* name, int64_t i, double expected, double terms) {
    const double subnormal = dtype_ == Dtype::kFloat16 ? 0x1p-25 : 0;
    const double allowed =
        roundoff(dtype_) * std::abs(expected) + subnormal + 8 * roundoff(wide(dtype_)) * terms;
    if (std::abs(get(i) - expected) <= allowed) return;
    char text[200];
    std::snprintf(text, sizeof(text), "%s[%ld] is %.17g, expected %.17g within %.3g", name, i, get(i),
                  expected, allowed);
    require(false, text);
  }

 private:
  template <typename Body>
  void with_item(int64_t i, Body body) {
    fusedtp::cuda::with_type(dtype_, [&]<typename T>(T) {
      body(*static_cast<T*>(at(i)));
      return "";
    });
  }

  Dtype dtype_;
  int item_, skip_;
  std::vector<char> bytes_;
};
