// For test_ptx_kernels.py.
#include "kernels/cuda/kernels.h"

#include <algorithm>

using namespace fusedtp;

constexpr cuda::Context kContext = {nullptr, 1};

// Flag i is that of rank 3 + i.
extern "C" const char* await_flags(uint32_t* flags, const int64_t* values, int64_t count,
                                   int64_t timeout_ms) {
  cuda::AwaitFlags all = {{}, int(count), timeout_ms};
  for (int i = 0; i < count; ++i) all.waits[i] = {flags + i, uint32_t(values[i]), 3 + i};
  return cuda::await_flags(all, kContext);
}

extern "C" const char* sum_bfloat16(void* out, void** terms, int64_t count, void* bias, int64_t numel,
                                    int64_t width) {
  cuda::SumPieces sum = {out, {}, bias, numel, width, int(count)};
  std::copy_n(terms, count, sum.terms);
  return cuda::sum_pieces(sum, cuda::Dtype::kBFloat16, kContext);
}

// Each copy is its fields in order, as 9 numbers.
extern "C" const char* copy_blocks(const int64_t* fields, int64_t count) {
  cuda::CopyBlocks all = {{}, int(count)};
  for (int i = 0; i < count; ++i, fields += 9) {
    all.copies[i] = {reinterpret_cast<void*>(fields[0]),
                     reinterpret_cast<void*>(fields[1]),
                     {fields[2], fields[3]},
                     {fields[4], fields[5]},
                     fields[6],
                     int(fields[7]),
                     int(fields[8])};
  }
  return cuda::copy_blocks(all, kContext);
}
