// The all-gather and the reduce-scatter of tokens around code that is not ours, such as a mixture's experts.
// They have no matmul of their own to travel under. In backward they travel under the weight gradients that
// the linears have deferred (see weight_gradients.h).
#pragma once

#include "schedules/pipeline.h"
#include "schedules/weight_gradients.h"

namespace fusedtp {

// In both, `tokens` must split the tensor. `queue` is null if no weight gradients wait.
at::Tensor gather_tokens(const at::Tensor& shard, const Partition& tokens, GradientQueue* queue);
at::Tensor scatter_tokens(const at::Tensor& term, const Partition& tokens, GradientQueue* queue);

// Starts a reduce-scatter of a term that is already computed, in the whole form. `term` is left unchanged.
std::unique_ptr<Reduction> start_scatter(const at::Tensor& term, const Partition& tokens, bool nccl_sums);

}  // namespace fusedtp
