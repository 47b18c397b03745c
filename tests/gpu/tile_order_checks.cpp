// Runs the fused GEMM's tile order, its counting, and its gate against simulated peers. Exits with the first
// broken promise.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "kernels/fused/tile_order.h"

using namespace fusedtp::fused;

namespace {

constexpr int kStride = 3;
constexpr int64_t kPauseNs = 100;

std::mt19937 generator;

int below(int limit) {
  return generator() % limit;
}

void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::puts(otherwise);
  std::exit(1);
}

Shards random_shards() {
  Shards shards = {};
  shards.ranks = 1 + below(kMaxRanks);
  shards.rank = below(shards.ranks);
  shards.samples = 1 + below(2) * below(5);
  const int sizes[] = {1 + below(kTileRows), 1 + below(12 * kTileRows), 2 * kTileRows * (1 + below(8))};
  shards.rows = sizes[below(3)];
  const int pieces = 1 + below(below(4) ? 4 : kMaxPieces);
  const bool even = below(2);
  std::set<int> ends = {shards.tokens()};
  for (int i = 1; i < pieces; ++i) ends.insert(even ? shards.tokens() * i / pieces : below(shards.tokens()));
  ends.erase(0);
  for (int end : ends) shards.piece_ends[shards.pieces++] = end;
  return shards;
}

// The pieces that a tile's rows lie in. It looks at each token, unlike the code under test.
std::set<int> pieces_of(const Shards& shards, const Tile& tile) {
  std::set<int> pieces;
  const int* ends = shards.piece_ends;
  for (int row = tile.row * kTileRows; row < std::min((tile.row + 1) * kTileRows, shards.rows); ++row)
    pieces.insert(std::upper_bound(ends, ends + shards.pieces, tile.sample * shards.rows + row) - ends);
  return pieces;
}

struct GaveUp {
  int rank, shard;
};

// The slowest peers there can be: a piece lands only while the gate pauses.
struct Peers {
  explicit Peers(const Shards& shards) : shards(shards) {
    // Counters that are about to wrap, as unsigned and as signed numbers.
    const uint32_t edges[] = {0u, 0x80000000u, static_cast<uint32_t>(generator())};
    for (int s = 0; s < shards.ranks; ++s)
      flags[s * kStride] = arrivals.before[s] = edges[below(3)] - below(4);
  }

  int landed(int shard) const { return flags[shard * kStride] - arrivals.before[shard]; }

  uint32_t acquire(const uint32_t* flag) {
    const int shard = (flag - flags) / kStride;
    require((flag - flags) % kStride == 0 && shard < shards.ranks && shard != shards.rank,
            "read a wrong flag");
    acquired[shard] = landed(shard);
    return *flag;
  }

  void fence_loads() { std::copy_n(acquired, kMaxRanks, loadable); }
  int64_t now_ns() const { return time; }

  void pause() {
    time += kPauseNs;
    require(++pauses < 1'000'000, "waited for ever");
    const int shard = below(shards.ranks);
    if (shard != dead && landed(shard) < shards.pieces) ++flags[shard * kStride];
  }

  [[noreturn]] void give_up(int rank, int shard, int) { throw GaveUp{rank, shard}; }

  const Shards& shards;
  uint32_t flags[kMaxRanks * kStride] = {};
  Arrivals arrivals = {flags, kStride, 1'000'000, {}};
  int acquired[kMaxRanks] = {}, loadable[kMaxRanks] = {}, dead = -1, pauses = 0;
  int64_t time = 1ll << 60;
};

void check_order(const Shards& shards, bool gathers, int columns) {
  const TileOrder order(shards, gathers, columns);
  const int high = (shards.rows + kTileRows - 1) / kTileRows;
  std::set<std::tuple<int, int, int, int>> seen;
  // Where pieces are equal and hold whole bands, no tile overtakes a piece. Elsewhere it may, within its
  // band.
  const int piece_rows = shards.tokens() / shards.pieces, turn_rows = kClusterBlocks * kTileRows;
  bool regular = shards.rows % kTileRows == 0 && piece_rows % turn_rows == 0 &&
                 (piece_rows <= kMaxBand * turn_rows || piece_rows % (kMaxBand * turn_rows) == 0);
  for (int i = 0; i < shards.pieces; ++i) regular &= shards.piece_ends[i] == (i + 1) * piece_rows;
  std::pair<int, int> latest_piece;
  int latest_place = 0;

  for (int turn = 0; turn < order.size(); ++turn) {
    require(order.at(shards, turn, 0).column == order.at(shards, turn, 1).column,
            "a cluster has two columns");
    for (int block = 0; block < kClusterBlocks; ++block) {
      const Tile tile = order.at(shards, turn, block);
      if (tile.begin == tile.end) {
        require(tile.row >= high && tile.shard == shards.rank, "a filler tile has rows, or waits");
        continue;
      }
      require(tile.shard < shards.ranks && tile.sample < shards.samples && tile.row < high &&
                  tile.column < columns &&
                  seen.emplace(tile.shard, tile.sample, tile.row, tile.column).second,
              "a tile is not visited once");
      const int distance = gathers ? shards.rank - tile.shard : tile.shard - shards.rank - 1;
      const int step = (distance + shards.ranks) % shards.ranks;
      const int place = (step * shards.samples + tile.sample) * high + tile.row;
      const std::pair piece = {step, *pieces_of(shards, tile).rbegin()};
      require(step == tile.step && latest_place - place < kMaxBand * kClusterBlocks &&
                  (!regular || piece >= latest_piece),
              "out of the order of the ring");
      latest_place = std::max(latest_place, place);
      latest_piece = piece;
    }
  }
  require(std::ssize(seen) == shards.ranks * shards.samples * high * columns, "a tile is not visited once");
}

void check_counters(const Shards& shards, int columns) {
  const TileOrder order(shards, /*gathers=*/false, columns);
  std::vector<int> counts((shards.ranks - 1) * shards.pieces);
  for (int at = 0; at < order.size() * kClusterBlocks; ++at) {
    const Tile tile = order.at(shards, at / kClusterBlocks, at % kClusterBlocks);
    std::set<int> counted;
    for_each_counter(shards, tile, [&](int counter) {
      require(counter < std::ssize(counts) && shards.shard_at(counter / shards.pieces, false) == tile.shard,
              "counted for a wrong piece");
      counted.insert(counter % shards.pieces);
      ++counts[counter];
    });
    require(tile.shard == shards.rank || counted == pieces_of(shards, tile), "counted for a wrong piece");
  }
  for (int at = 0; at < std::ssize(counts); ++at)
    require(counts[at] == shards.tiles_in_piece(at % shards.pieces) * columns, "a counter ends elsewhere");
}

// Goes through the tiles of block `first`, out of `blocks` blocks.
void run_block(const Shards& shards, int columns, int first, int blocks, Peers& peers) {
  const TileOrder order(shards, /*gathers=*/true, columns);
  Gate gate;
  for (int at = first; at < order.size() * kClusterBlocks; at += blocks) {
    const Tile tile = order.at(shards, at / kClusterBlocks, at % kClusterBlocks);
    const int needed = tile.shard == shards.rank ? 0 : *pieces_of(shards, tile).rbegin() + 1;
    const bool ready = peers.landed(tile.shard) >= needed;
    const int pauses = peers.pauses;
    gate.wait(shards, peers.arrivals, tile.shard, tile.end - 1, peers);
    require(!ready || peers.pauses == pauses, "waited for more than the tile needs");
    require(peers.landed(tile.shard) >= needed, "handed out before its flags");
    require(peers.loadable[tile.shard] >= needed, "handed out without a fence");
  }
}

void check_gate(const Shards& shards, int columns) {
  Peers peers(shards);
  const int blocks = kClusterBlocks * (1 + below(7));
  try {
    run_block(shards, columns, below(blocks), blocks, peers);
  } catch (const GaveUp&) {
    require(false, "gave up on a live peer");
  }
}

void check_timeout(const Shards& shards, int columns) {
  if (shards.ranks == 1) return;
  Peers peers(shards);
  peers.dead = (shards.rank + 1 + below(shards.ranks - 1)) % shards.ranks;
  for (int s = 0; s < shards.ranks; ++s) peers.flags[s * kStride] += s == peers.dead ? 0 : shards.pieces;
  try {
    run_block(shards, columns, 0, 1, peers);
    require(false, "did not notice a dead peer");
  } catch (const GaveUp& report) {
    const int64_t waited = peers.pauses * kPauseNs, timeout = peers.arrivals.timeout_ns;
    require(waited >= timeout && waited <= timeout + 2 * kPauseNs, "missed the timeout");
    require(report.rank == shards.rank && report.shard == peers.dead, "blamed the wrong rank");
  }
}

}  // namespace

int main() {
  for (int round = 0; round < 1000; ++round) {
    const Shards shards = random_shards();
    const int columns = 1 + below(4);
    for (bool gathers : {true, false}) check_order(shards, gathers, columns);
    check_counters(shards, columns);
    check_gate(shards, columns);
    check_timeout(shards, columns);
  }
}
