// Every rank issues its windows in the same order, step by step and slice by slice, across its row group and
// its column group. Only the broadcasts' roots and the order of the matmuls differ between ranks, and neither
// can deadlock NCCL.
#include "schedules/summa.h"

#include <ATen/OpMathType.h>

#include "kernels/allocate.h"
#include "kernels/matmul.h"
#include "schedules/reduction.h"

namespace fusedtp {
namespace {

// Whether a matrix is stored, and sent, in row-major or in column-major order.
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

// One step's panel, broadcast in slices.
struct Broadcast {
  int64_t root = 0;
  std::vector<at::Tensor> slices;  // as they are stored
  std::vector<size_t> windows;
};

// The broadcasts of all steps on one group, added and started in the order of the steps.
class Broadcasts {
 public:
  Broadcasts(Transport& transport, int64_t bytes)
      : transport_(transport),
        exchange_(transport.open(bytes)),
        swaps_(transport.size() == 2 && transport.facts().collectives) {}

  // The step to pass to slice_edges() for the panel of `step`. Swapped panels are both cut as in step 0,
  // since a swap lasts as long as the larger of its two messages.
  int64_t cut_as(int64_t step) const { return swaps_ ? 0 : step; }

  // Adds the broadcasts of the first two steps. On NCCL, two broadcasts would run one after the other, each
  // over one direction of the link. So a group of two ranks instead swaps its two panels in the same windows.
  void add_first_two(Broadcast& first, Broadcast& second) {
    if (!swaps_) return add(first), add(second);
    for (size_t t = 0; t < first.slices.size(); ++t) {
      const bool sends_first = first.root == transport_.rank();
      const int64_t peer = transport_.neighbour(1);
      first.windows.push_back(exchange_->add({{{peer, (sends_first ? first : second).slices[t]}},
                                              {{peer, (sends_first ? second : first).slices[t]}}}));
    }
    second.windows = first.windows;
  }

  void add(Broadcast& panel) {
    for (const at::Tensor& slice : panel.slices) {
      Window window;
      window.pattern = Window::Pattern::kBroadcast;
      if (transport_.rank() != panel.root) window.receives.push_back({panel.root, slice});
      for (int64_t step = 1; step < transport_.size() && transport_.rank() == panel.root; ++step) {
        window.sends.push_back({transport_.neighbour(step), slice});
      }
      panel.windows.push_back(exchange_->add(std::move(window)));
    }
  }

  void start(const Broadcast& panel, int64_t t) {
    if (panel.windows[t] == started_) exchange_->start(started_++);
  }
  void wait(const Broadcast& panel, int64_t t) {
    if (panel.root != transport_.rank()) exchange_->wait(panel.windows[t]);
  }
  void retire(const Broadcast& panel) {
    for (size_t window : panel.windows) exchange_->retire(window);
  }
  void finish() { exchange_->finish(); }

 private:
  Transport& transport_;
  std::unique_ptr<Exchange> exchange_;
  bool swaps_;
  size_t started_ = 0;
};

// An upper bound on the bytes of any step's panel, whose other dimension is `extent`.
int64_t panel_bytes(const SummaPlan& plan, int64_t extent, const at::Tensor& like) {
  return *std::max_element(plan.sizes.begin(), plan.sizes.end()) * extent * like.element_size();
}

at::TensorOptions wide(const at::Tensor& like) {
  return like.options().dtype(at::toOpMathType(like.scalar_type()));
}

// Computes C[i, j] = sum over k of A[i, k] B[k, j]. Row i starts at k = i, for which its ranks already hold
// their B panels, so the first matmul waits for one slice of A and nothing else. A is broadcast along the
// row. In each later step, every rank sends its block of B to a different rank of its column.
void gather_both(const at::Tensor& result, const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                 const SummaPlan& plan, Order b_order) {
  Transport &row = *plan.row, &column = *plan.column;
  const int64_t q = row.size(), m = a.size(0), n = b.size(1);
  Broadcasts a_panels(row, panel_bytes(plan, m, a));
  const auto b_exchange = column.open(panel_bytes(plan, n, a));
  // Half types accumulate in a float32 buffer, except bfloat16 with q = 2. Rounding the first of its two
  // terms loses no more than a 1D scatter does. In float16, that term could overflow.
  const bool in_place =
      result.dtype() == wide(result).dtype() || (q == 2 && result.scalar_type() == at::kBFloat16);
  const at::Tensor sums = in_place ? result : allocate({m, n}, wide(result));

  struct Step {
    at::Tensor a, b;
    std::vector<int64_t> rows, columns;
    Broadcast a_panel;
    std::vector<size_t> b_windows;
  };
  const auto prepare = [&](int64_t s) {
    const int64_t k = column.neighbour(s), depth = plan.sizes[k];
    Step step = {k == row.rank() ? a : allocate({m, depth}, a.options()),
                 s == 0 ? b : b_order.make(depth, n, a.options()),
                 slice_edges(m, plan, a_panels.cut_as(s)),
                 slice_edges(n, plan, s),
                 {k, {}, {}},
                 {}};
    for (int64_t t = 0; t < plan.slices; ++t) {
      step.a_panel.slices.push_back(step.a.slice(0, step.rows[t], step.rows[t + 1]));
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
      a_panels.start(step.a_panel, t);
      if (!step.b_windows.empty()) b_exchange->start(step.b_windows[t]);
    }
  };

  Step next = prepare(0);
  for (int64_t s = 0; s < q; ++s) {
    Step step = std::exchange(next, {});
    if (s + 1 < q) {
      next = prepare(s + 1);
      s == 0 ? a_panels.add_first_two(step.a_panel, next.a_panel) : a_panels.add(next.a_panel);
    }
    if (s == 0) start(step);
    // If windows share the link, the second step's transfers start late. They would otherwise slow down the
    // first step's, which no matmul hides.
    const bool holds_back = s == 0 && row.facts().windows_compete;
    if (s + 1 < q && !holds_back) start(next);

    // Multiplies all that the slices so far allow: the new rows of A, then the new columns of B.
    const bool has_a = step.a_panel.root == row.rank(), has_b = s == 0;
    const auto multiply = [&](int64_t top, int64_t bottom, int64_t left, int64_t right) {
      const at::Tensor out = sums.slice(0, top, bottom).slice(1, left, right),
                       first = step.a.slice(0, top, bottom), second = step.b.slice(1, left, right);
      if (!in_place) return matmul_wide(out, first, second, s > 0);
      if (s > 0) return matmul_add(out, first, second);
      matmul_into(out, first, second, bias.defined() ? bias.slice(0, left, right) : bias);
    };
    int64_t rows = 0, columns = 0;
    for (int64_t t = 0; t < plan.slices; ++t) {
      a_panels.wait(step.a_panel, t);
      if (!has_b) b_exchange->wait(step.b_windows[t]);
      if (holds_back && t + 1 == plan.slices) start(next);
      const bool all_rows = has_a && !holds_back;
      const int64_t more_rows = all_rows ? m : step.rows[t + 1],
                    more_columns = has_b ? n : step.columns[t + 1];
      multiply(rows, more_rows, 0, more_columns);
      multiply(0, rows, columns, more_columns);
      std::tie(rows, columns) = std::pair(more_rows, more_columns);
    }
    // Retiring frees buffers for later steps. The last two steps allocate no more, so they need not wait for
    // their sends.
    if (s + 2 >= q) continue;
    a_panels.retire(step.a_panel);
    for (size_t window : step.b_windows) b_exchange->retire(window);
  }
  a_panels.finish();
  b_exchange->finish();
  if (!in_place) result.copy_(bias.defined() ? sums.add_(bias) : sums);
}

// The product for AB^T and A^TB. Rank k of the group `summing` gets the sum, over that group, of fixed @
// moving_k^T, where moving_k is broadcast by rank k of the group `spreading`. Each rank computes the terms
// for the other ranks first, and its own last. `midway` is called after the first step's matmuls.
void spread_and_sum(const at::Tensor& result, const at::Tensor& fixed, const at::Tensor& moving,
                    Transport& spreading, Transport& summing, const SummaPlan& plan, Order moving_order,
                    Order result_order, const std::function<void()>& midway) {
  const int64_t q = summing.size(), m = fixed.size(0), depth = fixed.size(1), own = result.size(1);
  Broadcasts panels(spreading, panel_bytes(plan, depth, fixed));
  const auto terms = summing.open(panel_bytes(plan, m, fixed));
  // Accumulates the terms from the other ranks. With q = 2 there is one, which is added straight to the
  // result.
  const at::Tensor sums = q == 2 ? result : result_order.make(m, own, wide(result));

  struct Step {
    Broadcast panel;
    std::vector<int64_t> ours;  // the slices' edges in this rank's result
    std::vector<at::Tensor> outgoing, incoming;
    std::vector<size_t> term_windows;

    at::Tensor slice(const at::Tensor& whole, int64_t t) const {
      return whole.slice(1, ours[t], ours[t + 1]);
    }
  };
  const auto prepare = [&](int64_t s) {
    const int64_t k = summing.neighbour(s + 1);
    const std::vector<int64_t> theirs = slice_edges(plan.sizes[k], plan, panels.cut_as(s));
    Step step = {{k, {}, {}}, slice_edges(own, plan, panels.cut_as(s)), {}, {}, {}};
    for (int64_t t = 0; t < plan.slices; ++t) {
      const int64_t width = theirs[t + 1] - theirs[t];
      step.panel.slices.push_back(
          moving_order.stored(k == spreading.rank() ? moving.narrow(0, theirs[t], width)
                                                    : moving_order.make(width, depth, fixed.options())));
      if (s + 1 == q) {
        step.outgoing.push_back(step.slice(result, t));
        continue;
      }
      step.outgoing.push_back(result_order.make(m, width, fixed.options()));
      step.incoming.push_back(result_order.make(m, step.ours[t + 1] - step.ours[t], fixed.options()));
      step.term_windows.push_back(
          terms->add({{{k, result_order.stored(step.outgoing[t])}},
                      {{summing.neighbour(-s - 1), result_order.stored(step.incoming[t])}}}));
    }
    return step;
  };
  const auto start = [&](const Step& step) {
    for (int64_t t = 0; t < plan.slices; ++t) panels.start(step.panel, t);
  };

  Step previous, next = prepare(0);
  for (int64_t s = 0; s < q; ++s) {
    Step step = std::exchange(next, {});
    if (s + 1 < q) {
      next = prepare(s + 1);
      s == 0 ? panels.add_first_two(step.panel, next.panel) : panels.add(next.panel);
      start(step);
      start(next);
    }

    for (int64_t t = 0; t < plan.slices; ++t) {
      panels.wait(step.panel, t);
      matmul_into(step.outgoing[t], fixed, moving_order.stored(step.panel.slices[t]).t());
      if (s + 1 < q) terms->start(step.term_windows[t]);
    }
    if (s == 0) midway();
    panels.retire(previous.panel);
    // The previous step's terms have had a whole step to arrive.
    for (int64_t t = 0; t < std::ssize(previous.incoming); ++t) {
      terms->retire(previous.term_windows[t]);
      const at::Tensor sum = previous.slice(sums, t);
      s == 1 && q > 2 ? sum.copy_(previous.incoming[t]) : sum.add_(previous.incoming[t]);
    }
    previous = std::move(step);
  }
  panels.finish();
  terms->finish();
  if (q > 2) result.add_(sums);
}

// `result` is contiguous, except that A^TB for a weight is the transpose of a contiguous matrix.
at::Tensor product(
    const at::Tensor& result, Product form, const at::Tensor& a, const at::Tensor& b, const SummaPlan& plan,
    const at::Tensor& bias = {}, const std::function<void()>& midway = [] {}) {
  const Order weight_order = {plan.weight};
  const at::Tensor left = form == Product::kAtB ? a.t() : a, right = form == Product::kABt ? b.t() : b;
  if (!plan.row) {
    matmul_into(result, left, right, bias);
  } else if (form == Product::kAB) {
    gather_both(result, a, b, bias, plan, weight_order);
  } else if (form == Product::kABt) {
    spread_and_sum(result, a, b, *plan.column, *plan.row, plan, weight_order, {false}, midway);
  } else {
    spread_and_sum(result.t(), b.t(), left, *plan.row, *plan.column, plan, {true}, {!plan.weight}, midway);
  }
  return result;
}

// The shape in which this rank stores its block of a product.
std::array<int64_t, 2> result_shape(Product form, const at::Tensor& a, const at::Tensor& b,
                                    const SummaPlan& plan) {
  const auto own = [&](const std::shared_ptr<Transport>& line) {
    return plan.sizes[line ? line->rank() : 0];
  };
  if (form == Product::kAB) return {a.size(0), b.size(1)};
  if (form == Product::kABt) return {a.size(0), own(plan.row)};
  if (plan.weight) return {b.size(1), own(plan.column)};
  return {own(plan.column), b.size(1)};
}

at::Tensor new_product(
    Product form, const at::Tensor& a, const at::Tensor& b, const SummaPlan& plan,
    const at::Tensor& bias = {}, const std::function<void()>& midway = [] {}) {
  return product(allocate(result_shape(form, a, b, plan), a.options()), form, a, b, plan, bias, midway);
}

}  // namespace

at::Tensor summa_forward(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                         const SummaPlan& plan) {
  return new_product(plan.form, a, b, plan, bias);
}

std::vector<at::Tensor> summa_backward(const at::Tensor& grad, const at::Tensor& a, const at::Tensor& b,
                                       const SummaPlan& plan, at::IntArrayRef needs) {
  const at::Tensor g = grad.contiguous();
  at::Tensor da, db;
  std::array<int64_t, 2> shape = {};
  std::unique_ptr<Reduction> over_depth;
  if (needs.at(1)) {
    const Product form = plan.form == Product::kAtB ? Product::kAB : Product::kAtB;
    const at::Tensor &left = plan.form == Product::kABt ? g : a, &right = plan.form == Product::kABt ? a : g;
    const auto fill = [&](const at::Tensor& stored) {
      product(Order{plan.weight}.stored(stored), form, left, right, plan);
    };
    shape = result_shape(form, left, right, plan);
    if (plan.depth && shape[0] * shape[1] > 0) {  // an all-reduce of no elements might never call `fill`
      over_depth = start_all_reduce(*plan.depth, shape, g.options(), fill);
    } else {
      fill(db = allocate(shape, g.options()));
    }
  }
  if (needs[0]) {
    const auto midway = [&] {
      if (over_depth) over_depth->advance();
    };
    da = plan.form == Product::kAB    ? new_product(Product::kABt, g, b, plan, {}, midway)
         : plan.form == Product::kABt ? new_product(Product::kAB, g, b, plan)
                                      : new_product(Product::kABt, b, g, plan);
  }

  std::vector<at::Tensor> results;
  if (needs[0]) results.push_back(da);
  if (needs[1]) results.push_back(over_depth ? over_depth->finish().view(shape) : db);
  return results;
}

}  // namespace fusedtp
