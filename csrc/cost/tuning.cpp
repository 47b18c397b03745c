#include "cost/tuning.h"

#include <cstring>

namespace fusedtp {
namespace {

constexpr int64_t kMostEntries = 1 << 16;

template <typename Entry>
void take_rank_0s(Entry* entries, size_t count, Transport& carrier, c10::Device device) {
  if (count == 0) return;
  const std::string bytes =
      carrier.share({reinterpret_cast<const char*>(entries), count * sizeof(Entry)}, device)[0];
  std::memcpy(entries, bytes.data(), bytes.size());
}

template <typename Entry>
void take_rank_0s(std::vector<Entry>& entries, Transport& carrier, c10::Device device) {
  int64_t count = std::min<int64_t>(entries.size(), kMostEntries);
  take_rank_0s(&count, 1, carrier, device);
  TORCH_CHECK_VALUE(0 <= count && count <= kMostEntries, "fusedtp: expected at most ", kMostEntries,
                    " tuning entries from rank 0, got ", count);
  entries.resize(count);
  take_rank_0s(entries.data(), count, carrier, device);
}

Machine round_figures_for_a_core(const Transport& team, double element_size) {
  const double flops = 4e11 / std::max(element_size, 4.0);
  return team.facts().lands_in_place ? Machine{flops, 1e10, 5e-6, 3e-5, 10}
                                     : Machine{flops, 0, 5e-5, 3e-5, 10};
}

}  // namespace

const Choice* nearest_choice(const std::vector<Choice>& choices, const Problem& problem) {
  const Choice* nearest = nullptr;
  double reach = kTokenReach;
  for (const Choice& choice : choices) {
    Problem alike = problem;
    alike.tokens = choice.problem.tokens;
    const auto [fewer, more] = std::minmax(problem.tokens, alike.tokens);
    if (alike != choice.problem || fewer == 0 || more > reach * fewer) continue;
    nearest = &choice;
    reach = static_cast<double>(more) / fewer;
  }
  return nearest;
}

Machine Tuning::machine(const Gpu& gpu, const Workload& work, const Transport& team,
                        const at::Tensor& like) const {
  const int64_t size = like.element_size();
  const auto round_figures = [&](int64_t ranks, int64_t hosts) {
    return like.is_cpu() ? round_figures_for_a_core(team, size)
                         : published_rates(gpu, size, team.facts().collectives, ranks, hosts);
  };
  const Machine round = round_figures(work.problem.ranks, work.hosts);
  const auto found = std::find_if(rates.rbegin(), rates.rend(),
                                  [&](const Rates& entry) { return entry.element_size == size; });
  if (found == rates.rend()) return round;

  // Older formats of the tuning file lack these fields, so the estimates fill them in.
  Machine measured = found->machine;
  if (!measured.memory) measured.memory = round.memory;
  if (!measured.nccl_multiprocessors) measured.nccl_multiprocessors = round.nccl_multiprocessors;
  if (!measured.host) measured.host = round.host;
  measured.copy_engines = round.copy_engines;
  if (round.copy_engines) measured.latency = std::max(measured.latency / (team.size() - 1), round.latency);
  if (!round.pair_bandwidth) return measured;

  // The links were measured over the whole team, so their rates are rescaled for this operation's group. One
  // axis of a grid has fewer peers to share NCCL's channels, and may span fewer hosts.
  const Machine of_team = round_figures(team.size(), team.hosts().count());
  if (work.problem.ranks != team.size()) measured.collectives = {};
  const double share = measured.pair_bandwidth ? measured.pair_bandwidth / of_team.pair_bandwidth
                                               : measured.bandwidth / of_team.bandwidth;
  measured.pair_bandwidth = share * round.pair_bandwidth;
  measured.bandwidth *= round.bandwidth / of_team.bandwidth;
  return measured;
}

Tuning shared_tuning(const Transport::Facts& facts, c10::Device device, Transport& carrier,
                     c10::Device carried_on) {
  Tuning tuning = carrier.rank() == 0 ? stored_tuning(facts, device) : Tuning{};
  take_rank_0s(tuning.rates, carrier, carried_on);
  for (auto* choices : {&tuning.choices, &tuning.peer_forward, &tuning.peer_backward})
    take_rank_0s(*choices, carrier, carried_on);
  take_rank_0s(&tuning.nccl, 1, carrier, carried_on);
  return tuning;
}

}  // namespace fusedtp
