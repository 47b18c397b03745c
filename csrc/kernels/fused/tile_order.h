// The order in which the fused GEMM computes its output tiles, which piece each tile waits for in a gather,
// and which counters it raises in a scatter. This is plain C++, so that the tests can run it on the host.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef __CUDACC__
#define FUSEDTP_DEVICE __device__ __forceinline__
#else
#define FUSEDTP_DEVICE inline
#endif

namespace fusedtp::fused {

constexpr int kMaxRanks = 8, kMaxPieces = 64;
constexpr int kTileRows = 128;
constexpr int kWideTile = 256, kNarrowTile = 128;  // columns
// The blocks in a cluster. Their tiles lie in the same column, so they share their loads of the weight.
constexpr int kClusterBlocks = 2;
// A band is a group of tile rows that go through all columns together, so that they share the weight in L2.
// This is its greatest height, in clusters.
constexpr int kMaxBand = 4;

// Each rank's shard is [samples, rows] tokens, and is sent in pieces of consecutive tokens. No piece is
// empty.
struct Shards {
  int rank, ranks, samples, rows, pieces;
  int piece_ends[kMaxPieces];

  constexpr int tokens() const { return samples * rows; }
  constexpr int tiles_in_sample() const { return (rows + kTileRows - 1) / kTileRows; }

  // The rank whose shard is multiplied at this step of the ring. A gather starts with this rank's own shard,
  // and a scatter ends with it.
  constexpr int shard_at(int step, bool gathers) const {
    return (gathers ? rank + ranks - step : rank + 1 + step) % ranks;
  }

  constexpr int piece_of(int token) const {
    int piece = 0;
    while (piece_ends[piece] <= token) ++piece;
    return piece;
  }

  // The number of tiles in one column that hold tokens of this piece. A tile that spans several pieces counts
  // for each of them.
  constexpr int tiles_in_piece(int piece) const {
    const auto tile_of = [&](int token) {
      return token / rows * tiles_in_sample() + token % rows / kTileRows;
    };
    return tile_of(piece_ends[piece] - 1) - tile_of(piece ? piece_ends[piece - 1] : 0) + 1;
  }
};

// The output tile that one block computes. It lies within one sample of one shard.
struct Tile {
  int step, shard, sample;
  int row, column;  // in tiles
  // Its tokens within the shard. The range is empty for the padding tile that fills the last cluster if the
  // number of tile rows is odd.
  int begin, end;
};

// Maps turns to tiles. A turn is one tile for each block of a cluster, and turns are numbered in the order in
// which their shards are sent.
class TileOrder {
 public:
  TileOrder() = default;

  TileOrder(const Shards& shards, bool gathers, int columns)
      : gathers_(gathers),
        columns_(columns),
        in_shard_(shards.samples * shards.tiles_in_sample()),
        height_((shards.ranks * in_shard_ + kClusterBlocks - 1) / kClusterBlocks),
        // A band is no taller than a piece, or a piece's tiles would be interleaved with the next piece's.
        band_(std::clamp(in_shard_ / shards.pieces / kClusterBlocks, 1, kMaxBand)) {}

  constexpr int size() const { return height_ * columns_; }

  FUSEDTP_DEVICE Tile at(const Shards& shards, int turn, int block) const {
    const int above = turn / (band_ * columns_) * band_;
    const int height = height_ - above < band_ ? height_ - above : band_;
    turn -= above * columns_;
    const int place = (above + turn % height) * kClusterBlocks + block, column = turn / height;
    const int step = place / in_shard_;
    if (step == shards.ranks) return {step, shards.rank, 0, shards.tiles_in_sample(), column, 0, 0};

    const int sample = place % in_shard_ / shards.tiles_in_sample(), row = place % shards.tiles_in_sample();
    const int first = sample * shards.rows, last = (row + 1) * kTileRows;
    return {step,
            shards.shard_at(step, gathers_),
            sample,
            row,
            column,
            first + row * kTileRows,
            first + (last < shards.rows ? last : shards.rows)};
  }

 private:
  bool gathers_ = false;
  int columns_ = 0, in_shard_ = 0, height_ = 0, band_ = 0;
};

// A scatter has a counter for each piece of each other rank's shard. Calls `count` with the index of each
// counter whose piece has tokens in this tile.
template <typename Count>
FUSEDTP_DEVICE void for_each_counter(const Shards& shards, const Tile& tile, Count count) {
  if (tile.shard == shards.rank) return;
  const int last = shards.piece_of(tile.end - 1);
  for (int piece = shards.piece_of(tile.begin); piece <= last; ++piece)
    count(tile.step * shards.pieces + piece);
}

// Piece i of rank s's shard has landed once int32_t(flags[s * flag_stride] - before[s]) > i.
struct Arrivals {
  const uint32_t* flags;
  int64_t flag_stride;
  int64_t timeout_ns;  // of each wait
  uint32_t before[kMaxRanks];
};

// Makes a thread of a gather wait until the tokens that it is about to read have arrived. `Machine` provides
// acquire(flag), now_ns(), pause(), fence_loads(), and give_up(rank, shard, piece), which does not return.
class Gate {
 public:
  // Waits for the piece that holds `last_token`. A shard's pieces arrive in order, so all earlier tokens have
  // then arrived too.
  template <typename Machine>
  FUSEDTP_DEVICE void wait(const Shards& shards, const Arrivals& arrivals, int shard, int last_token,
                           Machine& machine) {
    if (shard == shards.rank) return;
    const int piece = shards.piece_of(last_token);
    if (shard == shard_ && landed_ > piece) return;

    const uint32_t* flag = arrivals.flags + shard * arrivals.flag_stride;
    const int64_t start = machine.now_ns();
    // The clock is read before the flag: a kernel that was descheduled looks once more before it gives up.
    for (bool late = false;; late = machine.now_ns() - start > arrivals.timeout_ns) {
      landed_ = static_cast<int32_t>(machine.acquire(flag) - arrivals.before[shard]);
      if (landed_ > piece) break;
      if (late) machine.give_up(shards.rank, shard, piece);
      machine.pause();
    }
    shard_ = shard;
    machine.fence_loads();
  }

 private:
  // The last flag that was read: its shard, and how many pieces had arrived. It saves most tiles from reading
  // a flag.
  int shard_ = -1, landed_ = 0;
};

}  // namespace fusedtp::fused
