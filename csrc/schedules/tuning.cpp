#include "schedules/tuning.h"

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

// Round figures for the links of an H100.
Machine with_links(Machine machine, bool nccl, int64_t ranks, int64_t hosts) {
  machine.copy_engines = !nccl;
  machine.latency = nccl ? 1.2e-5 : 5e-6;
  machine.nccl_multiprocessors = nccl ? 24 : 0;
  // Of the shards that a rank needs, one from each other host crosses its own network link.
  machine.bandwidth = kLinksOfAnH100.to_all(ranks, hosts - 1);
  machine.pair_bandwidth = nccl || hosts > 1 ? kLinksOfAnH100.to_one(ranks, hosts - 1) : 0;
  return machine;
}

}  // namespace

Machine round_figures_for_an_h100(int64_t element_size, bool nccl, int64_t ranks, int64_t hosts) {
  Machine machine = {element_size == 2 ? 6.5e14 : 5e13, 0, 0, 4e-6, 0};
  machine.memory = 2.6e12;
  machine.multiprocessors = 132;
  return with_links(machine, nccl, ranks, hosts);
}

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

Machine Tuning::machine(const Workload& work, const Transport& team, const at::Tensor& like) const {
  const int64_t size = like.element_size();
  const auto round_figures = [&](int64_t ranks, int64_t hosts) {
    return like.is_cpu() ? round_figures_for_a_core(team, size)
                         : round_figures_for_an_h100(size, team.facts().collectives, ranks, hosts);
  };
  const Machine round = round_figures(work.problem.ranks, work.hosts);
  const auto found = std::find_if(rates.rbegin(), rates.rend(),
                                  [&](const Rates& entry) { return entry.element_size == size; });
  if (found == rates.rend()) return round;

  // Format 1 of the tuning file has none of these.
  Machine measured = found->machine;
  if (!measured.memory) measured.memory = round.memory;
  if (!measured.nccl_multiprocessors) measured.nccl_multiprocessors = round.nccl_multiprocessors;
  measured.copy_engines = round.copy_engines;
  if (round.copy_engines) measured.latency = std::max(measured.latency / (team.size() - 1), round.latency);
  if (!round.pair_bandwidth) return measured;

  // The links were measured over the whole team. One line of a grid has fewer peers to share NCCL's channels,
  // and may span fewer hosts.
  const Machine of_team = round_figures(team.size(), team.hosts().count());
  const double share = measured.pair_bandwidth ? measured.pair_bandwidth / of_team.pair_bandwidth
                                               : measured.bandwidth / of_team.bandwidth;
  measured.pair_bandwidth = share * round.pair_bandwidth;
  measured.bandwidth *= round.bandwidth / of_team.bandwidth;
  return measured;
}

Machine with_nccl(const Machine& machine, const Problem& problem) {
  return with_links(machine, /*nccl=*/true, problem.ranks, 1);
}

Machine with_copy_engines(const Machine& machine) {
  return with_links(machine, /*nccl=*/false, 1, 1);
}

Tuning shared_tuning(const Transport::Facts& facts, c10::Device device, Transport& carrier,
                     c10::Device carried_on) {
  Tuning tuning = carrier.rank() == 0 ? stored_tuning(facts, device) : Tuning{};
  take_rank_0s(tuning.rates, carrier, carried_on);
  for (auto* choices : {&tuning.choices, &tuning.peer_forward, &tuning.peer_backward})
    take_rank_0s(*choices, carrier, carried_on);
  take_rank_0s(&tuning.nccl_max_ctas, 1, carrier, carried_on);
  return tuning;
}

}  // namespace fusedtp
