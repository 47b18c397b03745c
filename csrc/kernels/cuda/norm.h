// LayerNorm and RMSNorm on this rank's columns of [rows, width] contiguous data. "Wide" is float, or double
// for float64. All entry points accept zero rows and zero width. See kernels.h for the conventions.
#pragma once

#include "kernels/cuda/kernels.h"

namespace fusedtp::cuda {

constexpr int kMaxNormRanks = 64;

struct Norm {
  int64_t rows, width;
  int64_t total_width;  // over all ranks
  bool centred;         // LayerNorm. Without it the mean is 0
  Dtype dtype;
  bool wide_parameters;  // weight, bias and their gradients are float32 beside half activations
  const void* x;
  const void* weight;  // or null
};

// statistics: Wide[rows, 2], the mean of this rank's columns and their squared deviations from it, added up.
const char* norm_statistics(const Norm& norm, void* statistics, const Context& context);

struct NormForward {
  const void* bias;  // or null
  double eps;
  // Wide[ranks, rows, 2], merged in rank order. Null on one rank, where a single pass does it all.
  const void* statistics;
  int ranks;
  int64_t widths[kMaxNormRanks];
  void* y;
  void* saved;  // Wide[rows, 2]: the mean and 1 / standard deviation
};

const char* norm_forward(const Norm& norm, const NormForward& forward, const Context& context);

struct NormBackward {
  const void* dy;
  const void* saved;
  bool sums_bias;  // whether the bias's gradient is wanted
  // Wide[partial_rows, 1 + sums_bias, width]: parts of the column sums of dy * x_hat, and of dy for the bias.
  // Null if neither parameter's gradient is wanted.
  void* partials;
  int64_t partial_rows;
  int cluster_blocks = 0;  // the blocks that share a row on one rank, or 0 without clusters
};

// Sets `cluster_blocks`, and the `partial_rows` to allocate, from `dy` and `sums_bias`. The kernels write all
// of those rows. `one_pass` says that norm_input_gradient will be called without `sums`.
const char* norm_plan_backward(const Norm& norm, bool one_pass, NormBackward& backward,
                               const Context& context);

// Fills `partials`, and sums: Wide[rows, 2], the row sums of dy * weight and of dy * weight * x_hat.
const char* norm_backward_sums(const Norm& norm, const NormBackward& backward, void* sums,
                               const Context& context);

// Adds up `partials` in a fixed order. Either gradient may be null, and `dbias` needs `sums_bias`.
const char* norm_parameter_gradients(const Norm& norm, const NormBackward& backward, void* dweight,
                                     void* dbias, const Context& context);

// sums: Wide[ranks, rows, 2], added in rank order. Null on one rank: this call then finds the sums itself,
// and fills `partials` in the same pass. With `sums` it leaves `partials` alone.
const char* norm_input_gradient(const Norm& norm, const NormBackward& backward, const void* sums, int ranks,
                                void* dx, const Context& context);

}  // namespace fusedtp::cuda
