// A row is read from memory once in each kernel. Further passes over it hit the cache.
//
// The linker keeps one copy of an inline function, which could be this file's AVX2 copy. So use nothing here
// that the rest of the extension also instantiates out of line. tests/test_norm.py checks the binary.
#include "kernels/cpu/norm_rows.h"

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cmath>

namespace fusedtp::cpu::CPU_CAPABILITY {
namespace {

using at::vec::Vectorized;

// A place in a row that holds one vector, or one value of the tail. A loop body is written once for both.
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

// The rows of a matrix in the wide type: the matrix itself, or a buffer that one row is converted through.
template <typename T>
class WideRows {
 public:
  using W = at::opmath_type<T>;
  static constexpr bool kConverts = !std::is_same_v<T, W>;
  static constexpr int64_t kStep = Vectorized<T>::size(), kHalf = Vectorized<W>::size();

  WideRows(const void* data, int64_t width)
      : data_(static_cast<T*>(const_cast<void*>(data))),
        width_(width),
        buffer_(kConverts ? new W[width] : nullptr) {}
  WideRows(const WideRows&) = delete;
  ~WideRows() { delete[] buffer_; }

  W* target(int64_t row) {
    if constexpr (kConverts) {
      return buffer_;
    } else {
      return data_ + row * width_;
    }
  }

  const W* read(int64_t row) {
    if constexpr (kConverts) {
      const T* source = data_ + row * width_;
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

  // After target(row) has been filled.
  void write(int64_t row) {
    if constexpr (kConverts) {
      T* destination = data_ + row * width_;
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
  int64_t width_;
  W* buffer_;
};

template <typename Body>
void with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat64) return body(double{});
  if (dtype == Dtype::kFloat32) return body(float{});
  if (dtype == Dtype::kBFloat16) return body(c10::BFloat16{});
  body(c10::Half{});
}

template <typename W>
struct Moments {
  W mean, squares;  // the squared deviations from that mean, added up
};

template <typename W>
Moments<W> moments_of(const Norm& norm, const W* x) {
  const bool centres = norm.centred && norm.width > 0;
  // Summing the offsets from the first value keeps the mean exact for a row far from zero.
  const W origin = centres ? x[0] : 0;
  const auto offset = [&]<typename At>(At at) { return at(x) - typename At::Value(origin); };
  const W mean = centres ? origin + sum_of<W>(norm.width, offset) / norm.width : 0;
  return {mean, sum_of<W>(norm.width, [&]<typename At>(At at) {
            const auto deviation = at(x) - typename At::Value(mean);
            return deviation * deviation;
          })};
}

// Chan's update, in rank order.
template <typename W>
Moments<W> merged(const Norm& norm, const NormForward& forward, int64_t row) {
  double count = 0, mean = 0, squares = 0;
  for (int rank = 0; rank < forward.ranks; ++rank) {
    const double width = forward.widths[rank];
    if (width == 0) continue;
    const Moments<W>& part = static_cast<const Moments<W>*>(forward.statistics)[rank * norm.rows + row];
    const double delta = part.mean - mean, share = width / (count + width);
    mean += delta * share;
    squares += part.squares + delta * delta * count * share;
    count += width;
  }
  return {static_cast<W>(mean), static_cast<W>(squares)};
}

void statistics(const Norm& norm, Rows rows, void* out) {
  with_type(norm.dtype, [&]<typename T>(T) {
    using W = at::opmath_type<T>;
    WideRows<T> xs(norm.x, norm.width);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      static_cast<Moments<W>*>(out)[row] = moments_of(norm, xs.read(row));
    }
  });
}

void forward(const Norm& norm, Rows rows, const NormForward& forward) {
  with_type(norm.dtype, [&]<typename T>(T) {
    using W = at::opmath_type<T>;
    const W *weight = static_cast<const W*>(norm.weight), *bias = static_cast<const W*>(forward.bias);
    WideRows<T> xs(norm.x, norm.width), ys(forward.y, norm.width);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const W* x = xs.read(row);
      const Moments<W> moments = forward.statistics ? merged<W>(norm, forward, row) : moments_of(norm, x);
      const W mean = moments.mean,
              scale = 1 / std::sqrt(static_cast<double>(moments.squares) / norm.total_width + forward.eps);
      static_cast<W*>(forward.saved)[2 * row] = mean;
      static_cast<W*>(forward.saved)[2 * row + 1] = scale;
      for_each<W>(norm.width, [=, y = ys.target(row)]<typename At>(At at) {
        using V = typename At::Value;
        V value = (at(x) - V(mean)) * V(scale);
        if (weight) value = value * at(weight);
        at.store(y, bias ? value + at(bias) : value);
      });
      ys.write(row);
    }
  });
}

void backward(const Norm& norm, Rows rows, const NormBackward& backward, void* own_sums, const void* all_sums,
              int ranks, void* dx) {
  with_type(norm.dtype, [&]<typename T>(T) {
    using W = at::opmath_type<T>;
    const W *weight = static_cast<const W*>(norm.weight), *saved = static_cast<const W*>(backward.saved);
    WideRows<T> xs(norm.x, norm.width), dys(backward.dy, norm.width), dxs(dx, norm.width);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const W *x = xs.read(row), *dy = dys.read(row), mean = saved[2 * row], scale = saved[2 * row + 1];
      const auto x_hat = [=]<typename At>(At at) {
        return (at(x) - typename At::Value(mean)) * typename At::Value(scale);
      };
      const auto scaled = [=](auto at) { return weight ? at(dy) * at(weight) : at(dy); };

      W* const dweight = static_cast<W*>(backward.partials);
      if (dweight && backward.sums_bias) {
        for_each<W>(norm.width, [=, dbias = dweight + norm.width](auto at) {
          at.store(dweight, at(dweight) + at(dy) * x_hat(at));
          at.store(dbias, at(dbias) + at(dy));
        });
      } else if (dweight) {
        for_each<W>(norm.width, [=](auto at) { at.store(dweight, at(dweight) + at(dy) * x_hat(at)); });
      }

      W plain = 0, projected = 0;
      if (all_sums) {
        for (int rank = 0; rank < ranks; ++rank) {
          plain += static_cast<const W*>(all_sums)[2 * (rank * norm.rows + row)];
          projected += static_cast<const W*>(all_sums)[2 * (rank * norm.rows + row) + 1];
        }
      } else if (own_sums || dx) {
        plain = norm.centred ? sum_of<W>(norm.width, scaled) : 0;
        projected = sum_of<W>(norm.width, [=](auto at) { return scaled(at) * x_hat(at); });
      }
      if (own_sums) {
        static_cast<W*>(own_sums)[2 * row] = plain;
        static_cast<W*>(own_sums)[2 * row + 1] = projected;
      }

      if (!dx) continue;
      const W shift = plain / norm.total_width, slope = projected / norm.total_width;
      for_each<W>(norm.width, [=, out = dxs.target(row)]<typename At>(At at) {
        using V = typename At::Value;
        at.store(out, (scaled(at) - V(shift) - x_hat(at) * V(slope)) * V(scale));
      });
      dxs.write(row);
    }
  });
}

}  // namespace

const NormKernels kNormKernels = {C10_STRINGIZE(CPU_CAPABILITY), statistics, forward, backward};

}  // namespace fusedtp::cpu::CPU_CAPABILITY
