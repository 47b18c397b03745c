// For test_ptx_gemm.py.
#include "kernels/fused/gemm.h"

using namespace fusedtp;

// `sizes` has the strides of out, a and weight, then the columns and the depth.
extern "C" const char* gemm(void* out, void* a, void* weight, void* bias, const int64_t* sizes,
                            uint32_t* flags, int64_t flag_stride, int64_t before, int64_t rank, int64_t ranks,
                            const int64_t* ends, int64_t pieces, int64_t clusters) {
  int resident;
  if (const char* error = fused::load<cuda::Dtype::kBFloat16>(&resident)) return error;
  fused::Gemm gemm = {out, a, weight, bias, sizes[0], sizes[1], sizes[2], int(sizes[3]), int(sizes[4])};
  gemm.shards = {flags, flag_stride, 500'000'000, int(rank), int(ranks), int(ends[pieces - 1]), int(pieces)};
  std::copy_n(ends, pieces, gemm.shards.piece_ends);
  std::fill_n(gemm.shards.before, ranks, before);
  return fused::launch<cuda::Dtype::kBFloat16>(gemm, clusters, 0, nullptr);
}
