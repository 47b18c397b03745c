// ATen's arithmetic for the stand-ins. Its headers are slow to compile, so aten.cpp alone includes them.
#pragma once

#include <cstdint>

namespace emulator {

// Row-major float16 or bfloat16 values.
struct Matrix {
  uint16_t* start;
  int64_t rows, columns, stride;
};

// out = a @ weight^T + bias, in float32 and rounded once. The bias may start at null.
void linear(const Matrix& out, const Matrix& a, const Matrix& weight, const Matrix& bias, bool float16);

}  // namespace emulator
