// Runs a softmax's three kernels on some ranks' classes, as the schedule does, and checks every output.
#pragma once

#include <algorithm>
#include <deque>
#include <random>

#include "kernels/cuda/softmax.h"
#include "tensor.h"

// Where the gradient is written. With kShifted, most of its rows are aligned differently from the logits.
enum Output { kInPlace, kBeside, kShifted };

// What a row holds. A case's rows take these in turn.
enum RowKind {
  kRising,  // the running maximum keeps changing
  kTiedBefore,
  kMasked,  // -inf at every third class and on all of the first rank, but not at the target
  kTiedAfter,
  kIgnored,  // no gradient comes, and NaN must not matter
  kTiedWithFirst,
  kFalling,
  kTargetOnTop,
  kOneNan,
  kTargetMasked,
  kAllMasked,
  kRowKinds
};

struct SoftmaxCase {
  Dtype dtype;
  std::vector<int64_t> classes;  // one for each rank
  bool capped = false, detailed = true, weighted = false;
  Output output = kInPlace;
  int64_t rows = kRowKinds;
};

class SoftmaxRun {
 public:
  explicit SoftmaxRun(const SoftmaxCase& c)
      : c_(c),
        statistics_(wide(c.dtype), c.rows * kValues),
        upstream_(wide(c.dtype), c.rows * kUpstream),
        targets_(c.rows) {
    for (const int64_t classes : c.classes) {
      Shard& shard = shards_.emplace_back(c, classes);
      for (int64_t i = 0; i < classes; ++i)
        columns_.push_back({shard, i, c.weighted ? shard.weights.set(i, draw(0.25, 2)) : 1});
    }
    for (int64_t row = 0; row < c.rows; ++row) fill(row);
    describe(-1);
    run();
    for (int64_t row = 0; row < c.rows; ++row) describe(row), check(row);
  }

  std::string bytes() {
    std::string all = statistics_.bytes();
    for (Shard& s : shards_) all += s.gradient.bytes();
    return all;
  }

 private:
  using Real = long double;
  static constexpr int kValues = fusedtp::cuda::kRowValues, kUpstream = fusedtp::cuda::kUpstreamValues;
  static constexpr double kScale = 0.7, kCap = 30;

  // An odd pitch starts the rows at every distance from a 16-byte boundary. Between them lies NaN.
  struct Shard {
    Shard(const SoftmaxCase& c, int64_t classes)
        : classes(classes),
          pitch((classes + 1) | 1),
          out_pitch(pitch + (c.output == kShifted)),
          logits(c.dtype, (c.rows - 1) * pitch + classes),
          beside(c.dtype, (c.rows - 1) * out_pitch + classes, c.output == kShifted),
          weights(wide(c.dtype), classes, true),
          gradient(c.output == kInPlace ? logits : beside) {}

    int64_t classes, pitch, out_pitch;
    Tensor logits, beside, weights, &gradient;
    std::vector<int64_t> targets;
  };

  struct Column {
    Shard& shard;
    int64_t index;
    double weight;
  };

  double draw(double low, double high) { return std::uniform_real_distribution(low, high)(random_); }

  void describe(int64_t row) const {
    char text[200];
    std::snprintf(text, sizeof(text),
                  "%zu classes on %zu ranks, capped %d, detailed %d, weighted %d, output %d, row %ld",
                  columns_.size(), shards_.size(), c_.capped, c_.detailed, c_.weighted, c_.output, row);
    current_case = text;
  }

  // With enough rows, each kind has its target at each class.
  void fill(int64_t row) {
    const int64_t classes = std::ssize(columns_), kind = row % kRowKinds;
    const int64_t target = targets_[row] = (row / kRowKinds + kind * (classes - 1) / 7) % classes;
    const bool on_top =
        kind == kTiedBefore || kind == kTiedAfter || kind == kTiedWithFirst || kind == kTargetOnTop;
    const int64_t tied = kind == kTiedWithFirst ? 0 : target + (kind == kTiedAfter) - (kind == kTiedBefore);
    for (int64_t i = 0; i < classes; ++i) {
      const Column& column = columns_[i];
      double logit = draw(-4, 4) + ((kind == kRising) - (kind == kFalling)) * 60.0 * i / classes;
      if (on_top && (i == target || i == tied)) logit = 5;
      if (kind == kMasked && i != target && (i % 3 == 0 || (shards_.size() > 1 && i < c_.classes[0])))
        logit = -INFINITY;
      if (kind == kAllMasked || (kind == kTargetMasked && i == target)) logit = -INFINITY;
      if ((kind == kOneNan || kind == kIgnored) && i == classes / 2) logit = NAN;
      logits_.push_back(column.shard.logits.set(row * column.shard.pitch + column.index, logit));
    }
    for (int i = 0; i < kUpstream; ++i) {
      const bool alone = kind == kRising || kind == kTiedBefore || kind == kMasked;  // gets just one gradient
      const bool comes = kind != kIgnored && (c_.detailed ? !alone || i == kind : i == 0);
      upstream_.set(row * kUpstream + i, comes ? draw(-2, 2) : 0);
    }
    // In every other row, a target that is elsewhere lies so far off that its low 32 bits are 0.
    for (int64_t first = 0; Shard& s : shards_) {
      const int64_t own = target - first, far = int64_t{row % 2} << 32;
      s.targets.push_back(!far ? own : own < 0 ? -far : own >= s.classes ? far : own);
      first += s.classes;
    }
  }

  fusedtp::cuda::Logits logits_of(Shard& s) const {
    return {c_.rows,
            s.classes,
            s.pitch,
            c_.dtype,
            s.logits.at(),
            s.targets.data(),
            c_.weighted ? s.weights.at() : nullptr,
            kScale,
            c_.capped ? kCap : 0};
  }

  void run() {
    using namespace fusedtp::cuda;
    const Context context = {nullptr, 1};
    const int ranks = shards_.size();
    Tensor sums(wide(c_.dtype), ranks * c_.rows * kValues);
    for (int rank = 0; rank < ranks; ++rank)
      launched(sum_rows({logits_of(shards_[rank]), c_.detailed, sums.at(rank * c_.rows * kValues)}, context));
    launched(merge_rows({c_.rows, ranks, sums.at(), statistics_.at()}, wide(c_.dtype), context));
    for (Shard& s : shards_) {
      const std::string before = s.logits.bytes();
      launched(logit_gradient({logits_of(s), statistics_.at(), upstream_.at(), s.gradient.at(), s.out_pitch},
                              context));
      require(c_.output == kInPlace || s.logits.bytes() == before, "the logits changed");
      for (int64_t row = 0; row + 1 < c_.rows; ++row) {
        for (int64_t i = s.classes; i < s.out_pitch; ++i)
          require(std::isnan(s.gradient.get(row * s.out_pitch + i)), "a value between rows was written");
      }
    }
  }

  static void expect(Tensor& tensor, const char* name, int64_t i, double expected, double terms) {
    if (std::isfinite(expected)) return tensor.expect(name, i, expected, terms);
    const double value = tensor.get(i);
    require(std::isnan(expected) ? std::isnan(value) : value == expected,
            std::string(name) + " is " + std::to_string(value) + ", expected " + std::to_string(expected));
  }

  // The reference is computed from the definitions, over the whole row at once.
  void check(int64_t row) {
    const int64_t classes = std::ssize(columns_), target = targets_[row];
    std::vector<Real> z(classes);
    for (int64_t i = 0; i < classes; ++i) {
      const Real scaled = Real{kScale} * logits_[row * classes + i];
      z[i] = c_.capped ? kCap * std::tanh(scaled / kCap) : scaled;
    }
    const int64_t first_top = std::max_element(z.begin(), z.end()) - z.begin();
    const Real top = z[first_top];
    Real total = 0, weight = 0, mean = 0, mean_size = 0, entropy = 0, squares = 0;
    for (const Real value : z) total += std::exp(value - top);
    const Real log_total = std::log(total);
    const auto log_p = [&](int64_t i) { return z[i] - top - log_total; };
    // The sizes of the terms of log p bound its absolute error, which is the relative error of p.
    const Real shared = 1 + std::abs(top) + log_total;
    const auto size = [&](int64_t i) { return std::isinf(z[i]) ? 0 : shared + std::abs(z[i]); };
    for (int64_t i = 0; i < classes; ++i) {
      const Real p = std::exp(log_p(i)), w = columns_[i].weight;
      weight += w, mean += w * log_p(i), mean_size += w * size(i), squares += p * p;
      entropy -= p == 0 ? 0 : p * log_p(i);
    }

    const auto statistic = [&](const char* name, int column, Real expected, Real terms) {
      expect(statistics_, name, row * kValues + column, expected, terms);
    };
    statistic("log_prob", 0, log_p(target), size(target));
    if (!std::isnan(total))
      statistic("top", 5, top, std::abs(top)), statistic("log_total", 6, log_total, shared);
    if (c_.detailed) {
      statistic("mean_log_prob", 1, mean / weight, mean_size / weight);
      statistic("entropy", 2, entropy, shared);
      statistic("log_sum_squares", 3, std::log(squares), 2 * shared);
      if (!std::isnan(total)) statistic("is_top", 4, first_top == target, 0);
      statistic("weight", 7, weight, weight);
    }

    Real above[kUpstream];
    for (int i = 0; i < kUpstream; ++i) above[i] = upstream_.get(row * kUpstream + i);
    for (int64_t i = 0; i < classes; ++i) {
      const Column& column = columns_[i];
      const Real p = std::exp(log_p(i)), share = column.weight / weight, surprise = p == 0 ? 0 : -log_p(i);
      const Real dz =
          above[0] * ((i == target) - p) + above[1] * (share - p) + above[2] * p * (surprise - entropy);
      const Real terms = std::abs(above[0]) * ((i == target) + p * size(i)) +
                         std::abs(above[1]) * (share + p * size(i)) +
                         std::abs(above[2]) * p * size(i) * (1 + surprise + entropy);
      const Real slope = kScale * (c_.capped ? 1 - z[i] * z[i] / (kCap * kCap) : 1);
      const bool ignored = row % kRowKinds == kIgnored;
      expect(column.shard.gradient, "gradient", row * column.shard.out_pitch + column.index,
             ignored ? 0 : dz * slope, ignored ? 0 : kScale * terms);
    }
  }

  const SoftmaxCase c_;
  Tensor statistics_, upstream_;
  std::vector<int64_t> targets_;
  std::vector<double> logits_;  // the logits of all ranks, rounded to the dtype
  std::mt19937_64 random_{static_cast<uint64_t>(c_.classes[0])};
  std::deque<Shard> shards_;
  std::vector<Column> columns_;
};
