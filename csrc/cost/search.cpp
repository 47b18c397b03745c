#include "cost/search.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fusedtp {
namespace {

// On a GPU, each later candidate, which has as many pieces or more, must be predicted this much faster than
// the best so far. More pieces make it harder for the host to stay ahead of the GPU.
constexpr double kGainOfMorePieces = 0.01;
// If the link's rate is unknown, pipelining may slow the matmul down by at most this fraction. That bounds
// the loss on a link so fast that there was nothing to hide.
constexpr double kBlindOverhead = 0.045;
// The most slices of a SUMMA panel on a link of unknown rate. More were measured to be slower on Gloo, where
// several transfers compete for the link.
constexpr int64_t kMostBlindSlices = 4;

// The token offsets at which a slice may end: the eighths of the shard, rounded to whole tiles of rows or to
// whole samples.
std::vector<int64_t> edges_of(const Workload& work) {
  constexpr int64_t kParts = 8, kTileRows = 128;
  const int64_t parts = std::max<int64_t>(std::min(kParts / work.samples, work.rows / kTileRows), 1);
  std::vector<int64_t> edges;
  for (int64_t sample = 0; sample < work.samples; sample += (work.samples + kParts - 1) / kParts) {
    if (sample > 0) edges.push_back(sample * work.rows);
    for (int64_t part = 1; part < parts; ++part) {
      edges.push_back(sample * work.rows + work.rows * part / parts / kTileRows * kTileRows);
    }
  }
  return edges;
}

// Chooses which NCCL collective carries the slices. NCCL's own all-gather, reduce-scatter and all-reduce are
// kept unless an all-to-all is clearly faster, since an all-to-all opens connections that cost device memory.
Pipelining with_best_collective(const Workload& work, const Machine& machine, Pipelining how) {
  const Problem& problem = work.problem;
  if (!work.even || problem.schedule == Schedule::kSumma || how.form > Form::kSliced) return how;
  Pipelining pairwise = how;
  if (problem.schedule == Schedule::kGather) {
    pairwise.all_to_all = work.splits_tokens && machine.collectives[kAllToAll].gigabytes;
  } else {
    // NCCL's reduce-scatter needs each slice as one block. After a feeders' gather, a slice is a separate
    // block for each rank, so only the whole form qualifies.
    how.nccl_sums =
        machine.pair_bandwidth && !machine.ordered_sums && (how.form == Form::kWhole || problem.feeders == 1);
  }
  if (!(pairwise.all_to_all || how.nccl_sums) || machine.guessed || !machine.bandwidth) return how;
  const double seconds = predict(work, machine, pairwise).seconds;
  return seconds < (1 - kClearGain) * predict(work, machine, how).seconds ? pairwise : how;
}

// Chooses the lengths of the slices. Slices of equal length can each waste most of a GEMM wave, so on a GPU
// every combination of edges is tried.
Pipelining with_best_lengths(const Workload& work, const Machine& machine, Pipelining how) {
  if (how.form != Form::kSliced || !machine.multiprocessors || work.problem.schedule == Schedule::kSumma)
    return with_best_collective(work, machine, how);
  const std::vector<int64_t> edges = edges_of(work);
  Pipelining best = with_best_collective(work, machine, how);
  double least = INFINITY;
  for (unsigned chosen = 0; chosen < 1u << edges.size(); ++chosen) {
    if (std::popcount(chosen) + 1 != how.pieces) continue;
    how.lengths.clear();
    int64_t begin = 0;
    for (size_t i = 0; i < edges.size(); ++i) {
      if (chosen >> i & 1) how.lengths.push_back(edges[i] - std::exchange(begin, edges[i]));
    }
    how.lengths.push_back(work.samples * work.rows - begin);
    const Pipelining candidate = with_best_collective(work, machine, how);
    const double seconds = predict(work, machine, candidate).seconds;
    if (seconds < least) std::tie(best, least) = std::pair(candidate, seconds);
  }
  return best;
}

std::vector<Form> forms_to_try(const Workload& work, const Machine& machine) {
  // Between hosts with several ranks each, a ring would cross the network once for each remote rank.
  const Schedule schedule = work.problem.schedule;
  if (schedule == Schedule::kSumma || schedule == Schedule::kAllReduce || work.two_level)
    return {Form::kSliced};
  if (work.fusable) return {Form::kFused, Form::kRing};
  // If a single peer can use the whole link, a ring is best: it sends as fast, and multiplies this rank's own
  // shard without waiting.
  if (!machine.pair_bandwidth) return {Form::kRing};
  if (!work.splits_tokens) return {Form::kSliced};
  return {Form::kSliced, Form::kRing};
}

}  // namespace

Pipelining best_pipelining(const Workload& work, const Machine& machine, std::optional<Form> form,
                           std::optional<int64_t> pieces) {
  const Problem& problem = work.problem;
  const bool summa = problem.schedule == Schedule::kSumma;
  const bool trivial = problem.ranks == 1 || !problem.tokens || !problem.travelling || !problem.staying;
  const Pipelining whole = trivial ? Pipelining{} : with_best_collective(work, machine, {});
  if (pieces ? *pieces == 0 : form ? form == Form::kWhole : machine.guessed) return whole;
  if (form == Form::kWhole || summa || (form == Form::kFused && !work.fusable)) form.reset();
  const std::vector<Form> forms = form ? std::vector{*form} : forms_to_try(work, machine);
  if (trivial) return pieces ? Pipelining{forms[0], *pieces} : whole;

  // A link of unknown rate is assumed to take as long as the matmul, the case in which the choice matters
  // most.
  const bool blind = machine.bandwidth == 0;
  Machine assumed = machine;
  const Machine instant = machine.with_instant_links();
  if (blind) {
    const double flops =
        2.0 * problem.tokens * (summa ? problem.ranks : 1) * problem.travelling * problem.staying;
    assumed.bandwidth = sent_elements(problem) * problem.element_size * machine.flops / flops;
  }
  const double affordable = blind ? (1 + kBlindOverhead) * predict(work, instant, {}).seconds : 0;

  Pipelining best = whole;
  // The fused form needs no margin, since it makes no more calls than the whole form does on peer memory.
  const double margin = work.fusable ? 0 : kClearGain;
  double to_beat = form || pieces ? INFINITY : (1 - margin) * predict(work, assumed, best).seconds;
  for (int64_t count :
       pieces ? std::vector{*pieces} : std::vector(kCandidates.begin() + 1, kCandidates.end())) {
    for (Form candidate : forms) {
      if (!pieces && candidate == Form::kSliced && count == 1) continue;  // one slice is the whole form
      const Pipelining how = with_best_lengths(work, assumed, {candidate, count});
      if (blind && to_beat < INFINITY &&
          (predict(work, instant, how).seconds > affordable || (summa && count > kMostBlindSlices))) {
        return best;
      }
      const double seconds = predict(work, assumed, how).seconds;
      if (seconds >= to_beat) continue;
      best = how;
      to_beat = seconds * (machine.multiprocessors ? 1 - kGainOfMorePieces : 1);
    }
  }
  return best;
}

}  // namespace fusedtp
