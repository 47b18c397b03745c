// The steps of the sliced form. The whole form is one such step.
#pragma once

#include "schedules/pipelining.h"
#include "schedules/tiles.h"

namespace fusedtp {

// A block of every rank's shard.
struct Slice {
  // With `batched`, a block may repeat.
  Slice(std::vector<Box> parts, bool batched);

  // The parts have one shape, as a collective needs.
  bool even() const;

  std::vector<Box> parts;        // by rank
  std::vector<Box> blocks;       // the same elements, joined into as few GEMM operands as can be
  std::vector<size_t> block_of;  // by rank, for a part that has tokens
};

// The blocks of `box` that travel together, in order.
std::vector<Box> cut(const Box& box, const Pipelining& how);

std::vector<Slice> slices_of(const Split& split, const Pipelining& how, bool batched);

}  // namespace fusedtp
