#include "schedules/slices.h"

namespace fusedtp {
namespace {

bool differ_only_along(int axis, const Box& a, const Box& b) {
  const Box moved = a.with(axis, b.lo[axis], b.hi[axis]);
  return moved.lo == b.lo && moved.hi == b.hi;
}

// Extends `block` by `part` if the two are adjacent, or with `batched` if `part` is the block's next repeat.
// Returns whether it did.
bool absorb(Box& block, const Box& part, bool batched) {
  for (int axis : {0, 1, 2}) {
    if (block.repeats > 1 || block.hi[axis] != part.lo[axis] || !differ_only_along(axis, block, part))
      continue;
    block.hi[axis] = part.hi[axis];
    return true;
  }
  const int64_t distance = part.lo[1] - block.lo[1], pitch = block.repeats > 1 ? block.pitch : distance;
  if (!batched || block.extent(0) > 1 || block.extent(1) != part.extent(1) ||
      !differ_only_along(1, block, part) || distance != block.repeats * pitch) {
    return false;
  }
  ++block.repeats;
  block.pitch = pitch;
  return true;
}

}  // namespace

Slice::Slice(std::vector<Box> by_rank, bool batched) : parts(std::move(by_rank)) {
  for (const Box& part : parts) {
    if (part.tokens() > 0 && (blocks.empty() || !absorb(blocks.back(), part, batched)))
      blocks.push_back(part);
    block_of.push_back(blocks.size() - 1);
  }
}

bool Slice::even() const {
  return std::all_of(parts.begin(), parts.end(),
                     [&](const Box& part) { return part.shape() == parts[0].shape(); });
}

std::vector<Box> cut(const Box& box, const Pipelining& how) {
  if (how.form == Form::kWhole) return {box};
  std::vector<Box> boxes;
  for (const Piece& piece : how.lengths.empty() ? cut(box, how.pieces) : cut(box, how.lengths)) {
    boxes.insert(boxes.end(), piece.begin(), piece.end());
  }
  return boxes;
}

std::vector<Slice> slices_of(const Split& split, const Pipelining& how, bool batched) {
  std::vector<Slice> slices;
  for (const Box& box : cut(split.widest(), how)) slices.emplace_back(split.parts(box), batched);
  return slices;
}

}  // namespace fusedtp
