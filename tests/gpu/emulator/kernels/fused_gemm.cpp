// Replaces the fused GEMM on the host. It uses the real kernel's tile order, waits and counters.
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <optional>

#include "aten.h"
#include "card.h"
#include "emulator.h"
#include "kernels/fused/gemm.h"

namespace fusedtp::fused {
namespace {

namespace card = emulator::card;
using emulator::Matrix;
using emulator::Work;

constexpr char kName[] = "the fused GEMM";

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

Matrix matrix(const void* start, int64_t rows, int64_t columns) {
  return {static_cast<uint16_t*>(const_cast<void*>(start)), rows, columns, columns};
}

Matrix columns_of(Matrix whole, int64_t first, int64_t most) {
  if (whole.start) whole.start += first * whole.column_stride;
  whole.columns = std::min(most, whole.columns - first);
  return whole;
}

void touch(Work& work, Matrix matrix, bool writes) {
  if (matrix.column_stride != 1) matrix = {matrix.start, matrix.columns, matrix.rows, matrix.column_stride};
  const size_t row_bytes = matrix.columns * sizeof(*matrix.start);
  if (matrix.stride == matrix.columns) return work.touches(matrix.start, matrix.rows * row_bytes, writes);
  for (int64_t row = 0; row < matrix.rows; ++row)
    work.touches(matrix.start + row * matrix.stride, row_bytes, writes);
}

class StandIn {
 public:
  StandIn(const Gemm& gemm, bool float16, Major major, void* stream)
      : gemm_(gemm), shards_(gemm.shards), float16_(float16), major_(major), stream_(stream) {
    int64_t staying = 0;
    for (int i = 0; i < gemm.count; ++i) staying += gemm.weights[i].features;
    tile_seconds_ = card::tile(kTileRows, gemm.tile_columns, gemm.gathers ? gemm.width : staying);
    const double tokens = shards_.ranks * shards_.tokens();
    bytes_ = 2 * (tokens * (gemm.width * (gemm.kept ? 2 : 1) + staying) + gemm.width * staying);
    work_.emplace(stream, kName);
    start_ = work_->ready;
    idle_.assign(card::chosen().multiprocessors / kClusterBlocks, start_ + card::kLaunch);
  }

  void gather() {
    Gate gate;
    Host host;
    for_each_turn([&](const Tile& tile) {
      gate.wait(shards_, gemm_.arrivals, tile.shard, tile.end - 1, host);
      if (tile.shard != shards_.rank) after_piece(tile.shard, shards_.piece_of(tile.end - 1));
      int i = 0, column = tile.column;
      for (; column >= gemm_.tiles_across(gemm_.weights[i].features); ++i)
        column -= gemm_.tiles_across(gemm_.weights[i].features);
      const Gemm::Weight& weight = gemm_.weights[i];
      multiply(by_sample(weight.activation, weight.features, tile), {{shard_rows(tile), right(weight)}},
               matrix(weight.bias, 1, weight.features), column);
      if (gemm_.kept && tile.column == 0 && !emulator::times_only()) {
        const Matrix kept = by_sample(gemm_.kept, gemm_.width, tile);
        std::memcpy(kept.start, shard_rows(tile).start, kept.rows * kept.columns * sizeof(*kept.start));
      }
    });
    for (int shard = 0; shard < shards_.ranks; ++shard) {
      touch(*work_, shard_rows({0, shard, 0, 0, 0, 0, shards_.tokens()}), /*writes=*/false);
      if (shard != shards_.rank) work_->reads(flag_of(shard), sizeof(uint32_t));
    }
    touch_operands();
    touch(*work_, matrix(gemm_.kept, shards_.ranks * shards_.tokens(), gemm_.width), /*writes=*/true);
    work_->ready = start_;
    end_work(/*last=*/true);
  }

  // Each time a counter becomes complete, a new piece of work begins. The race check then knows which
  // writes came before that counter.
  void scatter() {
    std::map<int, int> left;
    for (int turn = 0; turn < order_.size(); ++turn) {
      for (int block = 0; block < kClusterBlocks; ++block)
        for_each_counter(shards_, order_.at(shards_, turn, block), [&](int at) { ++left[at]; });
    }
    const std::map<int, int> growth = left;
    std::vector<int> complete;
    for_each_turn(
        [&](const Tile& tile) {
          std::vector<std::pair<Matrix, Matrix>> pairs;
          for (int i = 0; i < gemm_.count; ++i) {
            const Gemm::Weight& weight = gemm_.weights[i];
            pairs.emplace_back(by_sample(weight.activation, weight.features, tile), right(weight));
          }
          multiply(shard_rows(tile), pairs, {}, tile.column);
          if (tile.column + 1 == gemm_.columns()) touch(*work_, shard_rows(tile), /*writes=*/true);
          for_each_counter(shards_, tile, [&](int at) {
            if (--left[at] == 0) complete.push_back(at);
          });
        },
        [&] {
          if (complete.empty()) return;
          end_work(/*last=*/false);
          for (int at : std::exchange(complete, {}))
            work_->raise_flag(gemm_.counters + at, gemm_.counters[at] + growth.at(at));
          work_.emplace(stream_, kName);
        });
    touch_operands();
    end_work(/*last=*/true);
  }

 private:
  // A cluster's turn starts once it is idle, and all that its tiles waited for has landed.
  void for_each_turn(
      const std::function<void(const Tile&)>& body, const std::function<void()>& then = [] {}) {
    for (; turns_ < order_.size(); then()) {
      for (int block = 0; block < kClusterBlocks; ++block) {
        if (const Tile tile = order_.at(shards_, turns_, block); tile.end > 0) body(tile);
      }
      double& idle = idle_[turns_++ % idle_.size()];
      idle = std::max(idle, gemm_.gathers ? work_->ready : 0) + tile_seconds_;
    }
  }

  // The work ends when the last cluster is idle, but not before memory has moved the bytes of its tiles.
  void end_work(bool last) {
    const double moved = start_ + card::memory_bound(last ? bytes_ : bytes_ * turns_ / order_.size());
    work_->seconds = std::max(std::max(std::ranges::max(idle_), moved) - work_->ready, 0.0);
  }

  const uint32_t* flag_of(int shard) const {
    return gemm_.arrivals.flags + shard * gemm_.arrivals.flag_stride;
  }
  void after_piece(int shard, int piece) {
    if (std::exchange(seen_, {shard, piece}) != std::pair(shard, piece))
      work_->after_flag(flag_of(shard), gemm_.arrivals.before[shard] + piece + 1);
  }

  Matrix rows_at(const void* tensor, int64_t features, int64_t first, const Tile& tile) const {
    return matrix(static_cast<const uint16_t*>(tensor) + first * features, tile.end - tile.begin, features);
  }
  Matrix by_sample(const void* tensor, int64_t features, const Tile& tile) const {
    return rows_at(tensor, features,
                   (tile.sample * shards_.ranks + tile.shard) * shards_.rows + tile.row * kTileRows, tile);
  }
  // The tile's rows in the tensor that is gathered or scattered.
  Matrix shard_rows(const Tile& tile) const {
    if (gemm_.gathers && tile.shard == shards_.rank) return rows_at(gemm_.own, gemm_.width, tile.begin, tile);
    return rows_at(gemm_.by_rank, gemm_.width, tile.shard * shards_.tokens() + tile.begin, tile);
  }
  Matrix right(const Gemm::Weight& weight) const {
    Matrix whole = gemm_.gathers ? matrix(weight.data, gemm_.width, weight.features)
                                 : matrix(weight.data, weight.features, gemm_.width);
    whole.stride = major_ == Major::kN ? weight.stride : 1;
    whole.column_stride = major_ == Major::kN ? 1 : weight.stride;
    return whole;
  }

  void multiply(const Matrix& out, std::vector<std::pair<Matrix, Matrix>> pairs, const Matrix& bias,
                int column) const {
    if (emulator::times_only()) return;
    const auto cut = [&](const Matrix& whole) {
      return columns_of(whole, column * gemm_.tile_columns, gemm_.tile_columns);
    };
    for (auto& [a, b] : pairs) b = cut(b);
    emulator::multiply(cut(out), pairs, cut(bias), float16_);
  }

  void touch_operands() {
    for (int i = 0; i < gemm_.count; ++i) {
      const Gemm::Weight& weight = gemm_.weights[i];
      touch(*work_, right(weight), /*writes=*/false);
      touch(*work_, matrix(weight.bias, 1, weight.features), /*writes=*/false);
      touch(*work_, matrix(weight.activation, shards_.ranks * shards_.tokens(), weight.features),
            gemm_.gathers);
    }
  }

  const Gemm& gemm_;
  const Shards& shards_;
  const bool float16_;
  const Major major_;
  void* const stream_;
  const TileOrder order_ = {shards_, gemm_.gathers, gemm_.columns()};
  std::optional<Work> work_;
  std::vector<double> idle_;  // the modelled time at which each cluster becomes idle
  std::pair<int, int> seen_ = {-1, 0};
  double tile_seconds_, bytes_, start_;
  int turns_ = 0;
};

}  // namespace

template <cuda::Dtype, Major>
const char* load(int* clusters) {
  *clusters = 2;
  return nullptr;
}

template <cuda::Dtype kDtype, Major kMajor>
const char* launch(const Gemm& gemm, int /*clusters*/, int /*device*/, void* stream) {
  StandIn kernel(gemm, kDtype == cuda::Dtype::kFloat16, kMajor, stream);
  gemm.gathers ? kernel.gather() : kernel.scatter();
  return nullptr;
}

#define INSTANTIATE(dtype, major)                                    \
  template const char* load<cuda::Dtype::dtype, Major::major>(int*); \
  template const char* launch<cuda::Dtype::dtype, Major::major>(const Gemm&, int, int, void*)

INSTANTIATE(kFloat16, kK);
INSTANTIATE(kFloat16, kN);
INSTANTIATE(kBFloat16, kK);
INSTANTIATE(kBFloat16, kN);

}  // namespace fusedtp::fused
