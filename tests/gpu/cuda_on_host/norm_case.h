// Runs a norm forward and backward on some ranks' shards, as the schedule does, and checks every output.
#pragma once

#include <deque>
#include <numeric>
#include <random>

#include "kernels/cuda/norm.h"
#include "tensor.h"

enum Misaligned { kNone, kX, kWeight, kBias, kY, kDy, kDx };

struct NormCase {
  Dtype dtype;
  bool wide_parameters = false, centred = true, weight = true, bias = true;
  std::vector<int64_t> widths = {};  // one for each rank
  int64_t rows = 3;
  int multiprocessors = 2;  // few, so that a block gets several rows
  Misaligned misaligned = kNone;
  double offset = 0.5, spread = 1;  // the position and scale of the random input
  std::vector<double> x = {};       // if not empty, replaces the random input
};

// A compensated sum, so that the reference's own error does not grow with the width.
struct Sum {
  double total = 0, lost = 0, sizes = 0;
  void add(double term) {
    const double next = total + term, part = next - total;
    lost += (total - (next - part)) + (term - part);
    total = next, sizes += std::abs(term);
  }
  double value() const { return total + lost; }
};

class NormRun {
 public:
  static constexpr double kEps = 1e-5;

  explicit NormRun(const NormCase& c) : c_(c), width_(std::reduce(c.widths.begin(), c.widths.end())) {
    current_case = "dtype " + std::to_string(static_cast<int>(c.dtype));
    for (const auto& [name, value] :
         std::initializer_list<std::pair<std::string, int64_t>>{{"wide parameters", c.wide_parameters},
                                                                {"centred", c.centred},
                                                                {"weight", c.weight},
                                                                {"bias", c.bias},
                                                                {"misaligned", c.misaligned},
                                                                {"rows", c.rows},
                                                                {"ranks", std::ssize(c.widths)},
                                                                {"width", width_}}) {
      current_case += ", " + name + " " + std::to_string(value);
    }
    for (const int64_t width : c.widths) fill(shards_.emplace_back(c, width, width_));
    forward();
    backward();
    check();
  }

  double y(int rank, int64_t i) { return shards_[rank].y.get(i); }

  std::string bytes() const {
    std::string all;
    for (const Shard& s : shards_) all += s.y.bytes() + s.dx.bytes() + s.dweight.bytes() + s.dbias.bytes();
    return all;
  }

 private:
  struct Shard {
    Shard(const NormCase& c, int64_t width, int64_t total_width)
        : parameters(c.wide_parameters ? wide(c.dtype) : c.dtype),
          x(c.dtype, c.rows * width, c.misaligned == kX),
          y(c.dtype, c.rows * width, c.misaligned == kY),
          dy(c.dtype, c.rows * width, c.misaligned == kDy),
          dx(c.dtype, c.rows * width, c.misaligned == kDx),
          weight(parameters, width, c.misaligned == kWeight),
          bias(parameters, width, c.misaligned == kBias),
          dweight(parameters, width, c.misaligned != kNone),
          dbias(parameters, width, c.misaligned != kNone),
          saved(wide(c.dtype), 2 * c.rows, c.misaligned != kNone),
          norm{c.rows,      width,
               total_width, c.centred,
               c.dtype,     c.wide_parameters,
               x.at(),      c.weight ? weight.at() : nullptr},
          backward{dy.at(), saved.at(), c.bias, nullptr, 0},
          partials(wide(c.dtype), planned_rows(c) * (1 + c.bias) * width, c.misaligned != kNone) {
      if (c.weight || c.bias) backward.partials = partials.at();
    }

    int64_t planned_rows(const NormCase& c) {
      launched(norm_plan_backward(norm, c.widths.size() == 1, backward, {nullptr, c.multiprocessors}));
      return backward.partial_rows;
    }

    Dtype parameters;
    Tensor x, y, dy, dx, weight, bias, dweight, dbias, saved;
    fusedtp::cuda::Norm norm;
    fusedtp::cuda::NormBackward backward;
    Tensor partials;
  };

  struct Column {
    Shard& shard;
    int64_t index;
    double weight, bias;
    Sum dweight = {}, dbias = {};
    int64_t at(int64_t row) const { return row * shard.norm.width + index; }
  };

  void fill(Shard& s) {
    const auto draw = [&] { return std::uniform_real_distribution(-2.0, 2.0)(random_); };
    for (int64_t i = 0; i < s.norm.width; ++i) {
      // The slope gives tiles and ranks different means, for the merges to get right.
      const double offset = c_.offset + c_.spread * columns_.size() / width_;
      const Column column = {s, i, c_.weight ? s.weight.set(i, draw()) : 1,
                             c_.bias ? s.bias.set(i, draw()) : 0};
      for (int64_t row = 0; row < c_.rows; ++row) {
        s.x.set(column.at(row),
                c_.x.empty() ? offset + c_.spread * draw() : c_.x[row * width_ + columns_.size()]);
        s.dy.set(column.at(row), draw());
      }
      columns_.push_back(column);
    }
  }

  void forward() {
    Tensor statistics(wide(c_.dtype), ranks_ * c_.rows * 2, c_.misaligned != kNone);
    for (int rank = 0; ranks_ > 1 && rank < ranks_; ++rank) {
      launched(norm_statistics(shards_[rank].norm, statistics.at(rank * c_.rows * 2), context_));
    }
    for (Shard& s : shards_) {
      fusedtp::cuda::NormForward forward = {c_.bias ? s.bias.at() : nullptr,
                                            kEps,
                                            ranks_ > 1 ? statistics.at() : nullptr,
                                            ranks_,
                                            {},
                                            s.y.at(),
                                            s.saved.at()};
      std::copy(c_.widths.begin(), c_.widths.end(), forward.widths);
      launched(norm_forward(s.norm, forward, context_));
      require(s.saved.bytes() == shards_[0].saved.bytes(), "the ranks' statistics differ");
    }
  }

  void backward() {
    Tensor sums(wide(c_.dtype), ranks_ * c_.rows * 2, c_.misaligned != kNone);
    for (int rank = 0; ranks_ > 1 && rank < ranks_; ++rank) {
      launched(norm_backward_sums(shards_[rank].norm, shards_[rank].backward, sums.at(rank * c_.rows * 2),
                                  context_));
    }
    for (Shard& s : shards_) {
      launched(norm_input_gradient(s.norm, s.backward, ranks_ > 1 ? sums.at() : nullptr, ranks_, s.dx.at(),
                                   context_));
      launched(norm_parameter_gradients(s.norm, s.backward, c_.weight ? s.dweight.at() : nullptr,
                                        c_.bias ? s.dbias.at() : nullptr, context_));
    }
  }

  void check() {
    for (int64_t row = 0; width_ > 0 && row < c_.rows; ++row) check_forward(row), check_backward(row);
    for (Column& c : columns_) {
      if (c_.weight) c.shard.dweight.expect("dweight", c.index, c.dweight.value(), c.dweight.sizes);
      if (c_.bias) c.shard.dbias.expect("dbias", c.index, c.dbias.value(), c.dbias.sizes);
    }
  }

  void check_forward(int64_t row) {
    Sum total, squares;
    for (Column& c : columns_) total.add(c_.centred ? c.shard.x.get(c.at(row)) : 0);
    const double mean = total.value() / width_;
    for (Column& c : columns_) squares.add(std::pow(c.shard.x.get(c.at(row)) - mean, 2));
    const double scale = 1 / std::sqrt(squares.value() / width_ + kEps);
    // The mean is kept in the wide type. Its rounding moves x_hat as if x_hat had a term of this size.
    const double shift = total.sizes / width_ * scale;
    shards_[0].saved.expect("saved", 2 * row, mean, total.sizes / width_);
    shards_[0].saved.expect("saved", 2 * row + 1, scale, scale * (1 + shift));

    for (Column& c : columns_) {
      const double hat = (c.shard.x.get(c.at(row)) - mean) * scale;
      c.shard.y.expect("y", c.at(row), hat * c.weight + c.bias,
                       (std::abs(hat) + shift) * std::abs(c.weight) + std::abs(c.bias));
    }
  }

  // The reference uses the saved statistics, checked above, so a large mean needs no wider tolerance.
  void check_backward(int64_t row) {
    const double mean = shards_[0].saved.get(2 * row), scale = shards_[0].saved.get(2 * row + 1);
    const auto x_hat = [&](Column& c) { return (c.shard.x.get(c.at(row)) - mean) * scale; };
    Sum first, second;
    for (Column& c : columns_) {
      const double dy = c.shard.dy.get(c.at(row)), hat = x_hat(c);
      c.dweight.add(dy * hat), c.dbias.add(dy);
      first.add(c_.centred ? dy * c.weight : 0), second.add(dy * c.weight * hat);
    }
    for (Column& c : columns_) {
      const double weighted = c.shard.dy.get(c.at(row)) * c.weight, hat = x_hat(c);
      const double terms = std::abs(weighted) + (first.sizes + std::abs(hat) * second.sizes) / width_;
      c.shard.dx.expect("dx", c.at(row), scale * (weighted - (first.value() + hat * second.value()) / width_),
                        scale * terms);
    }
  }

  const NormCase c_;
  const int64_t width_;
  const int ranks_ = c_.widths.size();
  const fusedtp::cuda::Context context_ = {nullptr, c_.multiprocessors};
  std::mt19937_64 random_{static_cast<uint64_t>(width_)};
  std::deque<Shard> shards_;
  std::vector<Column> columns_;
};
