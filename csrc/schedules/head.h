// The output projection (the head) and its softmax, with the classes split over the ranks. Tokens are
// processed in chunks, so no rank holds the logits of more than two chunks at once.
#pragma once

#include "kernels/softmax.h"
#include "schedules/pipeline.h"

namespace fusedtp {

struct Head {
  at::Tensor x;             // [tokens, features]: this rank's tokens, or all tokens if they are replicated
  at::Tensor weight, bias;  // this rank's classes. The bias may be undefined
  // The target class of every rank's tokens, in rank order, minus the index of this rank's first class.
  at::Tensor targets;
  Transform transform;
  Partition tokens;      // how the ranks share the tokens. The same group splits the classes
  int64_t chunk_tokens;  // the tokens in a chunk, or 0 for tokens_in_a_chunk(). Equal on all ranks
};

// The default size of a chunk, used if `chunk_tokens` is 0. `tokens` counts the tokens of all ranks.
int64_t tokens_in_a_chunk(int64_t tokens, int64_t features, bool on_cpu);

// In head_forward and head_backward, `needs` has a flag for each of x, the weight and the bias, and the
// result has the gradients whose flags are set. The weight's and the bias's are float32, or float64 for
// float64 inputs. `statistics` has a RowStatistics for each target, and `upstream` has a RowUpstream, the
// gradient of those statistics. See kernels/cuda/softmax.h.

// Returns the statistics, followed by the gradients. To get gradients here, the caller must know `upstream`
// in advance. That saves computing the logits a second time, as head_backward does.
std::vector<at::Tensor> head_forward(const Head& head, bool detailed, const at::Tensor& upstream,
                                     at::IntArrayRef needs);

std::vector<at::Tensor> head_backward(const Head& head, const at::Tensor& statistics,
                                      const at::Tensor& upstream, at::IntArrayRef needs);

// gradient * factor in `dtype`, rounded once. `factor` has one element.
at::Tensor scaled(const at::Tensor& gradient, const at::Tensor& factor, at::ScalarType dtype);

}  // namespace fusedtp
