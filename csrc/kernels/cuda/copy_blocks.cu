// Several strided copies in one launch. blockIdx.y selects the copy, and the blocks along x share its rows.
#include <algorithm>

#include "kernels/cuda/common.cuh"

namespace fusedtp::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 8;

// The number of threads that copy one row. It is a power of two, so that several narrow rows fill a warp.
__device__ __forceinline__ int team_for(int64_t words) {
  int team = kThreads;
  while (team > 1 && team / 2 >= words) team /= 2;
  return team;
}

template <typename Word>
__global__ void __launch_bounds__(kThreads) copy_blocks_kernel(const __grid_constant__ CopyBlocks all) {
  const CopyBlocks::Copy& copy = all.copies[blockIdx.y];
  const int64_t words = copy.row_bytes / sizeof(Word);
  const uint32_t team = team_for(words), teams = kThreads / team, rows = copy.samples * copy.rows;
  for (uint32_t at = blockIdx.x * teams + threadIdx.x / team; at < rows; at += gridDim.x * teams) {
    const uint32_t sample = at / copy.rows, row = at % copy.rows;
    const auto* __restrict__ from = reinterpret_cast<const Word*>(
        static_cast<const char*>(copy.from) + sample * copy.from_pitch[0] + row * copy.from_pitch[1]);
    auto* __restrict__ to = reinterpret_cast<Word*>(static_cast<char*>(copy.to) + sample * copy.to_pitch[0] +
                                                    row * copy.to_pitch[1]);
#pragma unroll 4
    for (int64_t word = threadIdx.x % team; word < words; word += team) to[word] = from[word];
  }
}

}  // namespace

const char* copy_blocks(const CopyBlocks& all, const Context& context) {
  bool wide = true;
  int64_t blocks = 1;
  for (int i = 0; i < all.count; ++i) {
    const CopyBlocks::Copy& copy = all.copies[i];
    const int64_t rows = int64_t{copy.samples} * copy.rows;
    if (rows > INT32_MAX) return "more than 2^31 rows";
    const int64_t steps =
        copy.row_bytes | copy.from_pitch[0] | copy.from_pitch[1] | copy.to_pitch[0] | copy.to_pitch[1];
    wide = wide && aligned(copy.from) && aligned(copy.to) && steps % kLoadBytes == 0;
    blocks = std::max(blocks, std::min(rows, divide_up(rows * copy.row_bytes, kThreads * kLoadBytes)));
  }
  // The copies differ in size, so the largest must be able to fill the GPU alone.
  blocks = std::min<int64_t>(blocks, context.multiprocessors * kBlocksPerMultiprocessor);
  return launch(wide ? copy_blocks_kernel<Pack<float, 4>> : copy_blocks_kernel<uint16_t>,
                dim3(blocks, all.count), dim3(kThreads), context, all);
}

}  // namespace fusedtp::cuda
