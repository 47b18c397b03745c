// A linear head and its softmax, over classes that are split, in chunks of tokens. No rank holds the logits
// of more than two chunks.
#pragma once

#include "kernels/softmax.h"
#include "schedules/pipeline.h"

namespace fusedtp {

struct Head {
  at::Tensor x;             // [tokens, features]: this rank's, or all of them where `tokens` copies
  at::Tensor weight, bias;  // this rank's classes. The bias may be undefined
  at::Tensor targets;       // of all tokens, rank after rank, counted from this rank's first class
  Transform transform;
  Partition tokens;      // its group also splits the classes
  int64_t chunk_tokens;  // 0 to have it chosen. Equal on all ranks
};

// Where `chunk_tokens` is 0. `tokens` are those of all ranks.
int64_t tokens_in_a_chunk(int64_t tokens, int64_t features, bool on_cpu);

// `needs` has a flag for x, the weight and the bias. Both return the gradients that it asks for, of which the
// last two are in float32 or better. `upstream` and `statistics` have a row for each target: see
// kernels/cuda/softmax.h.

// Returns the statistics first. Gradients need an `upstream` that is known beforehand, and cost no second
// product for the logits.
std::vector<at::Tensor> head_forward(const Head& head, bool detailed, const at::Tensor& upstream,
                                     at::IntArrayRef needs);

std::vector<at::Tensor> head_backward(const Head& head, const at::Tensor& statistics,
                                      const at::Tensor& upstream, at::IntArrayRef needs);

// gradient * factor in `dtype`, rounded once. `factor` has one element.
at::Tensor scaled(const at::Tensor& gradient, const at::Tensor& factor, at::ScalarType dtype);

}  // namespace fusedtp
