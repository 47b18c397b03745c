#include "kernels/cuda/copy_blocks.cu"

#include "kernels/declarations.h"

namespace fusedtp::cuda {
namespace {

// Declares one range of bytes for each run of adjacent rows.
void add_rows(std::vector<emulator::Range>& ranges, const CopyBlocks::Copy& copy, const void* first,
              const int64_t (&pitch)[2]) {
  const int64_t together = pitch[1] == copy.row_bytes ? copy.rows : 1;
  for (int64_t sample = 0; sample < copy.samples; ++sample) {
    for (int64_t row = 0; row < copy.rows; row += together) {
      ranges.push_back(
          {static_cast<const char*>(first) + sample * pitch[0] + row * pitch[1], together * copy.row_bytes});
    }
  }
}

}  // namespace

Declaration declare(const Launched<CopyBlocks>& launched) {
  Declaration declared = {"copy_blocks_kernel", {}, {}, /*copies=*/true};
  for (int i = 0; i < launched.arguments.count; ++i) {
    const CopyBlocks::Copy& copy = launched.arguments.copies[i];
    add_rows(declared.reads, copy, copy.from, copy.from_pitch);
    add_rows(declared.writes, copy, copy.to, copy.to_pitch);
  }
  return declared;
}

}  // namespace fusedtp::cuda
