// Index arithmetic. Every schedule sees an activation as [samples, rows, features], and a token is one row of
// one sample.
#pragma once

#include <ATen/ATen.h>

#include <array>
#include <vector>

namespace fusedtp {

constexpr int kFeatureAxis = 2;

// The block of such a tensor from `lo` up to, but not including, `hi` along each axis.
struct Box {
  std::array<int64_t, 3> lo = {}, hi = {};
  // A block within one sample may stand for `repeats` blocks of its shape that start `pitch` rows apart. Its
  // view then has the repeats as its first dimension, in place of the samples, so one batched GEMM covers
  // them.
  int64_t repeats = 1, pitch = 0;

  static Box all(const at::Tensor& tensor) { return {{}, {tensor.size(0), tensor.size(1), tensor.size(2)}}; }

  int64_t extent(int axis) const { return std::max<int64_t>(hi[axis] - lo[axis], 0); }
  int64_t tokens() const { return repeats * extent(0) * extent(1); }
  std::array<int64_t, 3> shape() const { return {repeats * extent(0), extent(1), extent(2)}; }

  Box with(int axis, int64_t from, int64_t to) const;
  // The tokens that are in both this box and `other`, with this box's features. Neither box may have repeats.
  Box tokens_in(const Box& other) const;
  // Returns this block as a view of `tensor`. `tensor` holds the block `origin` of the whole activation, or
  // without an `origin` all of it.
  at::Tensor of(const at::Tensor& tensor, const Box& origin) const;
  at::Tensor of(const at::Tensor& tensor) const { return of(tensor, Box{}); }
  // Returns a view of this box's tokens in `tensor`, with all of that tensor's features.
  at::Tensor tokens_of(const at::Tensor& tensor) const {
    return with(kFeatureAxis, 0, tensor.size(2)).of(tensor);
  }
  // Narrows a weight or a bias, which has all the features along `dim`, to this box's features. An undefined
  // tensor is returned as it is.
  at::Tensor features_of(const at::Tensor& tensor, int64_t dim) const {
    if (!tensor.defined() || tensor.size(dim) == extent(kFeatureAxis)) return tensor;
    return tensor.narrow(dim, lo[kFeatureAxis], extent(kFeatureAxis));
  }
};

// A piece is a run of consecutive tokens of a shard, which is sent as a unit. It has up to three boxes: the
// end of one sample, some whole samples, and the start of another sample.
using Piece = std::vector<Box>;

// How a [samples, rows, features] tensor is sharded along one axis over the ranks of a group.
class Split {
 public:
  // Rank r has `sizes[r] * unit` along `axis`.
  Split(const Box& whole, int axis, at::IntArrayRef sizes, int64_t unit = 1);

  const Box& whole() const { return whole_; }
  int axis() const { return axis_; }
  Box shard(int64_t rank) const { return whole_.with(axis_, offsets_[rank], offsets_[rank + 1]); }
  // A box as large as the largest shard, placed at the start of the tensor. If the features are split, it is
  // the whole tensor.
  Box widest() const;
  // For each rank, the block that has the same position in its shard as `slice` has in widest(), clipped to
  // that shard.
  std::vector<Box> parts(const Box& slice) const;
  // For each rank, the tokens of `region` that lie in its shard.
  std::vector<Box> parts_in(const Box& region) const;
  bool even() const;
  int64_t largest_numel() const;

 private:
  Box whole_;
  int axis_;
  std::vector<int64_t> offsets_;
};

// Views tensors of shape [*leading, features] as [samples, rows, features]. The dimensions before `pivot` are
// flattened into the samples, and the other leading ones into the rows. A shard along `pivot`, along
// dimension 0 or along the features is then a Box.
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

// Cuts the tokens of `box` into pieces of about these lengths, which must add up to its number of tokens.
std::vector<Piece> cut(const Box& box, const std::vector<int64_t>& lengths);

// Cuts the tokens of `box` into `count` pieces, each about `ratio` times as long as the one before.
inline std::vector<Piece> cut(const Box& box, int64_t count, double ratio = 1) {
  return cut(box, taper(box.tokens(), count, ratio));
}

// The ratio of each piece's length to the previous one's. A gather's pieces shrink, so that little is left to
// multiply when the last one arrives. A scatter's grow, so that the link starts early. With p ranks on a
// steady link that is as slow as the matmul, the best ratio for a gather would be (p - 1) / p. Real links
// stutter, and a late piece then delays all later ones by its own length, so these ratios are closer to 1.
inline double gather_taper(int64_t ranks) {
  return 1 - 0.2 / static_cast<double>(ranks);
}

inline double scatter_taper(int64_t ranks) {
  return 1 / (1 - 0.5 / static_cast<double>(ranks));
}

// The same ratio for the slices of a SUMMA step. The first step's slices grow, so that the first matmul waits
// for only a small one. Those of later steps shrink, so that little is left to do when the last one arrives.
inline double summa_taper(int64_t step) {
  return step == 0 ? 1.5 : 1 / 1.5;
}

}  // namespace fusedtp
