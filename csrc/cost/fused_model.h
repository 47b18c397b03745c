// The cost model's account of the fused kernel.
#pragma once

#include "cost/cost_model.h"
#include "kernels/fused/tile_order.h"

namespace fusedtp {

// Plays the kernel through tile by tile, with its transfers. A scatter's may go on after it.
void play_fused_gemm(Clock& clock, const Workload& work, int64_t pieces, int64_t tile_columns);

}  // namespace fusedtp
