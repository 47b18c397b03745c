// A row is read from memory once in each kernel. Further passes over it hit the cache.
#include "kernels/cpu/softmax_rows.h"

#include "kernels/cpu/vectors.h"

namespace fusedtp::cpu::CPU_CAPABILITY {
namespace {

using cuda::Logits;

// The next three functions take either a vector or a single value.
template <typename V>
V exponential(const V& value) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::exp(value);
  } else {
    return value.exp();
  }
}

template <typename V>
V squashed(const V& value) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::tanh(value);
  } else {
    return value.tanh();
  }
}

template <typename V>
V at_least(const V& value, const V& floor) {
  if constexpr (std::is_floating_point_v<V>) {
    return value > floor ? value : floor;
  } else {
    return at::vec::clamp_min(value, floor);
  }
}

template <typename W>
W largest(const W* row, int64_t count) {
  W top = cuda::kLowest<W>, lanes[Vectorized<W>::size()];
  Vectorized<W> tops(top);
  for_each<W>(count, [&]<typename At>(At at) {
    if constexpr (std::is_same_v<typename At::Value, W>) {
      top = at_least(at(row), top);
    } else {
      tops = at_least(at(row), tops);
    }
  });
  tops.store(lanes);
  for (W lane : lanes) top = at_least(lane, top);
  return top;
}

// Reads rows of z, the logits after the scale and the cap, in float32 or float64.
template <typename T>
class Transformed {
 public:
  using W = at::opmath_type<T>;

  explicit Transformed(const Logits& logits)
      : logits_(logits),
        rows_(logits.values, logits.classes, logits.pitch),
        buffer_(logits.scale == 1 && logits.cap == 0 ? nullptr : new W[logits.classes]) {}
  ~Transformed() { delete[] buffer_; }

  const W* read(int64_t row) {
    const W* values = rows_.read(row);
    if (!buffer_) return values;
    const W cap = logits_.cap, inner = cap ? logits_.scale / logits_.cap : logits_.scale;
    for_each<W>(logits_.classes, [&]<typename At, typename V = typename At::Value>(At at) {
      const V scaled = at(values) * V(inner);
      at.store(buffer_, cap ? V(cap) * squashed(scaled) : scaled);
    });
    return buffer_;
  }

 private:
  const Logits& logits_;
  WideRows<T> rows_;
  W* buffer_;
};

void sum_rows(const cuda::SumRows& sum, Rows rows) {
  const Logits& logits = sum.logits;
  with_type(logits.dtype, [&]<typename T, typename W = at::opmath_type<T>>(T) {
    const int64_t classes = logits.classes;
    const W* weights = static_cast<const W*>(logits.weights);
    const W weight = weights ? sum_of<W>(classes, [&](auto at) { return at(weights); }) : classes;
    Transformed<T> zs(logits);
    W* terms = sum.detailed ? new W[classes] : nullptr;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const W* z = zs.read(row);
      const int64_t target = logits.targets[row];
      cuda::RowSums<W> own;
      own.top = largest(z, classes);
      if (0 <= target && target < classes) own.picked = z[target];
      const auto below = [&]<typename At>(At at) { return at(z) - typename At::Value(own.top); };
      own.total = sum_of<W>(classes, [&](auto at) {
        const auto term = exponential(below(at));
        if (terms) at.store(terms, term);
        return term;
      });
      if (sum.detailed) {
        own.ahead = target < classes ? largest(z, target) : own.top;
        own.weight = weight;
        own.spread =
            sum_of<W>(classes, [&](auto at) { return weights ? at(weights) * below(at) : below(at); });
        own.moment = sum_of<W>(classes, [&]<typename At>(At at) {
          return at(terms) * at_least(below(at), typename At::Value(cuda::kVanishing));
        });
        own.squares = sum_of<W>(classes, [&](auto at) { return at(terms) * at(terms); });
      }
      static_cast<cuda::RowSums<W>*>(sum.sums)[row] = own;
    }
    delete[] terms;
  });
}

void logit_gradient(const cuda::LogitGradient& gradient, Rows rows) {
  const Logits& logits = gradient.logits;
  with_type(logits.dtype, [&]<typename T, typename W = at::opmath_type<T>>(T) {
    const W* weights = static_cast<const W*>(logits.weights);
    const W scale = logits.scale, bend = logits.cap ? logits.scale / (logits.cap * logits.cap) : 0;
    Transformed<T> zs(logits);
    WideRows<T> outs(gradient.gradient, logits.classes, gradient.pitch);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto& upstream = static_cast<const cuda::RowUpstream<W>*>(gradient.upstream)[row];
      const auto statistics = static_cast<const cuda::RowStatistics<W>*>(gradient.statistics)[row];
      W* out = outs.target(row);
      if (cuda::RowFactors<W>::vanish(upstream)) {
        for_each<W>(logits.classes, [&]<typename At>(At at) { at.store(out, typename At::Value(0)); });
        outs.write(row);
        continue;
      }
      const cuda::RowFactors<W> factors(statistics, upstream);
      const W* z = zs.read(row);
      const auto value = [&]<typename At, typename V = typename At::Value>(At at, W more) {
        const V here = at(z), log_p = here - V(statistics.top) - V(statistics.log_total);
        const V share = V(factors.common) - V(factors.entropy) * at_least(log_p, V(cuda::kVanishing));
        const V even = weights ? V(factors.even) * at(weights) : V(factors.even);
        return (exponential(log_p) * share + even + V(more)) *
               (bend ? V(scale) - V(bend) * here * here : V(scale));
      };
      const int64_t target = logits.targets[row];
      const bool holds = 0 <= target && target < logits.classes;
      // The target's gradient is computed first, since the loop below may overwrite z.
      const W at_target = holds ? value(AtScalar<W>{target}, factors.target) : 0;
      for_each<W>(logits.classes, [&](auto at) { at.store(out, value(at, 0)); });
      if (holds) out[target] = at_target;
      outs.write(row);
    }
  });
}

}  // namespace

const SoftmaxKernels kSoftmaxKernels = {sum_rows, logit_gradient};

}  // namespace fusedtp::cpu::CPU_CAPABILITY
