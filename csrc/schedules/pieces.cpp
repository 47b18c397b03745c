#include "schedules/pieces.h"

#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "cost/chooser.h"
#include "kernels/fused_gemm.h"

namespace fusedtp {
namespace {

// The cache of decisions is emptied at this size, since a job may bring a new token count at every step.
constexpr size_t kMostDecisions = 4096;

// What the ranks of a team have agreed on.
struct Facts {
  std::optional<Form> form;
  bool ordered_sums;
  Gpu gpu;
};

struct TeamState {
  Tuning tuning;
  Facts facts;
  std::optional<bool> has_kernel = {};  // whether every rank has the fused GEMM; unset until they are asked

  std::mutex mutex = {};
  // The cached choices. The key is the workload that all ranks share, this rank's widths, whether the ranks
  // agreed on the features, and the caller's number of pieces.
  std::map<std::tuple<Workload, std::vector<int64_t>, bool, int64_t>, Options> decisions = {};
  // The warm-ups that have run: a tuned choice for peer memory, and the form and pieces that replace it on
  // NCCL.
  std::set<std::tuple<const Choice*, Form, int64_t>> warmed_up = {};
  // The results of hosts_of(), by the serial numbers of its two transports.
  std::map<std::pair<int64_t, int64_t>, std::pair<int64_t, bool>> hosts = {};
};

struct Registry {
  std::mutex mutex;
  std::map<std::weak_ptr<Transport>, std::shared_ptr<TeamState>, std::owner_less<>> teams;
} registry;

std::shared_ptr<TeamState> remember(const std::shared_ptr<Transport>& team, Tuning tuning, Facts facts) {
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.teams, [](const auto& entry) { return entry.first.expired(); });
  return registry.teams[team] = std::shared_ptr<TeamState>(new TeamState{std::move(tuning), facts});
}

// Collective. Returns rank 0's GPU, with its card set to unknown if the ranks have different GPUs.
Gpu shared_gpu(Transport& setup, c10::Device device) {
  Gpu gpu = gpu_of(device);
  if (device.is_cpu()) return gpu;
  const std::vector<std::string> all = setup.share({reinterpret_cast<char*>(&gpu), sizeof(gpu)}, device);
  std::memcpy(&gpu, all[0].data(), sizeof(gpu));
  if (std::ranges::count(all, all[0]) != std::ssize(all)) gpu.card = Gpu::kUnknown;
  return gpu;
}

// Returns the team's settings, tuning and cached choices. The first call for a team is collective.
std::shared_ptr<TeamState> state_of(const std::shared_ptr<Transport>& team, c10::Device device) {
  {
    const std::lock_guard lock(registry.mutex);
    if (const auto found = registry.teams.find(team); found != registry.teams.end()) return found->second;
  }
  Transport& setup = team->for_one_off();
  const size_t form =
      setup.agree_on_setting("FUSEDTP_FORM", {"auto", "whole", "sliced", "ring", "fused"}, device);
  const bool ordered_sums = setup.agree_on_setting("FUSEDTP_SUMS", {"auto", "ordered"}, device);
  const Facts facts = {form ? std::optional(static_cast<Form>(form - 1)) : std::nullopt, ordered_sums,
                       shared_gpu(setup, device)};
  return remember(team, shared_tuning(team->facts(), device, setup, device), facts);
}

// Returns the rates on the team's own transport, and on the alternative one: peer memory for a team on NCCL,
// and NCCL for a team on peer memory.
std::pair<Machine, Machine> machines_for(const TeamState& state, const Workload& work, const Transport& team,
                                         const at::Tensor& like) {
  Machine own = state.tuning.machine(state.facts.gpu, work, team, like);
  const bool nccl = team.facts().collectives;
  own.ordered_sums = state.facts.ordered_sums || !nccl || like.is_cpu();
  if (like.is_cpu()) return {own, own};
  Machine other = with_links_of(
      published_rates(state.facts.gpu, like.element_size(), !nccl, work.problem.ranks, /*hosts=*/1), own);
  other.ordered_sums = state.facts.ordered_sums || nccl;
  return {own, other};
}

// Returns the most hosts that any of the operation's groups spans, and whether any of them is two-level (see
// Hosts). If the operation uses two groups, such as a row and a column, all ranks in the plane that those
// span must make the same choice. So the first call takes the maximum over both groups, collectively.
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

// Whether every rank of the team has the fused GEMM. The first call for a team is collective.
bool has_kernel(TeamState& state, Transport& team, c10::Device device) {
  if (!state.has_kernel) {
    const auto answers = team.for_one_off().share(has_fused_gemm(device) ? "y" : "n", device);
    state.has_kernel = std::ranges::count(answers, "y") == team.size();
  }
  return *state.has_kernel;
}

// An upper bound on the bytes that one rank sends to another in this operation's exchange.
int64_t pair_bytes(const Workload& work) {
  const Problem& problem = work.problem;
  const bool in_parts = problem.schedule == Schedule::kAllReduce && problem.ranks > 2;
  const int64_t rows = in_parts ? work.rows / problem.ranks + Pieces::kMost : work.rows;
  return work.samples * rows * problem.travelling * problem.element_size;
}

// The `pair_bytes` that suffice for every operation that the tuning moves to peer memory. All of it is
// allocated at once, since enlarging a buffer later would synchronise the device in the middle of a step.
int64_t room_for_verdict(const Tuning& tuning) {
  int64_t room = 0;
  for (const auto* choices : {&tuning.peer_forward, &tuning.peer_backward}) {
    for (Choice choice : *choices) {
      choice.problem.tokens *= kTokenReach;
      if (choice.form != Form::kWhole) room = std::max(room, pair_bytes(Workload(choice.problem)));
    }
  }
  return room;
}

// Returns the NCCL transport of a team on peer memory, or the peer transport of a team on NCCL. Returns null
// if peer memory is unavailable or has too little room for this operation.
std::shared_ptr<Transport> other_transport(const std::shared_ptr<Transport>& team, const Tuning& tuning,
                                           const Workload& own) {
  if (team->facts().lands_in_place) return {team, &team->for_one_off()};
  const int64_t room = team->peer_on_demand ? room_for_verdict(tuning) : -1;
  return pair_bytes(own) <= room ? team->peer_on_demand(room) : nullptr;
}

}  // namespace

void use_tuning(const std::shared_ptr<Transport>& team, c10::Device device, Tuning tuning) {
  Facts facts = state_of(team, device)->facts;
  facts.form.reset();
  remember(team, std::move(tuning), facts);
}

std::optional<Choice>& last_choice() {
  thread_local std::optional<Choice> choice;
  return choice;
}

std::string& last_transport() {
  thread_local std::string name;
  return name;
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

  const bool on_peer_memory = team->facts().lands_in_place && !like.is_cpu();
  const bool has_verdict =
      team->peer_on_demand && state->tuning.peer_forward.size() + state->tuning.peer_backward.size() > 0;
  TORCH_CHECK_VALUE(
      state->facts.form != Form::kFused || (on_peer_memory && has_kernel(*state, *team, like.device())),
      "fusedtp: FUSEDTP_FORM=fused needs FUSEDTP_TRANSPORT=peer, Hopper GPUs and a build with "
      "nvidia-cutlass, got ",
      team->facts().name, " on ", like.device().type());
  // has_kernel() is called even if this operation is not fusable. Its first call blocks the host, which a
  // later operation under CUDA graph capture could not do.
  work.fusable = (on_peer_memory || has_verdict) && has_kernel(*state, *team, like.device()) && own.fusable &&
                 problem.staying % 8 == 0;

  auto key = std::tuple(work, own.widths, staying > 0, count);
  auto found = state->decisions.find(key);
  if (found == state->decisions.end()) {
    if (state->decisions.size() >= kMostDecisions) state->decisions.clear();
    const Chooser chooser = {state->tuning,     work,
                             own.widths,        staying > 0,
                             state->facts.form, automatic() ? std::nullopt : std::optional(count)};
    const auto [machine, other] = machines_for(*state, work, *team, like);
    const Options options = chooser.options(machine, other);
    found = state->decisions.emplace(std::move(key), options).first;
  }

  const auto& [usual, other, verdict] = found->second;
  const std::shared_ptr<Transport> transport = other ? other_transport(team, state->tuning, own) : nullptr;
  Decided decided = transport ? *other : usual;
  decided.decision.transport = transport;
  if (transport && verdict &&
      state->warmed_up.emplace(verdict, usual.choice.form, usual.choice.pieces).second) {
    decided.decision.warm_up = std::make_shared<Decision>(usual.decision);
  }
  last_choice() = decided.choice;
  last_transport() = (transport ? transport : team)->facts().name;
  return decided.decision;
}

}  // namespace fusedtp
