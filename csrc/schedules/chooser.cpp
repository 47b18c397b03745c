#include "schedules/chooser.h"

#include "kernels/fused/tile_order.h"
#include "schedules/search.h"

namespace fusedtp {

// A choice is found by its number of tokens. The fused kernel pads each sample of each shard to whole tiles,
// so its time does not carry over to many short samples.
bool Chooser::fits(const Choice& choice) const {
  constexpr double kMostPadded = 1.25;
  const int64_t padded = (work.rows + fused::kTileRows - 1) / fused::kTileRows * fused::kTileRows;
  return choice.form != Form::kFused || (work.fusable && padded <= kMostPadded * work.rows);
}

// A problem may have several choices, the best first.
const Choice* Chooser::fitting(const std::vector<Choice>& choices) const {
  const Choice* nearest = exact && !pieces ? nearest_choice(choices, work.problem) : nullptr;
  if (!nearest) return nullptr;
  const auto found = std::ranges::find_if(
      choices, [&](const Choice& choice) { return choice.problem == nearest->problem && fits(choice); });
  return found == choices.end() ? nullptr : &*found;
}

const Choice* Chooser::tuned(const Machine& machine) const {
  // The tuner times a sum with nothing after it. Where GEMMs are counted in waves, the model can tell better
  // what is left to hide.
  if (work.weight_gradient && machine.multiprocessors) return nullptr;
  const Choice* found = fitting(tuning.choices);
  return found && (!form || found->form == form) ? found : nullptr;
}

Workload Chooser::on(const Machine& machine) const {
  Workload adapted = work;
  adapted.fusable &= machine.copy_engines;
  adapted.weight_gradient &= machine.multiprocessors > 0;
  return adapted;
}

Decided Chooser::decide(const Machine& machine, const Choice* given) const {
  Workload adapted = on(machine);
  Pipelining how = given ? best_pipelining(adapted, machine, given->form, given->pieces)
                         : best_pipelining(adapted, machine, form, pieces);
  how.streams = given ? given->streams : 1;
  const Choice choice = {work.problem, how.pieces, how.form, how.streams};
  // On a CPU the weight gradient hides all of a sum, and fine pieces would only cost.
  if (work.weight_gradient && !adapted.weight_gradient && !pieces && how.pieces > 1) how = {how.form, 1};

  adapted.widths = own_widths;
  const bool may_join = own_widths.size() > 1 && machine.memory && work.problem.tokens &&
                        work.problem.travelling && std::ranges::count(own_widths, 0) == 0;
  if (!may_join && how.form != Form::kFused) return {{how}, choice};
  const Prediction own = predict(adapted, machine, how);
  return {{how, own.joins, own.tile_columns}, choice};
}

Options Chooser::options(const Machine& machine) const {
  const Choice* given = tuned(machine);
  Options options = {decide(machine, given), {}};
  if (!is_free()) return options;
  if (!machine.copy_engines) {
    options.verdict = fitting(work.backward ? tuning.peer_backward : tuning.peer_forward);
    if (options.verdict && options.verdict->form != Form::kWhole)
      options.other = decide(with_copy_engines(machine), options.verdict);
  } else if (!given) {
    const Machine nccl = with_nccl(machine, work.problem);
    const Decided collective = decide(nccl, nullptr);
    const auto seconds = [&](const Machine& rates, const Decided& decided) {
      return predict(on(rates), rates, decided.decision.how).seconds;
    };
    if (seconds(nccl, collective) < seconds(machine, options.own)) options.other = collective;
  }
  return options;
}

}  // namespace fusedtp
