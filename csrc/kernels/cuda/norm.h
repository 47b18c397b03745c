// LayerNorm and RMSNorm on this rank's columns of [rows, width] contiguous data. "Wide" is float, or double
// for float64 data, and x_hat is x after normalising, before the weight. All entry points accept zero rows
// and zero width. See kernels.h for the conventions.
#pragma once

#include "kernels/cuda/kernels.h"

namespace fusedtp::cuda {

constexpr int kMaxNormRanks = 64;

struct Norm {
  int64_t rows, width;
  int64_t total_width;  // over all ranks
  bool centred;         // true for LayerNorm; RMSNorm takes the mean to be 0
  Dtype dtype;
  bool wide_parameters;  // weight, bias and their gradients are float32 beside half activations
  const void* x;
  const void* weight;  // or null
};

// Writes `statistics`, Wide[rows, 2]: for each row, the mean of this rank's columns and the sum of their
// squared deviations from that mean.
const char* norm_statistics(const Norm& norm, void* statistics, const Context& context);

struct NormForward {
  const void* bias;  // or null
  double eps;
  // Every rank's norm_statistics, Wide[ranks, rows, 2], which are merged in rank order. Null on one rank,
  // where norm_forward computes them itself.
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
  // Wide[partial_rows, 1 + sums_bias, width]: column sums of dy * x_hat for the weight, and of dy for the
  // bias, each over a subset of the rows. Null if neither parameter's gradient is wanted.
  void* partials;
  int64_t partial_rows;
  int cluster_blocks = 0;  // the blocks that share a row on one rank, or 0 without clusters
};

// Sets `cluster_blocks` and `partial_rows` in `backward`, whose `dy` and `sums_bias` must be set. The caller
// then allocates `partials`, which need not be zeroed: the kernels write all of it. `one_pass` says that
// norm_input_gradient will be called without `sums`.
const char* norm_plan_backward(const Norm& norm, bool one_pass, NormBackward& backward,
                               const Context& context);

// Fills `partials`, and `sums`, Wide[rows, 2]: the row sums of dy * weight and of dy * weight * x_hat.
const char* norm_backward_sums(const Norm& norm, const NormBackward& backward, void* sums,
                               const Context& context);

// Adds up `partials` in a fixed order. Either gradient may be null, and `dbias` needs `sums_bias`.
const char* norm_parameter_gradients(const Norm& norm, const NormBackward& backward, void* dweight,
                                     void* dbias, const Context& context);

// Writes `dx`. `sums` is every rank's norm_backward_sums, Wide[ranks, rows, 2], which are added in rank
// order, and `partials` is then left unchanged. On one rank `sums` is null: this call computes the sums
// itself, and fills `partials` too.
const char* norm_input_gradient(const Norm& norm, const NormBackward& backward, const void* sums, int ranks,
                                void* dx, const Context& context);

}  // namespace fusedtp::cuda
