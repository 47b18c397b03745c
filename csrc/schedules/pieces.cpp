#include "schedules/pieces.h"

#include <map>
#include <mutex>

#include "schedules/search.h"

namespace fusedtp {
namespace {

// Token counts may change at every step, for ever.
constexpr size_t kMostDecisions = 4096;

struct TeamState {
  Tuning tuning;
  std::optional<Form> form;

  std::mutex mutex = {};
  // By the agreed workload, this rank's widths, whether the features were agreed on, and the caller's pieces.
  std::map<std::tuple<Workload, std::vector<int64_t>, bool, int64_t>, std::pair<Decision, Choice>> decisions =
      {};
  std::map<std::pair<int64_t, int64_t>, std::pair<int64_t, bool>> hosts = {};  // by two transports' serials
};

struct Registry {
  std::mutex mutex;
  std::map<std::weak_ptr<Transport>, std::shared_ptr<TeamState>, std::owner_less<>> teams;
} registry;

std::shared_ptr<TeamState> remember(const std::shared_ptr<Transport>& team, Tuning tuning,
                                    std::optional<Form> form) {
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.teams, [](const auto& entry) { return entry.first.expired(); });
  return registry.teams[team] = std::shared_ptr<TeamState>(new TeamState{std::move(tuning), form});
}

// The first call for a team is collective.
std::shared_ptr<TeamState> state_of(const std::shared_ptr<Transport>& team, c10::Device device) {
  {
    const std::lock_guard lock(registry.mutex);
    if (const auto found = registry.teams.find(team); found != registry.teams.end()) return found->second;
  }
  Transport& setup = team->for_one_off();
  const size_t form = setup.agree_on_setting("FUSEDTP_FORM", {"auto", "whole", "sliced", "ring"}, device);
  return remember(team, shared_tuning(team->facts(), device, setup, device),
                  form ? std::optional(static_cast<Form>(form - 1)) : std::nullopt);
}

// The most hosts that one of the groups spans, and whether any has two levels. Two groups that cross tie all
// the ranks of their plane to one choice, so those compare notes, once.
std::pair<int64_t, bool> hosts_of(TeamState& state, Transport& first, Transport& second, c10::Device device) {
  if (&first == &second) return {first.hosts().count(), first.hosts().two_level()};
  const std::pair key = std::minmax({first.serial(), second.serial()});
  if (const auto found = state.hosts.find(key); found != state.hosts.end()) return found->second;
  int64_t most[] = {std::max(first.hosts().count(), second.hosts().count()),
                    first.hosts().two_level() || second.hosts().two_level()};
  for (Transport* line : {&first, &second}) {
    for (const std::string& record :
         line->for_one_off().share({reinterpret_cast<char*>(most), sizeof(most)}, device)) {
      const auto theirs = reinterpret_cast<const int64_t*>(record.data());
      for (int i : {0, 1}) most[i] = std::max(most[i], theirs[i]);
    }
  }
  return state.hosts[key] = {most[0], most[1]};
}

std::pair<Decision, Choice> decide(const TeamState& state, Workload work,
                                   const std::vector<int64_t>& own_widths, bool exact, const Machine& machine,
                                   std::optional<int64_t> pieces) {
  // The tuner times a sum with nothing after it. Where GEMMs are counted in waves, the model can tell better
  // what is left to hide. Elsewhere the weight gradient hides it all, and fine pieces would only cost.
  const bool hidden = work.weight_gradient && !machine.multiprocessors;
  work.weight_gradient &= !hidden;
  const Choice* tuned = exact && !pieces && !work.weight_gradient ? state.tuning.find(work.problem) : nullptr;
  if (tuned && state.form && tuned->form != state.form) tuned = nullptr;

  Pipelining how = tuned ? best_pipelining(work, machine, tuned->form, tuned->pieces)
                         : best_pipelining(work, machine, state.form, pieces);
  how.streams = tuned ? tuned->streams : 1;
  const Choice choice = {work.problem, how.pieces, how.form, how.streams};
  if (hidden && !pieces && how.pieces > 1) how = {how.form, 1};

  work.widths = own_widths;
  const bool may_join = own_widths.size() > 1 && machine.memory && work.problem.tokens &&
                        work.problem.travelling && std::ranges::count(own_widths, 0) == 0;
  return {{how, may_join ? predict(work, machine, how).joins : Joins::kNone}, choice};
}

}  // namespace

void use_tuning(const std::shared_ptr<Transport>& team, Tuning tuning) {
  remember(team, std::move(tuning), std::nullopt);
}

std::optional<Choice>& last_choice() {
  thread_local std::optional<Choice> choice;
  return choice;
}

Decision Pieces::choose(const Workload& own, Transport& first, Transport& second,
                        const at::Tensor& like) const {
  TORCH_CHECK_VALUE(kAutomatic <= count && count <= kMost && team,
                    "fusedtp: expected a group, and pieces from 0 to ", kMost, ", got ", count);
  const std::shared_ptr<TeamState> state = state_of(team, like.device());
  const std::lock_guard lock(state->mutex);

  Workload work = own;
  Problem& problem = work.problem;
  const bool input_travels = problem.schedule == Schedule::kGather || problem.schedule == Schedule::kSumma;
  const int64_t travelling = input_travels ? in_features : out_features,
                staying = input_travels ? out_features : in_features;
  problem.staying = staying > 0 ? staying : problem.travelling;
  if (travelling > 0) problem.travelling = travelling;
  const int64_t weights = staying > 0 ? std::ssize(own.widths) : 1;
  work.widths.assign(weights, (problem.staying + weights - 1) / weights);
  if (team->hosts().count() > 1)
    std::tie(work.hosts, work.two_level) = hosts_of(*state, first, second, like.device());

  auto key = std::tuple(work, own.widths, staying > 0, count);
  auto found = state->decisions.find(key);
  if (found == state->decisions.end()) {
    if (state->decisions.size() >= kMostDecisions) state->decisions.clear();
    const auto decided =
        decide(*state, work, own.widths, staying > 0, state->tuning.machine(work, *team, like),
               automatic() ? std::nullopt : std::optional(count));
    found = state->decisions.emplace(std::move(key), decided).first;
  }
  last_choice() = found->second.second;
  return found->second.first;
}

}  // namespace fusedtp
