// A matmul for the emulated fused GEMM. It uses ATen, whose slow headers only aten.cpp includes.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace emulator {

// A strided view of float16 or bfloat16 values.
struct Matrix {
  uint16_t* start;
  int64_t rows, columns, stride, column_stride = 1;
};

// out = the sum of the pairs' products + bias, in float32 and rounded once. A null bias.start means no bias.
void multiply(const Matrix& out, const std::vector<std::pair<Matrix, Matrix>>& pairs, const Matrix& bias,
              bool float16);

}  // namespace emulator
