#include "cost/grid_model.h"

#include "cost/chooser.h"
#include "schedules/head.h"

namespace fusedtp {
namespace {

// The search for a schedule takes time in proportion to the ranks that exchange activations. Above
// kMostRanksSearched, only two candidates are tried: the whole form, and kFewPieces slices.
constexpr int64_t kMostRanksSearched = 32, kFewPieces = 4;

int64_t divide_up(int64_t count, int64_t by) {
  return (count + by - 1) / by;
}

double chosen_seconds(const Workload& work, const Machine& machine, double afterwards = 0) {
  const Problem& problem = work.problem;
  const auto seconds = [&](const Pipelining& how) { return predict(work, machine, how, afterwards).seconds; };
  if (problem.ranks * problem.feeders > kMostRanksSearched)
    return std::min(seconds({}), seconds({Form::kSliced, kFewPieces}));
  const Tuning untuned;
  return seconds(
      Chooser{untuned, work, work.widths, true, {}, {}}.options(machine, machine).own.decision.how);
}

// The cost of the weight gradient if the axis `x` shards the weight: a matmul and a reduce-scatter, in one
// piece.
Cost scattered_gradient(const Cluster& cluster, Line x, int64_t tokens, int64_t k, int64_t n) {
  Workload work({Schedule::kScatter, x.ranks, k, n, tokens, cluster.element_size});
  work.two_level = cluster.two_level(x);
  const Traffic traffic = {x, sent_elements(work.problem)};
  const Machine machine = cluster.carrying({traffic});
  if (x.ranks > kMostRanksSearched) return cluster.gemm(1, k, n, tokens) + cluster.scatter(x, 1.0 * k * n);
  return cluster.cost(predict(work, machine, {work.two_level ? Form::kSliced : Form::kRing, 1}).seconds,
                      {traffic});
}

// One rank's gather along `source`, matmul, and scatter along `target`. One of those two lines splits the
// sequence.
struct PipelineModel {
  const Cluster& cluster;
  Line source, target;
  bool source_splits_sequence;
  LinearSizes block;

  PipelineModel reversed() const {
    return {
        cluster, target, source, !source_splits_sequence, {block.samples, block.length, block.n, block.k}};
  }

  Cost cost(bool weight_gradient = false, double afterwards = 0) const {
    const int64_t tokens = block.samples * block.length, size = cluster.element_size;
    const bool scatters = target.ranks > 1;
    Workload work(
        scatters ? Problem{Schedule::kScatter, target.ranks, tokens, block.n, block.k, size, source.ranks}
                 : Problem{Schedule::kGather, source.ranks, tokens, block.k, block.n, size});
    if (scatters != source_splits_sequence) {
      work.samples = block.samples;
      work.rows = divide_up(block.length, work.problem.ranks);
    }
    work.hosts = std::max(cluster.hosts(source), cluster.hosts(target));
    work.two_level = cluster.two_level(source) || cluster.two_level(target);
    work.weight_gradient = weight_gradient;
    const Traffic in = {source, tokens * (1 - 1.0 / source.ranks) * block.k},
                  out = {target, tokens * (1 - 1.0 / target.ranks) * block.n};
    return cluster.cost(chosen_seconds(work, cluster.carrying({in, out}), afterwards), {in, out});
  }
};

}  // namespace

Passes predict_linear(const Cluster& cluster, Line x, Line y, Line z, bool column, const LinearSizes& sizes) {
  const Line source = column ? y : z, target = column ? z : y;
  const LinearSizes block = {divide_up(sizes.samples, x.ranks), sizes.length,
                             divide_up(sizes.k, target.ranks), divide_up(sizes.n, source.ranks)};
  const PipelineModel pipeline = {cluster, source, target, column, block};
  const Cost weight = cluster.gather(x, 1.0 * block.k * block.n);
  if (x.ranks == 1) return {pipeline.cost(), pipeline.reversed().cost(/*weight_gradient=*/true)};
  Cost gradient = scattered_gradient(cluster, x, block.samples * block.length, block.k, block.n);
  const Cost input = pipeline.reversed().cost(false, std::exchange(gradient.seconds, 0));
  return {weight + pipeline.cost(), weight + input + gradient};
}

Passes predict_summa(const Cluster& cluster, Line depth, Line row, Line col, const LinearSizes& sizes) {
  const int64_t q = col.ranks, m = divide_up(sizes.samples * sizes.length, q * depth.ranks),
                k = divide_up(sizes.k, q), n = divide_up(sizes.n, q);
  const Traffic a = {col, (q - 1.0) * m * k, false}, b = {row, (q - 1.0) * k * n, false};
  const Workload work({Schedule::kSumma, q, m, k, n, cluster.element_size});
  const Cost product = cluster.cost(chosen_seconds(work, cluster.carrying({a, b})), {a, b});
  const Cost over_depth = cluster.scatter(depth, 1.0 * k * n) + cluster.gather(depth, 1.0 * k * n);
  return {product, product + cluster.overlap(product, over_depth)};
}

Cost predict_head(const Cluster& cluster, Line line, int64_t tokens, int64_t features, int64_t classes) {
  const int64_t chunks =
                    divide_up(tokens, tokens_in_a_chunk(tokens, features, !cluster.machine.multiprocessors)),
                rows = divide_up(tokens, chunks), own = divide_up(classes, line.ranks);
  const Cost gather = cluster.gather(line, 1.0 * rows * features);
  Clock clock(cluster.machine, cluster.element_size);
  clock.gemm(1, rows, own, features);
  // The softmax reads the logits for its sums, then reads and overwrites them for the gradient.
  clock.pass(3.0 * rows * own);
  clock.gemm(1, rows, features, own);
  clock.gemm(1, own, features, rows, /*adds=*/true);
  return gather +
         cluster.overlap({clock.seconds()}, gather + cluster.scatter(line, 1.0 * rows * features)) * chunks;
}

}  // namespace fusedtp
