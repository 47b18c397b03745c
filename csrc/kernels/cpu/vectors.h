// Helpers for the CPU's kernels, which are compiled once for each instruction set.
//
// The linker keeps one copy of an inline function, which could be the AVX2 copy, and would then crash older
// processors. So these kernels must use nothing that the rest of the extension also instantiates out of line.
// test_avx2_is_in_its_own_kernels_and_nowhere_else checks the binary for that.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cmath>

#include "kernels/cpu/dispatch.h"

namespace fusedtp::cpu::CPU_CAPABILITY {

using at::vec::Vectorized;

// A position in a row, at which AtVector loads or stores a whole vector, and AtScalar one value of the row's
// tail. A loop body takes either, so it is written only once.
template <typename W>
struct AtVector {
  using Value = Vectorized<W>;
  int64_t index;
  Value operator()(const W* row) const { return Value::loadu(row + index); }
  void store(W* row, const Value& value) const { value.store(row + index); }
};

template <typename W>
struct AtScalar {
  using Value = W;
  int64_t index;
  W operator()(const W* row) const { return row[index]; }
  void store(W* row, W value) const { row[index] = value; }
};

template <typename W, typename Body>
void for_each(int64_t width, const Body& body) {
  int64_t i = 0;
  for (; i + Vectorized<W>::size() <= width; i += Vectorized<W>::size()) body(AtVector<W>{i});
  for (; i < width; ++i) body(AtScalar<W>{i});
}

// Four running sums hide the latency of an addition, and quarter its rounding error.
template <typename W, typename Term>
W sum_of(int64_t width, const Term& term) {
  using Vector = Vectorized<W>;
  constexpr int64_t kStep = Vector::size();
  Vector a(0), b(0), c(0), d(0);
  int64_t i = 0;
  for (; i + 4 * kStep <= width; i += 4 * kStep) {
    a = a + term(AtVector<W>{i});
    b = b + term(AtVector<W>{i + kStep});
    c = c + term(AtVector<W>{i + 2 * kStep});
    d = d + term(AtVector<W>{i + 3 * kStep});
  }
  for (; i + kStep <= width; i += kStep) a = a + term(AtVector<W>{i});
  W lanes[kStep], total = 0;
  ((a + b) + (c + d)).store(lanes);
  for (W lane : lanes) total += lane;
  for (; i < width; ++i) total += term(AtScalar<W>{i});
  return total;
}

// Reads and writes the rows of a matrix in the accumulation type W. If the matrix has that type, its own
// memory is used. Otherwise one row at a time is converted through a buffer.
template <typename T>
class WideRows {
 public:
  using W = at::opmath_type<T>;
  static constexpr bool kConverts = !std::is_same_v<T, W>;
  static constexpr int64_t kStep = Vectorized<T>::size(), kHalf = Vectorized<W>::size();

  WideRows(const void* data, int64_t width) : WideRows(data, width, width) {}
  WideRows(const void* data, int64_t width, int64_t pitch)
      : data_(static_cast<T*>(const_cast<void*>(data))),
        width_(width),
        pitch_(pitch),
        buffer_(kConverts ? new W[width] : nullptr) {}
  WideRows(const WideRows&) = delete;
  ~WideRows() { delete[] buffer_; }

  W* target(int64_t row) {
    if constexpr (kConverts) {
      return buffer_;
    } else {
      return data_ + row * pitch_;
    }
  }

  const W* read(int64_t row) {
    if constexpr (kConverts) {
      const T* source = data_ + row * pitch_;
      int64_t i = 0;
      for (; i + kStep <= width_; i += kStep) {
        const auto [low, high] = at::vec::convert_to_float<T>(Vectorized<T>::loadu(source + i));
        low.store(buffer_ + i);
        high.store(buffer_ + i + kHalf);
      }
      for (; i < width_; ++i) buffer_[i] = static_cast<W>(source[i]);
    }
    return target(row);
  }

  // Stores the row in the matrix. Call it after filling target(row).
  void write(int64_t row) {
    if constexpr (kConverts) {
      T* destination = data_ + row * pitch_;
      int64_t i = 0;
      for (; i + kStep <= width_; i += kStep) {
        at::vec::convert_from_float<T>(AtVector<W>{i}(buffer_), AtVector<W>{i + kHalf}(buffer_))
            .store(destination + i);
      }
      for (; i < width_; ++i) destination[i] = static_cast<T>(buffer_[i]);
    }
  }

 private:
  T* data_;
  int64_t width_, pitch_;
  W* buffer_;
};

template <typename Body>
void with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat64) return body(double{});
  if (dtype == Dtype::kFloat32) return body(float{});
  if (dtype == Dtype::kBFloat16) return body(c10::BFloat16{});
  body(c10::Half{});
}

}  // namespace fusedtp::cpu::CPU_CAPABILITY
