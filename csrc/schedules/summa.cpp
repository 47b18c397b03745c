// Every rank issues its windows in one order, step by step and slice by slice, across both of its groups.
// Only the roots and the order of the matmuls differ between ranks, and neither can deadlock NCCL.
#include "schedules/summa.h"

#include <ATen/OpMathType.h>

#include "kernels/allocate.h"
#include "kernels/matmul.h"
#include "schedules/reduction.h"

namespace fusedtp {
namespace {

// A matrix is stored, and travels, either by rows or by columns.
struct Order {
  bool by_columns;

  at::Tensor stored(const at::Tensor& matrix) const { return by_columns ? matrix.t() : matrix; }
  at::Tensor make(int64_t rows, int64_t columns, const at::TensorOptions& options) const {
    return by_columns ? allocate({columns, rows}, options).t() : allocate({rows, columns}, options);
  }
};

std::vector<int64_t> slice_edges(int64_t total, const SummaPlan& plan, int64_t step) {
  std::vector<int64_t> edges = {0};
  for (int64_t length : taper(total, plan.slices, summa_taper(step))) edges.push_back(edges.back() + length);
  return edges;
}

Window broadcast(const Transport& transport, int64_t root, const at::Tensor& data) {
  Window window;
  window.pattern = Window::Pattern::kBroadcast;
  if (transport.rank() != root) window.receives.push_back({root, data});
  for (int64_t step = 1; step < transport.size() && transport.rank() == root; ++step) {
    window.sends.push_back({transport.neighbour(step), data});
  }
  return window;
}

// Bounds a panel whose other dimension is `extent`.
int64_t panel_bytes(const SummaPlan& plan, int64_t extent, const at::Tensor& like) {
  return *std::max_element(plan.sizes.begin(), plan.sizes.end()) * extent * like.element_size();
}

at::TensorOptions wide(const at::Tensor& like) {
  return like.options().dtype(at::toOpMathType(like.scalar_type()));
}

// C[i, j] = sum over k of A[i, k] B[k, j]. Row i starts at k = i, where it has its B panels already, so the
// first matmul needs one slice of A and nothing else. A is broadcast along the row; B moves round the column.
at::Tensor gather_both(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                       const SummaPlan& plan, Order b_order) {
  Transport &row = *plan.row, &column = *plan.column;
  const int64_t q = row.size(), m = a.size(0), n = b.size(1);
  const auto a_exchange = row.open(panel_bytes(plan, m, a)),
             b_exchange = column.open(panel_bytes(plan, n, a));
  const at::Tensor sums = allocate({m, n}, wide(a));

  struct Step {
    at::Tensor a, b;
    std::vector<int64_t> rows, columns;
    std::vector<size_t> a_windows, b_windows;
  };
  const auto post = [&](int64_t s) {
    const int64_t k = column.neighbour(s), depth = plan.sizes[k];
    Step step = {k == row.rank() ? a : allocate({m, depth}, a.options()),
                 s == 0 ? b : b_order.make(depth, n, a.options()),
                 slice_edges(m, plan, s),
                 slice_edges(n, plan, s),
                 {},
                 {}};
    for (int64_t t = 0; t < plan.slices; ++t) {
      step.a_windows.push_back(
          a_exchange->add(broadcast(row, k, step.a.slice(0, step.rows[t], step.rows[t + 1]))));
      if (s == 0) continue;
      const auto slice = [&](const at::Tensor& panel) {
        return b_order.stored(panel.slice(1, step.columns[t], step.columns[t + 1]));
      };
      step.b_windows.push_back(b_exchange->add({{{column.neighbour(-s), slice(b)}}, {{k, slice(step.b)}}}));
    }
    return step;
  };
  const auto start = [&](const Step& step) {
    for (int64_t t = 0; t < plan.slices; ++t) {
      a_exchange->start(step.a_windows[t]);
      if (!step.b_windows.empty()) b_exchange->start(step.b_windows[t]);
    }
  };

  Step next = post(0);
  for (int64_t s = 0; s < q; ++s) {
    const Step step = std::exchange(next, {});
    if (s + 1 < q) next = post(s + 1);
    if (s == 0) start(step);
    // Where transfers compete for the link, the second step's would starve the first's, which nothing hides
    // yet.
    const bool holds_back = s == 0 && row.facts().windows_compete;
    if (s + 1 < q && !holds_back) start(next);

    // Multiplies all that the slices so far allow: the new rows of A, then the new columns of B.
    const bool has_a = step.a.is_same(a), has_b = s == 0;
    const auto multiply = [&](int64_t top, int64_t bottom, int64_t left, int64_t right) {
      matmul_wide(sums.slice(0, top, bottom).slice(1, left, right), step.a.slice(0, top, bottom),
                  step.b.slice(1, left, right), s > 0);
    };
    int64_t rows = 0, columns = 0;
    for (int64_t t = 0; t < plan.slices; ++t) {
      if (!has_a) a_exchange->wait(step.a_windows[t]);
      if (!has_b) b_exchange->wait(step.b_windows[t]);
      if (holds_back && t + 1 == plan.slices) start(next);
      const bool all_rows = has_a && !holds_back;
      const int64_t more_rows = all_rows ? m : step.rows[t + 1],
                    more_columns = has_b ? n : step.columns[t + 1];
      multiply(rows, more_rows, 0, more_columns);
      multiply(0, rows, columns, more_columns);
      std::tie(rows, columns) = std::pair(more_rows, more_columns);
    }
    if (s + 2 >= q) continue;  // nothing more will be allocated, so waiting for the sends would gain nothing
    for (size_t window : step.a_windows) a_exchange->retire(window);
    for (size_t window : step.b_windows) b_exchange->retire(window);
  }
  a_exchange->finish();
  b_exchange->finish();
  return (bias.defined() ? sums.add_(bias) : sums).to(a.scalar_type());
}

// The result of the rank at place k in `summing` is the sum, over that group, of fixed @ moving_k^T, where
// moving_k comes from place k in `spreading`. Each rank works for the others first and for itself last.
at::Tensor spread_and_sum(const at::Tensor& fixed, const at::Tensor& moving, Transport& spreading,
                          Transport& summing, const SummaPlan& plan, Order moving_order, Order result_order,
                          const std::function<void()>& midway) {
  const int64_t q = summing.size(), m = fixed.size(0), depth = fixed.size(1),
                own = plan.sizes[summing.rank()];
  const auto panels = spreading.open(panel_bytes(plan, depth, fixed)),
             terms = summing.open(panel_bytes(plan, m, fixed));
  const at::Tensor sums = result_order.make(m, own, wide(fixed)).zero_();

  struct Slice {
    at::Tensor panel, outgoing, incoming, sums;
    size_t panel_window = 0, term_window = 0;
  };
  const auto post = [&](int64_t s) {
    const int64_t k = summing.neighbour(s + 1);
    const std::vector<int64_t> theirs = slice_edges(plan.sizes[k], plan, s), ours = slice_edges(own, plan, s);
    std::vector<Slice> slices(plan.slices);
    for (int64_t t = 0; t < plan.slices; ++t) {
      Slice& slice = slices[t];
      const int64_t width = theirs[t + 1] - theirs[t];
      slice.panel = k == spreading.rank() ? moving.narrow(0, theirs[t], width)
                                          : moving_order.make(width, depth, fixed.options());
      slice.panel_window = panels->add(broadcast(spreading, k, moving_order.stored(slice.panel)));
      slice.sums = sums.slice(1, ours[t], ours[t + 1]);
      if (s + 1 == q) continue;
      slice.outgoing = result_order.make(m, width, fixed.options());
      slice.incoming = result_order.make(m, slice.sums.size(1), fixed.options());
      slice.term_window = terms->add({{{k, result_order.stored(slice.outgoing)}},
                                      {{summing.neighbour(-s - 1), result_order.stored(slice.incoming)}}});
    }
    return slices;
  };
  const auto start = [&](const std::vector<Slice>& slices) {
    for (const Slice& slice : slices) panels->start(slice.panel_window);
  };

  std::vector<Slice> previous, next = post(0);
  for (int64_t s = 0; s < q; ++s) {
    const std::vector<Slice> slices = std::exchange(next, {});
    if (s + 1 < q) next = post(s + 1);
    if (s == 0) start(slices);
    start(next);

    for (const Slice& slice : slices) {
      if (summing.neighbour(s + 1) != spreading.rank()) panels->wait(slice.panel_window);
      if (s + 1 == q) {
        matmul_wide(slice.sums, fixed, slice.panel.t(), /*add=*/true);
      } else {
        matmul_into(slice.outgoing, fixed, slice.panel.t());
        terms->start(slice.term_window);
      }
    }
    if (s == 0) midway();
    for (const Slice& slice : std::exchange(previous, slices)) {  // these had a whole step to arrive
      panels->retire(slice.panel_window);
      terms->retire(slice.term_window);
      slice.sums.add_(slice.incoming);
    }
  }
  panels->finish();
  terms->finish();
  return sums.to(fixed.scalar_type());
}

// The result is contiguous, except that A^TB for a weight is the transpose of a contiguous matrix.
at::Tensor product(
    Product form, const at::Tensor& a, const at::Tensor& b, const SummaPlan& plan,
    const at::Tensor& bias = {}, const std::function<void()>& midway = [] {}) {
  const Order weight_order = {plan.weight};
  const at::Tensor left = form == Product::kAtB ? a.t() : a, right = form == Product::kABt ? b.t() : b;
  if (!plan.row) {
    const at::Tensor result =
        Order{plan.weight && form == Product::kAtB}.make(left.size(0), right.size(1), a.options());
    matmul_into(result, left, right, bias);
    return result;
  }
  if (form == Product::kAB) return gather_both(a, b, bias, plan, weight_order);
  if (form == Product::kABt)
    return spread_and_sum(a, b, *plan.column, *plan.row, plan, weight_order, {false}, midway);
  return spread_and_sum(b.t(), left, *plan.row, *plan.column, plan, {true}, {!plan.weight}, midway).t();
}

}  // namespace

at::Tensor summa_forward(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                         const SummaPlan& plan) {
  return product(plan.form, a, b, plan, bias);
}

std::vector<at::Tensor> summa_backward(const at::Tensor& grad, const at::Tensor& a, const at::Tensor& b,
                                       const SummaPlan& plan, at::IntArrayRef needs) {
  const at::Tensor g = grad.contiguous();
  at::Tensor da, db;
  std::unique_ptr<Reduction> over_depth;
  if (needs.at(1)) {
    db = plan.form == Product::kAB    ? product(Product::kAtB, a, g, plan)
         : plan.form == Product::kABt ? product(Product::kAtB, g, a, plan)
                                      : product(Product::kAB, a, g, plan);
    db = Order{plan.weight}.stored(db);
    if (plan.depth) over_depth = start_all_reduce(*plan.depth, db);
  }
  if (needs[0]) {
    const auto midway = [&] {
      if (over_depth) over_depth->advance();
    };
    da = plan.form == Product::kAB    ? product(Product::kABt, g, b, plan, {}, midway)
         : plan.form == Product::kABt ? product(Product::kAB, g, b, plan)
                                      : product(Product::kABt, b, g, plan);
  }

  std::vector<at::Tensor> results;
  if (needs[0]) results.push_back(da);
  if (needs[1]) results.push_back(over_depth ? over_depth->finish().view(db.sizes()) : db);
  return results;
}

}  // namespace fusedtp
