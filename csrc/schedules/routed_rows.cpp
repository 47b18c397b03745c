#include "schedules/routed_rows.h"

#include "schedules/linear_plan.h"

namespace fusedtp {
namespace {

at::Tensor with_a_row(const at::Tensor& picked) {
  return picked.size(0) ? picked : at::zeros({1, picked.size(1)}, picked.options());
}

at::Tensor listed(const at::Tensor& padded, const Rows& rows) {
  return padded.narrow(0, 0, rows.tokens.size(0));
}

// [tokens, 2, chosen], so that both travel in one collective. Float32 holds an expert's number exactly.
at::Tensor side_by_side(const at::Tensor& choices, const at::Tensor& weights) {
  const auto options = weights.options().dtype(c10::promoteTypes(weights.scalar_type(), at::kFloat));
  const at::Tensor both = at::empty({choices.size(0), 2, choices.size(1)}, options);
  both.select(1, 0).copy_(choices);
  both.select(1, 1).copy_(weights);
  return both;
}

}  // namespace

Picked pick_rows(const at::Tensor& x, const at::Tensor& choices, const at::Tensor& weights, int64_t first,
                 int64_t count, const Partition& tokens) {
  Arriving routing(side_by_side(choices, weights), tokens), whole(x, tokens);
  const at::Tensor all = routing.get(), ids = all.select(1, 0) - first;
  const at::Tensor every_token = at::arange(all.size(0), x.options().dtype(at::kLong));
  const at::Tensor places = at::logical_and(ids >= 0, ids < count).nonzero();  // the host waits here
  const at::Tensor of_rows = places.select(1, 0).contiguous();
  const Rows rows = {of_rows, places.select(1, 1), at::searchsorted(of_rows, every_token)};

  const auto picked = [&](const at::Tensor& values, at::ScalarType dtype) {
    return with_a_row(values.index({rows.tokens, rows.slots}).to(dtype).unsqueeze(1));
  };
  const at::Tensor own_choices = picked(ids, choices.scalar_type());
  const at::Tensor own_weights = picked(all.select(1, 1), weights.scalar_type());
  return {with_a_row(whole.get().index_select(0, rows.tokens)), own_choices, own_weights, rows};
}

std::pair<at::Tensor, at::Tensor> pick_rows_backward(const at::Tensor& of_x, const at::Tensor& of_weights,
                                                     const Rows& rows, int64_t chosen,
                                                     const Partition& tokens, GradientQueue* queue) {
  // The weights' gradient is small and goes first, so that it travels while the rows are summed.
  at::Tensor term;
  std::unique_ptr<Reduction> sum;
  if (of_weights.defined()) {
    term = at::zeros({rows.starts.size(0), chosen}, of_weights.options());
    term.index_put_({rows.tokens, rows.slots}, listed(of_weights, rows).squeeze(1));
    if (tokens.splits()) sum = start_scatter(term, tokens, /*nccl_sums=*/false);
  }
  const at::Tensor of_tokens = of_x.defined() ? sum_rows(of_x, rows, tokens, queue) : at::Tensor();
  return {of_tokens, sum ? sum->finish().view(tokens.shard_shape(term.sizes())) : term};
}

// embedding_bag adds in float32 and in a fixed order, in one pass over the rows. index_add_ does neither.
at::Tensor sum_rows(const at::Tensor& y, const Rows& rows, const Partition& tokens, GradientQueue* queue) {
  const at::Tensor every_row = at::arange(rows.tokens.size(0), rows.starts.options());
  const at::Tensor term =
      std::get<0>(at::_embedding_bag_forward_only(y.contiguous(), every_row, rows.starts));
  return tokens.splits() ? scatter_tokens(term, tokens, queue) : term;
}

at::Tensor sum_rows_backward(const at::Tensor& grad, const Rows& rows, const Partition& tokens,
                             GradientQueue* queue) {
  return with_a_row(
      (tokens.splits() ? gather_tokens(grad, tokens, queue) : grad).index_select(0, rows.tokens));
}

}  // namespace fusedtp
