// The cost model of the fused GEMM kernel.
#pragma once

#include "cost/cost_model.h"
#include "kernels/fused/tile_order.h"

namespace fusedtp {

// Simulates the kernel tile by tile, with its transfers. A scatter's transfers may end after the kernel does.
void play_fused_gemm(Clock& clock, const Workload& work, int64_t pieces, int64_t tile_columns);

}  // namespace fusedtp
