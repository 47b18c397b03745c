// For test_ptx_gemm.py.
#include "kernels/fused/gemm.h"

using namespace fusedtp;
using fused::Gemm;
using fused::Major;

namespace {

template <cuda::Dtype kDtype, Major kMajor>
const char* run(const Gemm& gemm, int clusters) {
  int resident;
  const char* error = fused::load<kDtype, kMajor>(&resident);
  return error ? error : fused::launch<kDtype, kMajor>(gemm, clusters, 0, nullptr);
}

// The test passes these as one array of integers, in this order.
struct Numbers {
  int64_t float16, n_major, tile_columns, clusters, rank, ranks, samples, rows, width, pieces, weights;
};

struct Weight {
  void* data;
  int64_t stride;
  void *bias, *activation;
  int64_t features;
};

Gemm describe(const Numbers& n, const int64_t* ends, const Weight* weights, void* by_rank) {
  Gemm gemm = {};
  gemm.shards = {int(n.rank), int(n.ranks), int(n.samples), int(n.rows), int(n.pieces), {}};
  std::copy_n(ends, n.pieces, gemm.shards.piece_ends);
  gemm.width = n.width;
  gemm.tile_columns = n.tile_columns;
  gemm.by_rank = by_rank;
  for (const Weight* w = weights; w < weights + n.weights; ++w)
    gemm.weights[gemm.count++] = {w->data, w->stride, w->bias, w->activation, int(w->features)};
  return gemm;
}

const char* run(const Numbers& n, const Gemm& gemm) {
  using enum cuda::Dtype;
  return (n.float16   ? n.n_major ? run<kFloat16, Major::kN> : run<kFloat16, Major::kK>
          : n.n_major ? run<kBFloat16, Major::kN>
                      : run<kBFloat16, Major::kK>)(gemm, n.clusters);
}

}  // namespace

extern "C" const char* gather(const Numbers* numbers, const int64_t* ends, const Weight* weights,
                              void* landed, void* own, void* kept, uint32_t* flags, int64_t flag_stride,
                              int64_t before, int64_t timeout_ns) {
  Gemm gemm = describe(*numbers, ends, weights, landed);
  gemm.gathers = true;
  gemm.own = own;
  gemm.kept = kept;
  gemm.arrivals = {flags, flag_stride, timeout_ns, {}};
  std::fill_n(gemm.arrivals.before, numbers->ranks, before);
  return run(*numbers, gemm);
}

// Before the launch, this fills `growth` with the amount by which each piece's counter will rise.
extern "C" const char* scatter(const Numbers* numbers, const int64_t* ends, const Weight* weights,
                               void* terms, uint32_t* counters, int64_t* growth) {
  Gemm gemm = describe(*numbers, ends, weights, terms);
  gemm.counters = counters;
  for (int piece = 0; piece < numbers->pieces; ++piece)
    growth[piece] = gemm.shards.tiles_in_piece(piece) * gemm.columns();
  return run(*numbers, gemm);
}
