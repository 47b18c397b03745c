// For test_ptx_norm.py.
#include "kernels/cuda/norm.h"

using namespace fusedtp::cuda;

// Runs a norm on one rank with two multiprocessors. `partials` must have room for `rows` rows.
extern "C" const char* forward_and_backward(int64_t rows, int64_t width, int64_t centred, int64_t dtype,
                                            void* x, void* weight, void* bias, void* dy, void* y, void* dx,
                                            void* dweight, void* dbias, void* saved, void* partials) {
  const Context context = {nullptr, 2};
  const Norm norm = {rows, width, width, centred != 0, Dtype(dtype), false, x, weight};
  const NormForward forward = {bias, 1e-5, nullptr, 1, {width}, y, saved};
  if (const char* error = norm_forward(norm, forward, context)) return error;
  NormBackward backward = {dy, saved, true, partials, 0};
  if (const char* error = norm_plan_backward(norm, true, backward, context)) return error;
  if (const char* error = norm_input_gradient(norm, backward, nullptr, 1, dx, context)) return error;
  return norm_parameter_gradients(norm, backward, dweight, dbias, context);
}
