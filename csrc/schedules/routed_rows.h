// The transfers around whole experts. A row is one choice of one token. Each rank picks the rows of its own
// experts out of all tokens, and afterwards the ranks sum each token's rows. If `tokens` does not split,
// every rank has all tokens, and nothing is sent.
#pragma once

#include "schedules/token_transfers.h"

namespace fusedtp {

// Where a rank's rows come from, in the order of their tokens.
struct Rows {
  at::Tensor tokens;  // [rows]: the token of each row
  at::Tensor slots;   // [rows]: which of that token's choices it is
  at::Tensor starts;  // [all tokens]: the number of rows before each token
};

// The arguments of the experts, with each row as a token that has one choice. A rank without rows gets one of
// zeros, which `rows` does not list: Transformers' experts need a row to return a tensor with a graph.
struct Picked {
  at::Tensor x, choices, weights;
  Rows rows;
};

// `x` is [tokens, features], and `choices` and `weights` are [tokens, chosen]. This rank has `count` experts
// from `first` on, and the picked choices count from there. A choice of no rank's expert is dropped.
//
// The host waits once, for the number of rows. The choices are gathered first, so that both the wait and the
// launches after it happen while `x` travels.
Picked pick_rows(const at::Tensor& x, const at::Tensor& choices, const at::Tensor& weights, int64_t first,
                 int64_t count, const Partition& tokens);
// The gradients of pick_rows' `x` and `weights`. Each is undefined if the picked tensor's gradient is.
std::pair<at::Tensor, at::Tensor> pick_rows_backward(const at::Tensor& of_x, const at::Tensor& of_weights,
                                                     const Rows& rows, int64_t chosen,
                                                     const Partition& tokens, GradientQueue* queue);

// Sums each token's rows, on this rank in float32 and then over the ranks.
at::Tensor sum_rows(const at::Tensor& y, const Rows& rows, const Partition& tokens, GradientQueue* queue);
at::Tensor sum_rows_backward(const at::Tensor& grad, const Rows& rows, const Partition& tokens,
                             GradientQueue* queue);

}  // namespace fusedtp
