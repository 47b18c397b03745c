// For test_ptx_softmax.py.
#include "kernels/cuda/softmax.h"

using namespace fusedtp::cuda;

namespace {

constexpr Context kContext = {nullptr, 2};

struct Shard {
  int64_t rows, classes, pitch, dtype;
  const void* values;
  const int64_t* targets;
  const void* weights;
  const double* scale_and_cap;

  Logits logits() const {
    return {rows, classes, pitch, Dtype(dtype), values, targets, weights, scale_and_cap[0], scale_and_cap[1]};
  }
};

}  // namespace

extern "C" const char* sum(const void* shard, int64_t detailed, void* sums) {
  return sum_rows({static_cast<const Shard*>(shard)->logits(), detailed != 0, sums}, kContext);
}

extern "C" const char* merge(int64_t rows, int64_t ranks, int64_t dtype, void* sums, void* statistics) {
  return merge_rows({rows, static_cast<int>(ranks), sums, statistics}, Dtype(dtype), kContext);
}

extern "C" const char* gradient(const void* shard, void* statistics, void* upstream, void* out,
                                int64_t pitch) {
  return logit_gradient({static_cast<const Shard*>(shard)->logits(), statistics, upstream, out, pitch},
                        kContext);
}
