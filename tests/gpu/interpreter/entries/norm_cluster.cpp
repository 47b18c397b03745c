// For test_ptx_norm_cluster.py: backward on one rank and two multiprocessors, from given statistics.
#include "kernels/cuda/norm.h"

using namespace fusedtp::cuda;

namespace {

constexpr Context kContext = {nullptr, 2};

struct Case {
  int64_t rows, width, divisor, centred, dtype, wide_parameters, one_pass;
  void *x, *weight, *dy, *saved, *dx, *dweight, *dbias;

  Norm norm() const {
    return {rows, width, divisor, centred != 0, Dtype(dtype), wide_parameters != 0, x, weight};
  }

  const char* plan(NormBackward& backward, void* partials) const {
    backward = {dy, saved, dbias != nullptr, partials, 0};
    return norm_plan_backward(norm(), one_pass, backward, kContext);
  }
};

}  // namespace

extern "C" const char* plan(const void* words, int64_t* blocks_and_rows) {
  NormBackward backward;
  const char* error = static_cast<const Case*>(words)->plan(backward, nullptr);
  blocks_and_rows[0] = backward.cluster_blocks, blocks_and_rows[1] = backward.partial_rows;
  return error;
}

extern "C" const char* backward(const void* words, void* partials) {
  const Case& c = *static_cast<const Case*>(words);
  NormBackward backward;
  if (const char* error = c.plan(backward, partials)) return error;
  if (const char* error = norm_input_gradient(c.norm(), backward, nullptr, 1, c.dx, kContext)) return error;
  return norm_parameter_gradients(c.norm(), backward, c.dweight, c.dbias, kContext);
}
