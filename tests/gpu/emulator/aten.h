// ATen's arithmetic for the stand-ins. Its headers are slow to compile, so aten.cpp alone includes them.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace emulator {

// float16 or bfloat16 values.
struct Matrix {
  uint16_t* start;
  int64_t rows, columns, stride, column_stride = 1;
};

// out = the sum of the pairs' products + bias, in float32 and rounded once. The bias may start at null.
void multiply(const Matrix& out, const std::vector<std::pair<Matrix, Matrix>>& pairs, const Matrix& bias,
              bool float16);

}  // namespace emulator
