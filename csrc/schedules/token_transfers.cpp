#include "schedules/token_transfers.h"

#include "schedules/linear_plan.h"
#include "schedules/nccl_sums.h"
#include "schedules/sliced_scatter.h"

namespace fusedtp {
namespace {

// No weight gradient is due at such a transfer, so it computes only as many as cover it.
constexpr Turn kNothingDue = {.position = INT64_MAX};

// Decides as for a linear in the whole form: who adds, and how much work covers the transfer.
Decision decide(const at::Tensor& x, const Partition& tokens, bool gathers, const GradientQueue* queue) {
  const bool backward = queue != nullptr;  // a linear's backward sums what its forward has gathered
  const Pieces whole_form = {0, 0, 0, tokens.transport};
  LinearPlan plan = {{}, {}, {}, whole_form};
  (gathers == backward ? plan.output : plan.input) = tokens;
  return choose(plan, whole_form, x, backward, x.size(-1), {x.size(-1)});
}

template <typename Scatter, typename... Options>
std::unique_ptr<Reduction> started(const at::Tensor& term, const Partition& tokens, Options... options) {
  const Split split = tokens.split(term.sizes());
  auto scatter = std::make_unique<Scatter>(*tokens.transport, split, term.options(), options...);
  scatter->send_whole(term.reshape(split.whole().shape()));
  return scatter;
}

}  // namespace

std::unique_ptr<Reduction> start_scatter(const at::Tensor& term, const Partition& tokens, bool nccl_sums) {
  return nccl_sums ? started<NcclScatter>(term.contiguous(), tokens, Pipelining{}, at::Tensor())
                   : started<SlicedScatter>(term, tokens);
}

at::Tensor gather_tokens(const at::Tensor& shard, const Partition& tokens, GradientQueue* queue) {
  if (!queue) return Arriving(shard, tokens).get();
  const Cover cover = decide(shard, tokens, /*gathers=*/true, queue).cover;
  Arriving whole(shard, tokens);
  queue->fill(kNothingDue, cover);
  return whole.get();
}

at::Tensor scatter_tokens(const at::Tensor& term, const Partition& tokens, GradientQueue* queue) {
  const Decision decision = decide(term, tokens, /*gathers=*/false, queue);
  const auto sum = start_scatter(term, tokens, decision.how.nccl_sums);
  if (queue && sum->has_second_round()) {
    queue->fill(kNothingDue, decision.cover, [&] { sum->advance(); });
  } else if (queue) {
    queue->fill(kNothingDue, decision.cover);
  }
  return sum->finish().view(tokens.shard_shape(term.sizes()));
}

}  // namespace fusedtp
