// A row is read from memory once in each kernel. Further passes over it hit the cache.
#include "kernels/cpu/norm_rows.h"

#include "kernels/cpu/vectors.h"

namespace fusedtp::cpu::CPU_CAPABILITY {
namespace {

template <typename W>
struct Moments {
  W mean, squares;  // `squares` is the sum of the squared deviations from the mean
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

// Merges the ranks' moments of one row by Chan's formula, in rank order.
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
