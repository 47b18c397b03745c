#include "cost/experts_model.h"

#include <cmath>

#include "cost/cards.h"

namespace fusedtp {
namespace {

// How often Transformers' grouped kernel reads or writes each element of its rows outside the GEMMs, as it
// sorts, weighs and sums them, and each element of its activation.
constexpr double kRowsForward = 7, kRowsBackward = 8, kActivationForward = 5, kActivationBackward = 13;
// With whole experts, a rank also picks its rows out of the tokens, and sums them by token.
constexpr double kRowsToPickAndSum = 4;
// With whole experts, the host waits for the count of its rows, and then launches about this many kernels
// before the GPU has a GEMM to run.
constexpr double kLaunchesAfterWait = 20;
// An assumption, not a measurement: even with an auxiliary loss, the experts' loads differ.
constexpr double kUnevenness = 0.25;

// The rows of the rank that has most, which the others wait for. The largest of n normal values lies about
// sqrt(2 ln n) deviations above their mean.
double most_rows(const ExpertSizes& sizes, double experts, double ranks, double unevenness) {
  const double each = sizes.tokens * sizes.chosen / sizes.count;
  return each * (experts + unevenness * std::sqrt(2 * std::log(ranks) * experts));
}

}  // namespace

Passes predict_experts(const Cluster& cluster, Line line, const ExpertSizes& sizes, bool whole,
                       double unevenness) {
  const double ranks = line.ranks, hidden = sizes.hidden, activations = sizes.tokens * hidden;
  const double experts = whole ? std::ceil(sizes.count / ranks) : sizes.count;
  const double width = whole ? sizes.width : std::ceil(sizes.width / ranks),
               first = width * (1 + sizes.gated);
  const double rows = most_rows(sizes, experts, whole ? ranks : 1, unevenness), each = rows / experts;

  const auto local = [&](double of_rows, double of_activation) {
    Clock clock(cluster.machine, cluster.element_size);
    clock.pass(rows * hidden * (of_rows + whole * kRowsToPickAndSum) + activations);
    clock.pass(rows * width * of_activation);
    return Cost{clock.seconds()};
  };
  // A stored chunk of the width holds gates or values, so the ranks exchange the first matmul's result.
  const Cost swap = cluster.gather(line, rows * first) * (!whole && sizes.gated);
  const Cost gather = cluster.gather(line, activations);
  const Cost moves = gather + cluster.scatter(line, activations) + swap;
  const Cost idle = {whole * std::max(2 * kLaunchesAfterWait * cluster.machine.launch - gather.seconds, 0.0)};
  const auto gemm = [&](double m, double n, double k) { return cluster.gemm(experts, m, n, k); };
  return {moves + idle + local(kRowsForward, kActivationForward) + gemm(each, first, hidden) +
              gemm(each, hidden, width),
          moves + local(kRowsBackward, kActivationBackward) + gemm(each, width, hidden) +
              gemm(hidden, width, each) + gemm(each, hidden, first) + gemm(first, hidden, each)};
}

bool whole_experts_are_faster(const ExpertSizes& sizes, int64_t ranks) {
  constexpr int64_t kElementSize = 2, kRanksOnANode = 8;
  const Machine machine = published_rates(gpu_named("H100 80GB HBM3", 132), kElementSize, /*nccl=*/true,
                                          kRanksOnANode, /*hosts=*/1);
  const Cluster cluster = {machine, kLinksOfAnH100, ranks, kRanksOnANode, kElementSize};
  const auto seconds = [&](bool whole) {
    const Passes passes = predict_experts(cluster, {ranks, 1}, sizes, whole, kUnevenness);
    return passes.forward.seconds + passes.backward.seconds;
  };
  return seconds(true) < seconds(false);
}

}  // namespace fusedtp
