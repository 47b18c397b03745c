#include "schedules/tiles.h"

#include <c10/util/accumulate.h>

#include <cmath>

#include "kernels/views.h"

namespace fusedtp {

Box Box::with(int axis, int64_t from, int64_t to) const {
  Box box = *this;
  box.lo[axis] = from;
  box.hi[axis] = to;
  return box;
}

Box Box::tokens_in(const Box& other) const {
  Box box = *this;
  for (int axis : {0, 1}) {
    box.lo[axis] = std::max(lo[axis], other.lo[axis]);
    box.hi[axis] = std::min(hi[axis], other.hi[axis]);
  }
  return box;
}

at::Tensor Box::of(const at::Tensor& tensor, const Box& origin) const {
  if (origin.repeats > 1) {
    const int64_t repeat = (lo[1] - origin.lo[1]) / origin.pitch;
    Box first = {origin.lo, origin.hi};
    first.lo[1] += repeat * origin.pitch;
    return of(tensor.narrow(0, repeat, 1), first);
  }
  at::Tensor view = tensor;
  for (int axis : {0, 1, 2}) {
    if (extent(axis) == tensor.size(axis) && lo[axis] == origin.lo[axis]) continue;
    view = narrowed(view, axis, extent(axis) ? lo[axis] - origin.lo[axis] : 0, extent(axis));
  }
  return repeats == 1 ? view
                      : view.as_strided(shape(), {pitch * view.stride(1), view.stride(1), view.stride(2)});
}

Split::Split(const Box& whole, int axis, at::IntArrayRef sizes, int64_t unit)
    : whole_(whole), axis_(axis), offsets_{0} {
  for (int64_t size : sizes) {
    TORCH_CHECK_VALUE(size >= 0, "fusedtp: expected shard sizes of 0 or more, got ", sizes);
    offsets_.push_back(offsets_.back() + size * unit);
  }
  TORCH_CHECK_VALUE(offsets_.back() == whole.extent(axis), "fusedtp: shard sizes ", sizes,
                    " do not add up to the split dimension");
}

Box Split::widest() const {
  if (axis_ == kFeatureAxis) return whole_;
  int64_t extent = 0;
  for (size_t rank = 0; rank + 1 < offsets_.size(); ++rank)
    extent = std::max(extent, shard(rank).extent(axis_));
  return whole_.with(axis_, 0, extent);
}

std::vector<Box> Split::parts(const Box& slice) const {
  std::vector<Box> parts;
  for (size_t rank = 0; rank + 1 < offsets_.size(); ++rank) {
    const Box moved = slice.with(axis_, slice.lo[axis_] + offsets_[rank], slice.hi[axis_] + offsets_[rank]);
    parts.push_back(shard(rank).tokens_in(moved));
  }
  return parts;
}

std::vector<Box> Split::parts_in(const Box& region) const {
  std::vector<Box> parts;
  for (size_t rank = 0; rank + 1 < offsets_.size(); ++rank) parts.push_back(shard(rank).tokens_in(region));
  return parts;
}

bool Split::even() const {
  for (size_t rank = 1; rank + 1 < offsets_.size(); ++rank) {
    if (offsets_[rank + 1] - offsets_[rank] != offsets_[1]) return false;
  }
  return true;
}

int64_t Split::largest_numel() const {
  int64_t largest = 0;
  for (size_t rank = 0; rank + 1 < offsets_.size(); ++rank) {
    largest = std::max(largest, shard(rank).tokens() * shard(rank).extent(kFeatureAxis));
  }
  return largest;
}

Folding::Folding(at::IntArrayRef leading, int64_t pivot)
    : leading_(leading.vec()),
      pivot_(pivot),
      samples_(c10::multiply_integers(leading.slice(0, pivot))),
      rows_(c10::multiply_integers(leading.slice(pivot))) {}

Split Folding::split(int64_t dim, at::IntArrayRef sizes, int64_t features) const {
  const at::IntArrayRef leading = leading_;
  if (dim == std::ssize(leading)) return {box(features), kFeatureAxis, sizes};
  if (dim == pivot_) return {box(features), 1, sizes, c10::multiply_integers(leading.slice(pivot_ + 1))};
  TORCH_CHECK_VALUE(dim == 0, "fusedtp: of two split dimensions, expected one to be 0, got ", dim, " and ",
                    pivot_);
  return {box(features), 0, sizes, c10::multiply_integers(leading.slice(1, pivot_ - 1))};
}

std::vector<int64_t> taper(int64_t total, int64_t count, double ratio) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += std::pow(ratio, i);
  // GEMMs are fastest on whole tiles, so cuts fall on multiples of a power of two: the largest, up to 128,
  // that is at most half of the smallest piece.
  const double smallest = total * std::min(1.0, std::pow(ratio, count - 1)) / sum;
  int64_t granule = 1;
  while (granule < 128 && granule * 4 <= smallest) granule *= 2;

  std::vector<int64_t> lengths;
  double reached = 0;
  int64_t begin = 0;
  for (int64_t i = 0; i < count; ++i) {
    reached += std::pow(ratio, i);
    const int64_t rounded = std::llround(total * reached / sum / granule) * granule;
    const int64_t end = i + 1 == count ? total : std::clamp(rounded, begin, total);
    lengths.push_back(end - std::exchange(begin, end));
  }
  return lengths;
}

std::vector<Piece> cut(const Box& box, const std::vector<int64_t>& lengths) {
  const int64_t count = std::ssize(lengths), rows = box.extent(1);
  std::vector<Piece> pieces(count);
  int64_t at = 0, target = 0;
  for (int64_t i = 0; i < count && at < box.tokens(); ++i) {
    // A cut inside a sample costs one more GEMM, so a cut near a sample's edge moves there.
    int64_t end = target += lengths[i];
    const int64_t edge = (end + rows / 2) / rows * rows;
    if (i + 1 < count && 4 * std::abs(edge - end) <= std::min(lengths[i], lengths[i + 1])) end = edge;

    while (at < end) {
      const int64_t sample = box.lo[0] + at / rows, row = at % rows;
      const int64_t samples = row == 0 ? (end - at) / rows : 0;
      const Box part = samples > 0
                           ? box.with(0, sample, sample + samples)
                           : box.with(0, sample, sample + 1)
                                 .with(1, box.lo[1] + row, box.lo[1] + std::min(rows, row + end - at));
      pieces[i].push_back(part);
      at += part.tokens();
    }
  }
  return pieces;
}

}  // namespace fusedtp
