#include "cost/machine.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fusedtp {
namespace {

// The tile shapes that a GEMM library picks from. Smaller tiles fill a wave with a smaller GEMM, but are less
// efficient, since they reuse less of what they load.
struct Tile {
  double rows, columns, efficiency;
};
constexpr Tile kTiles[] = {{128, 256, 1}, {256, 128, 1}, {128, 128, 0.9}, {64, 128, 0.7}};

// A GEMM's duration with the best tile shape and in whole waves, as the multiply-adds that one multiprocessor
// could do in that time, divided by k.
double in_waves(double batch, double m, double n, int64_t multiprocessors) {
  double best = INFINITY;
  for (const auto& [rows, columns, efficiency] : kTiles) {
    const double tiles = batch * std::ceil(m / rows) * std::ceil(n / columns);
    best = std::min(best, std::ceil(tiles / multiprocessors) * rows * columns / efficiency);
  }
  return best;
}

}  // namespace

Machine Machine::with_instant_links() const {
  Machine instant = *this;
  instant.bandwidth = 1e30;
  instant.pair_bandwidth = pair_bandwidth ? 1e30 : 0;
  instant.latency = 0;
  instant.collectives = {};
  return instant;
}

double Links::to_all(int64_t ranks, int64_t crossings) const {
  return crossings ? (ranks - 1) / std::max(crossings / between, (ranks - 1 - crossings) / inside) : inside;
}

// NCCL's channels together could fill the link twice. NCCL divides them evenly among the ranks, whose number
// it rounds up to a power of two.
double Links::to_one(int64_t ranks, int64_t crossings) const {
  return crossings ? between : std::min(2 * inside / std::bit_ceil<uint64_t>(ranks), inside);
}

// The host takes about twice as long to launch a kernel as the GPU does to start it.
void Clock::launch() {
  compute += machine_.launch;
  if (machine_.host) host += 2 * machine_.launch;
}

void Clock::gemm(double batch, double m, double n, double k, bool adds) {
  const double rows = batch * m;
  const double traffic =
      machine_.memory ? (rows * (k + n * (1 + adds)) + n * k) * element_size_ / machine_.memory : 0;
  launch();
  if (machine_.multiprocessors == 0) {
    const double row = 2 * n * k / machine_.flops + machine_.streaming * (n + k) * element_size_;
    compute += std::max((rows + machine_.idle_rows) * row, traffic);
    return;
  }
  const auto on = [&](int64_t multiprocessors) {
    return std::max(
        in_waves(batch, m, n, multiprocessors) * 2 * k * machine_.multiprocessors / machine_.flops, traffic);
  };
  const double alone = on(machine_.multiprocessors);
  if (link <= compute || alone == 0) {
    compute += alone;
    return;
  }
  const double crowded = on(std::max<int64_t>(machine_.multiprocessors - machine_.nccl_multiprocessors, 1));
  const double done_meanwhile = std::min((link - compute) / crowded, 1.0);
  compute += done_meanwhile * crowded + (1 - done_meanwhile) * alone;
}

void Clock::work(double seconds) {
  const double lost = machine_.share_of_nccl(), transferring = std::max(link - compute, 0.0);
  const bool outlasts = seconds >= transferring * (1 - lost);
  compute += outlasts ? seconds + transferring * lost : seconds / (1 - lost);
}

double Clock::tile(double rows, double columns, double k) const {
  const Tile* tile =
      std::ranges::find_if(kTiles, [&](const Tile& t) { return t.rows == rows && t.columns == columns; });
  return 2 * rows * columns * k * machine_.multiprocessors / (machine_.flops * tile->efficiency);
}

void Clock::pass(double elements) {
  if (!machine_.memory) return;
  launch();
  compute += elements * element_size_ / machine_.memory;
}

double Clock::send(double elements, int64_t peers) {
  const double rate = machine_.pair_bandwidth ? std::min(machine_.bandwidth, peers * machine_.pair_bandwidth)
                                              : machine_.bandwidth;
  const double calls = machine_.copy_engines ? peers : 1;
  host += calls * machine_.host;
  return link += calls * machine_.latency + elements * element_size_ / rate;
}

double Clock::send(Collective kind, double elements, int64_t ranks) {
  const Fit& fit = machine_.collectives[kind];
  if (!fit.gigabytes) return send(elements, ranks - 1);
  host += machine_.host;
  return link += fit.seconds(elements * element_size_);
}

}  // namespace fusedtp
