// Stands in for the fused GEMM, with the real tile order and gate.
#include <unistd.h>

#include <array>
#include <chrono>

#include "aten.h"
#include "emulator.h"
#include "h100.h"
#include "kernels/fused/gemm.h"

namespace fusedtp::fused {
namespace {

namespace h100 = emulator::h100;
using emulator::Matrix;
using emulator::Work;

constexpr int kClusters = h100::kMultiprocessors / 2;

struct Host {
  uint32_t acquire(const uint32_t* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
  int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  void pause() { usleep(100); }
  void fence_loads() {}
  void give_up(int rank, int shard, int) {
    emulator::fail("rank %d timed out in the fused GEMM, waiting for rank %d", rank, shard);
  }
};

Matrix matrix(const void* start, int64_t rows, int64_t columns, int64_t stride) {
  return {static_cast<uint16_t*>(const_cast<void*>(start)), rows, columns, stride};
}

// At most a tile's side of rows.
Matrix tile_rows(const Matrix& whole, int tile) {
  const int64_t first = int64_t{tile} * kTile;
  return {whole.start + first * whole.stride, std::min<int64_t>(kTile, whole.rows - first), whole.columns,
          whole.stride};
}

Matrix tile_columns(const Matrix& whole, int tile) {
  if (!whole.start) return whole;
  const int64_t first = int64_t{tile} * kTile;
  return {whole.start + first, whole.rows, std::min<int64_t>(kTile, whole.columns - first), whole.stride};
}

void touch(Work& work, const Matrix& matrix, bool writes) {
  const size_t row_bytes = matrix.columns * sizeof(*matrix.start);
  if (matrix.stride == matrix.columns) return work.touches(matrix.start, matrix.rows * row_bytes, writes);
  for (int64_t row = 0; row < matrix.rows; ++row)
    work.touches(matrix.start + row * matrix.stride, row_bytes, writes);
}

// On the modelled clock a tile waits for the shard of its first row.
void after_arrival(Work& work, const Shards& shards, Tile tile) {
  const int shard = tile.row * kTile / shards.rows;
  if (shard == shards.rank) return;
  const int rows = std::min((tile.row + 1) * kTile - shard * shards.rows, shards.rows);
  const int piece =
      std::lower_bound(shards.piece_ends, shards.piece_ends + shards.pieces, rows) - shards.piece_ends;
  work.after_flag(shards.flags + shard * shards.flag_stride, shards.before[shard] + piece + 1);
}

// By its end the GEMM has seen each peer's last piece land, so what was written before that flag is no race.
void after_all_arrivals(Work& work, const Shards& shards) {
  const int last =
      std::lower_bound(shards.piece_ends, shards.piece_ends + shards.pieces, shards.rows) - shards.piece_ends;
  for (int shard = 0; shard < shards.ranks; ++shard) {
    if (shard == shards.rank) continue;
    const uint32_t* flag = shards.flags + shard * shards.flag_stride;
    work.after_flag(flag, shards.before[shard] + last + 1);
    work.reads(flag, sizeof(*flag));
  }
}

}  // namespace

template <cuda::Dtype>
const char* load(int* clusters) {
  *clusters = 2;
  return nullptr;
}

template <cuda::Dtype kDtype>
const char* launch(const Gemm& gemm, int /*clusters*/, int /*device*/, void* stream) {
  const int64_t rows = int64_t{gemm.shards.ranks} * gemm.shards.rows;
  const Matrix a = matrix(gemm.a, rows, gemm.depth, gemm.a_stride);
  const Matrix weight = matrix(gemm.weight, gemm.columns, gemm.depth, gemm.weight_stride);
  const Matrix bias = matrix(gemm.bias, 1, gemm.columns, gemm.columns);
  const Matrix out = matrix(gemm.out, rows, gemm.columns, gemm.out_stride);

  Work work(stream, "the fused GEMM");
  const double start = work.ready,
               tile_seconds = 2.0 * kTile * kTile * gemm.depth / (h100::kFlops / kClusters);
  std::array<double, kClusters> idle;
  idle.fill(start);
  const TileOrder order(gemm.shards, gemm.columns);
  Gate gate;
  Host host;
  for (int index = 0; index < order.size(); ++index) {
    const Tile tile = order[index];
    gate.wait(gemm.shards, tile, host);
    after_arrival(work, gemm.shards, tile);
    idle[index % kClusters] = std::max(idle[index % kClusters], work.ready) + tile_seconds;
    if (emulator::times_only()) continue;
    emulator::linear(tile_columns(tile_rows(out, tile.row), tile.column), tile_rows(a, tile.row),
                     tile_rows(weight, tile.column), tile_columns(bias, tile.column),
                     kDtype == cuda::Dtype::kFloat16);
  }

  after_all_arrivals(work, gemm.shards);
  for (const Matrix& input : {a, weight, bias}) touch(work, input, /*writes=*/false);
  touch(work, out, /*writes=*/true);
  work.ready = start;
  work.seconds =
      std::max(h100::kLaunch + std::ranges::max(idle) - start, h100::memory_bound(work.touched_bytes()));
  return nullptr;
}

template const char* load<cuda::Dtype::kFloat16>(int*);
template const char* load<cuda::Dtype::kBFloat16>(int*);
template const char* launch<cuda::Dtype::kFloat16>(const Gemm&, int, int, void*);
template const char* launch<cuda::Dtype::kBFloat16>(const Gemm&, int, int, void*);

}  // namespace fusedtp::fused
