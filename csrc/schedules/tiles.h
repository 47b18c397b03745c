// Index arithmetic. Every schedule sees an activation as [samples, rows, features].
#pragma once

#include <ATen/ATen.h>

#include <array>
#include <vector>

namespace fusedtp {

constexpr int kFeatureAxis = 2;

// A half-open block of such a tensor.
struct Box {
  std::array<int64_t, 3> lo = {}, hi = {};
  // Rows of one sample may recur, `pitch` rows apart. The repeats then stand where the samples would, and are
  // the batch of one GEMM.
  int64_t repeats = 1, pitch = 0;

  static Box all(const at::Tensor& tensor) { return {{}, {tensor.size(0), tensor.size(1), tensor.size(2)}}; }

  int64_t extent(int axis) const { return std::max<int64_t>(hi[axis] - lo[axis], 0); }
  int64_t tokens() const { return repeats * extent(0) * extent(1); }
  std::array<int64_t, 3> shape() const { return {repeats * extent(0), extent(1), extent(2)}; }

  Box with(int axis, int64_t from, int64_t to) const;
  // The tokens that are also in `other`, with this box's features. Neither repeats.
  Box tokens_in(const Box& other) const;
  // This block of `tensor`, which holds the block `origin`.
  at::Tensor of(const at::Tensor& tensor, const Box& origin) const;
  at::Tensor of(const at::Tensor& tensor) const { return of(tensor, Box{}); }
  // The same tokens of `tensor`, with all of its features.
  at::Tensor tokens_of(const at::Tensor& tensor) const {
    return with(kFeatureAxis, 0, tensor.size(2)).of(tensor);
  }
  // The same features of a weight or a bias, which has them all along `dim`. It may be undefined.
  at::Tensor features_of(const at::Tensor& tensor, int64_t dim) const {
    if (!tensor.defined() || tensor.size(dim) == extent(kFeatureAxis)) return tensor;
    return tensor.narrow(dim, lo[kFeatureAxis], extent(kFeatureAxis));
  }
};

// Consecutive tokens of a shard: the end of one sample, whole samples, the start of another.
using Piece = std::vector<Box>;

// How the ranks of a group share a tensor.
class Split {
 public:
  // Rank r has `sizes[r] * unit` along `axis`.
  Split(const Box& whole, int axis, at::IntArrayRef sizes, int64_t unit = 1);

  const Box& whole() const { return whole_; }
  int axis() const { return axis_; }
  Box shard(int64_t rank) const { return whole_.with(axis_, offsets_[rank], offsets_[rank + 1]); }
  // The largest shard, moved to where the first one starts.
  Box widest() const;
  // By rank, the block that lies in its shard where `slice` lies in widest(), as far as that shard reaches.
  std::vector<Box> parts(const Box& slice) const;
  // By rank, the tokens of `region` that it holds.
  std::vector<Box> parts_in(const Box& region) const;
  bool even() const;
  int64_t largest_numel() const;

 private:
  Box whole_;
  int axis_;
  std::vector<int64_t> offsets_;
};

// Folds tensors whose leading dimensions are `leading` to three dimensions, with dimension `pivot` first
// among the rows. That dimension, dimension 0 and the features can then be split.
class Folding {
 public:
  Folding(at::IntArrayRef leading, int64_t pivot);

  Box box(int64_t features) const { return {{}, {samples_, rows_, features}}; }
  Split split(int64_t dim, at::IntArrayRef sizes, int64_t features) const;

 private:
  std::vector<int64_t> leading_;
  int64_t pivot_, samples_, rows_;
};

// `count` lengths that add up to `total`, each about `ratio` times the one before. Some may be 0.
std::vector<int64_t> taper(int64_t total, int64_t count, double ratio = 1);

// The tokens of `box` in pieces of about these lengths, which add up to its tokens.
std::vector<Piece> cut(const Box& box, const std::vector<int64_t>& lengths);

// In `count` tapered pieces.
inline std::vector<Piece> cut(const Box& box, int64_t count, double ratio = 1) {
  return cut(box, taper(box.tokens(), count, ratio));
}

// A gather's pieces shrink, so that little is left to multiply when the last one lands. A scatter's grow, so
// that the link starts early. On a steady link as slow as the matmul, the best ratio would be (p - 1) / p.
// Real links stutter, and a late piece then delays all after it by its own length, so the slopes are gentler.
inline double gather_taper(int64_t ranks) {
  return 1 - 0.2 / static_cast<double>(ranks);
}

inline double scatter_taper(int64_t ranks) {
  return 1 / (1 - 0.5 / static_cast<double>(ranks));
}

// SUMMA's first slices grow, so that its first matmul waits for a sliver. Those of later steps shrink, so
// that little is left to do when the last one lands.
inline double summa_taper(int64_t step) {
  return step == 0 ? 1.5 : 1 / 1.5;
}

}  // namespace fusedtp
