#include "cost/fused_model.h"

#include <cmath>
#include <numeric>

#include "schedules/tiles.h"

namespace fusedtp {

void play_fused_gemm(Clock& clock, const Workload& work, int64_t pieces, int64_t tile_columns) {
  const Problem& problem = work.problem;
  const bool gathers = problem.schedule == Schedule::kGather;
  const auto tiles = [](double extent, double side) { return std::ceil(extent / side); };
  const double staying = std::accumulate(work.widths.begin(), work.widths.end(), 0.0);
  double across = gathers ? 0 : tiles(problem.travelling, tile_columns);
  for (size_t i = 0; gathers && i < work.widths.size(); ++i) across += tiles(work.widths[i], tile_columns);
  const int64_t shard = work.samples * work.rows;
  const double turns_in_shard = work.samples * tiles(work.rows, fused::kTileRows) / fused::kClusterBlocks;
  const double tile = clock.tile(fused::kTileRows, tile_columns, gathers ? problem.travelling : staying);

  // The time at which each thread-block cluster is next idle.
  std::vector<double> idle(std::max<int64_t>(clock.machine().multiprocessors / fused::kClusterBlocks, 1),
                           clock.compute + clock.machine().launch);
  int64_t turn = 0, reached = 0;
  double end = 0;
  const auto multiply = [&](int64_t tokens, double ready) {
    // A cluster's two tiles may lie in different pieces. In a gather that cluster waits for both pieces, and
    // in a scatter both pieces wait for that cluster.
    const double rows = turns_in_shard * (reached += tokens) / shard;
    const bool last = reached == shard * problem.ranks;
    for (; turn < (gathers && !last ? std::floor(rows) : std::ceil(rows)) * across; ++turn) {
      double& cluster = idle[turn % idle.size()];
      end = std::max(end, cluster = std::max(cluster, ready) + tile);
    }
  };

  const auto lengths = taper(shard, pieces, (gathers ? gather_taper : scatter_taper)(problem.ranks));
  if (gathers) multiply(shard, 0);
  for (int64_t step = 1; step < problem.ranks; ++step) {
    for (int64_t tokens : lengths) {
      if (!gathers) multiply(tokens, 0);
      if (!gathers) clock.link = std::max(clock.link, end);
      const double lands = clock.send(1.0 * tokens * problem.travelling, 1);
      if (gathers) multiply(tokens, lands);
    }
  }
  if (!gathers) multiply(shard, 0);
  clock.pass(problem.tokens * (problem.travelling + staying) + problem.travelling * staying);
  clock.wait(end);
}

}  // namespace fusedtp
