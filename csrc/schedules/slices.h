// The steps of the sliced form. The whole form is one such step.
#pragma once

#include "schedules/pipelining.h"
#include "schedules/tiles.h"

namespace fusedtp {

// A slice is the block at the same position in every rank's shard. Each of those blocks is a part.
struct Slice {
  // With `batched`, evenly spaced parts may be merged into one Box with repeats.
  Slice(std::vector<Box> parts, bool batched);

  // Whether all parts have the same shape, as a collective needs.
  bool even() const;

  std::vector<Box> parts;        // by rank
  std::vector<Box> blocks;       // the same elements, merged into as few GEMM operands as possible
  std::vector<size_t> block_of;  // for each rank whose part has tokens, the index of the block that holds it
};

// Cuts `box` into the blocks that are sent one after the other, as `how` prescribes.
std::vector<Box> cut(const Box& box, const Pipelining& how);

std::vector<Slice> slices_of(const Split& split, const Pipelining& how, bool batched);

}  // namespace fusedtp
