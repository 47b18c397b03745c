#include "schedules/tuning.h"

#include <bit>
#include <cstring>
#include <mutex>

namespace fusedtp {
namespace {

// A tuned choice also serves token counts within this factor of its own.
constexpr double kTokenReach = 1.25;
constexpr int64_t kMostEntries = 1 << 16;

// Never destroyed: it holds a Python object, and the interpreter is gone by then.
struct Source {
  std::mutex mutex;
  std::shared_ptr<TuningSource> function;
}& source = *new Source;

template <typename Entry>
void take_rank_0s(Entry* entries, size_t count, Transport& carrier, c10::Device device) {
  if (count == 0) return;
  const std::string bytes =
      carrier.share({reinterpret_cast<const char*>(entries), count * sizeof(Entry)}, device)[0];
  std::memcpy(entries, bytes.data(), bytes.size());
}

Machine round_figures_for_a_core(const Transport& team, double element_size) {
  const double flops = 4e11 / std::max(element_size, 4.0);
  return team.facts().lands_in_place ? Machine{flops, 1e10, 5e-6, 3e-5, 10}
                                     : Machine{flops, 0, 5e-5, 3e-5, 10};
}

Machine round_figures_for_an_h100(const Transport& team, double element_size, int64_t ranks, int64_t hosts) {
  constexpr double kNvlink = 3.2e11, kNetwork = 4e10;
  constexpr double kAllChannels = 32 * 2e10;  // NCCL deals them out among a power of two of peers
  Machine machine = {element_size == 2 ? 6.5e14 : 5e13, kNvlink, 1.2e-5, 4e-6, 0};
  machine.memory = 2.6e12;
  machine.multiprocessors = 132;
  if (!team.facts().collectives) return machine;  // copy engines

  machine.nccl_multiprocessors = 24;
  machine.pair_bandwidth = std::min(kAllChannels / std::bit_ceil<uint64_t>(ranks), kNvlink);
  if (hosts > 1) {  // of the shards that a rank needs, one from each other host crosses its own network link
    machine.bandwidth = (ranks - 1) / std::max((hosts - 1) / kNetwork, (ranks - hosts) / kNvlink);
    machine.pair_bandwidth = kNetwork;
  }
  return machine;
}

}  // namespace

const Choice* Tuning::find(const Problem& problem) const {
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
                         : round_figures_for_an_h100(team, size, ranks, hosts);
  };
  const Machine round = round_figures(work.problem.ranks, work.hosts);
  const auto found = std::find_if(rates.rbegin(), rates.rend(),
                                  [&](const Rates& entry) { return entry.element_size == size; });
  if (found == rates.rend()) return round;

  // Format 1 of the tuning file has none of these.
  Machine measured = found->machine;
  if (!measured.memory) measured.memory = round.memory;
  if (!measured.nccl_multiprocessors) measured.nccl_multiprocessors = round.nccl_multiprocessors;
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

void set_tuning_source(TuningSource function) {
  const std::lock_guard lock(source.mutex);
  source.function = std::make_shared<TuningSource>(std::move(function));
}

Tuning shared_tuning(const Transport::Facts& facts, c10::Device device, Transport& carrier,
                     c10::Device carried_on) {
  std::unique_lock lock(source.mutex);
  const auto function = source.function;
  lock.unlock();

  Tuning tuning = function && carrier.rank() == 0 ? (*function)(facts, device) : Tuning{};
  int64_t head[] = {std::min<int64_t>(tuning.rates.size(), kMostEntries),
                    std::min<int64_t>(tuning.choices.size(), kMostEntries), tuning.nccl_max_ctas};
  take_rank_0s(head, std::size(head), carrier, carried_on);
  for (int64_t count : {head[0], head[1]}) {
    TORCH_CHECK_VALUE(0 <= count && count <= kMostEntries, "fusedtp: expected at most ", kMostEntries,
                      " tuning entries from rank 0, got ", count);
  }
  tuning.rates.resize(head[0]);
  tuning.choices.resize(head[1]);
  tuning.nccl_max_ctas = head[2];
  take_rank_0s(tuning.rates.data(), tuning.rates.size(), carrier, carried_on);
  take_rank_0s(tuning.choices.data(), tuning.choices.size(), carrier, carried_on);
  return tuning;
}

}  // namespace fusedtp
