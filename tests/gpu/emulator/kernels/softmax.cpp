#include "kernels/cuda/softmax.cu"

#include "kernels/declarations.h"

namespace fusedtp::cuda {
namespace {

struct LogitBytes {
  explicit LogitBytes(const Logits& logits)
      : logits(logits),
        wide(logits.dtype == Dtype::kFloat64 ? 8 : 4),
        element(logits.dtype == Dtype::kFloat16 || logits.dtype == Dtype::kBFloat16 ? 2 : wide) {}

  int64_t matrix(int64_t pitch) const { return ((logits.rows - 1) * pitch + logits.classes) * element; }
  int64_t each_row(int64_t values) const { return logits.rows * values * wide; }
  std::vector<emulator::Range> read() const {
    return {{logits.values, matrix(logits.pitch)},
            {logits.targets, logits.rows * 8},
            {logits.weights, logits.classes * wide}};
  }

  const Logits& logits;
  int64_t wide, element;
};

}  // namespace

Declaration declare(const Launched<SumRows>& launched) {
  const LogitBytes bytes(launched.arguments.logits);
  return {"sum_rows_kernel", bytes.read(), {{launched.arguments.sums, bytes.each_row(kRowValues)}}};
}

Declaration declare(const Launched<MergeRows>& launched) {
  const MergeRows& merge = launched.arguments;
  const int64_t bytes = merge.rows * kRowValues * (launched.kernel == merge_rows_kernel<double> ? 8 : 4);
  return {"merge_rows_kernel", {{merge.sums, merge.ranks * bytes}}, {{merge.statistics, bytes}}};
}

Declaration declare(const Launched<LogitGradient>& launched) {
  const LogitGradient& gradient = launched.arguments;
  const LogitBytes bytes(gradient.logits);
  Declaration declared = {
      "logit_gradient_kernel", bytes.read(), {{gradient.gradient, bytes.matrix(gradient.pitch)}}};
  declared.reads.push_back({gradient.statistics, bytes.each_row(kRowValues)});
  declared.reads.push_back({gradient.upstream, bytes.each_row(kUpstreamValues)});
  return declared;
}

}  // namespace fusedtp::cuda
