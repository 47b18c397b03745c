#include "cost/chooser.h"

#include "cost/search.h"
#include "kernels/fused/tile_order.h"

namespace fusedtp {

// Whether a tuned choice can serve this workload. Choices are looked up by the number of tokens alone. But
// the fused kernel pads each sample of each shard to whole tiles, so its measured time does not hold for many
// short samples.
bool Chooser::fits(const Choice& choice) const {
  constexpr double kMostPadded = 1.25;
  const int64_t padded = (work.rows + fused::kTileRows - 1) / fused::kTileRows * fused::kTileRows;
  return choice.form != Form::kFused || (work.fusable && padded <= kMostPadded * work.rows);
}

// Returns the best tuned choice that fits, for the nearest tuned problem, or null. A problem may have several
// choices, which are listed best first.
const Choice* Chooser::fitting(const std::vector<Choice>& choices) const {
  const Choice* nearest = exact && !pieces ? nearest_choice(choices, work.problem) : nullptr;
  if (!nearest) return nullptr;
  const auto found = std::ranges::find_if(
      choices, [&](const Choice& choice) { return choice.problem == nearest->problem && fits(choice); });
  return found == choices.end() ? nullptr : &*found;
}

const Choice* Chooser::tuned(const Machine& machine) const {
  // `tune` times each operation with no weight gradients to overlap. If there are some, the cost model judges
  // better what is left to hide, on a GPU whose GEMMs it counts in waves.
  if (has_other_work() && machine.multiprocessors) return nullptr;
  const Choice* found = fitting(tuning.choices);
  return found && (!form || found->form == form) ? found : nullptr;
}

// Returns the workload without what does not apply to `machine`: the fused form needs peer memory, and weight
// gradients are simulated only on a GPU.
Workload Chooser::on(const Machine& machine) const {
  Workload adapted = work;
  adapted.fusable &= machine.copy_engines;
  if (machine.multiprocessors) return adapted;
  adapted.weight_gradient = false;
  adapted.waiting_flops = 0;
  return adapted;
}

// How much weight-gradient work covers this schedule's exposed transfers in backward. A GEMM runs slower
// beside NCCL, so the time is reduced by NCCL's share of the multiprocessors.
Cover Chooser::cover(const Machine& machine, const Pipelining& how) const {
  if (!work.backward || !work.problem.tokens) return {machine};
  if (machine.guessed || !machine.bandwidth) return {machine, std::nullopt};
  return {machine, exposed_seconds(on(machine), machine, how) * (1 - machine.share_of_nccl())};
}

// Settles the whole decision for one transport, from the tuned choice `given` or, if that is null, from the
// cost model.
Decided Chooser::decide(const Machine& machine, const Choice* given) const {
  Workload adapted = on(machine);
  Pipelining how = given ? best_pipelining(adapted, machine, given->form, given->pieces)
                         : best_pipelining(adapted, machine, form, pieces);
  how.streams = given ? given->streams : 1;
  const Choice choice = {work.problem, how.pieces, how.form, how.streams};
  // On a CPU the weight gradients hide the whole transfer, so more than one piece would only add overhead.
  if (has_other_work() && !machine.multiprocessors && !pieces && how.pieces > 1) how = {how.form, 1};
  Decision decision = {how, cover(machine, how)};
  if (!machine.copy_engines && (how.pieces > 0 || has_other_work()))
    decision.carve_out = tuning.nccl.carve_out;

  adapted.widths = own_widths;
  const bool may_join = own_widths.size() > 1 && machine.memory && work.problem.tokens &&
                        work.problem.travelling && std::ranges::count(own_widths, 0) == 0;
  if (!may_join && how.form != Form::kFused) return {decision, choice};
  const Prediction own = predict(adapted, machine, how);
  decision.joins = own.joins;
  decision.tile_columns = own.tile_columns;
  return {decision, choice};
}

Options Chooser::options(const Machine& machine, const Machine& other) const {
  const Choice* given = tuned(machine);
  Options options = {decide(machine, given), {}};
  if (!is_free()) return options;
  if (!machine.copy_engines) {
    options.verdict = fitting(work.backward ? tuning.peer_backward : tuning.peer_forward);
    if (options.verdict && options.verdict->form != Form::kWhole)
      options.other = decide(other, options.verdict);
  } else if (!given) {
    const Decided collective = decide(other, nullptr);
    const auto seconds = [&](const Machine& rates, const Decided& decided) {
      return predict(on(rates), rates, decided.decision.how).seconds;
    };
    // Peer memory takes a copy and a flag for each peer where NCCL takes one call, so it must win clearly.
    if ((1 - kClearGain) * seconds(other, collective) < seconds(machine, options.own))
      options.other = collective;
  }
  return options;
}

}  // namespace fusedtp
