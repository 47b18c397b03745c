#include "schedules/norm.h"

#include "kernels/matmul.h"
#include "kernels/norm.h"

namespace fusedtp {
namespace {

// Starts an all-gather of every rank's `pairs`, [rows, 2], into [ranks, rows, 2].
Gather share_pairs(Transport& transport, const at::Tensor& pairs) {
  const std::vector<int64_t> one_each(transport.size(), 1);
  return {transport, pairs, Split({{}, {transport.size(), pairs.size(0), 2}}, 0, one_each)};
}

}  // namespace

std::pair<at::Tensor, at::Tensor> norm_forward(const at::Tensor& x, const at::Tensor& weight,
                                               const at::Tensor& bias, double eps, bool centred,
                                               const Partition& features) {
  TORCH_CHECK_VALUE(std::ssize(features.sizes) <= cuda::kMaxNormRanks, "fusedtp::norm: expected at most ",
                    cuda::kMaxNormRanks, " ranks, got ", features.sizes.size());
  const LocalNorm norm(as_matrix(x), weight, bias, centred, features.whole_shape(x.sizes()).back());
  const at::Tensor statistics =
      features.splits() ? share_pairs(*features.transport, norm.statistics()).finish() : at::Tensor();
  const auto [y, saved] = norm.normalize(
      statistics, features.splits() ? at::IntArrayRef(features.sizes) : x.sizes().slice(x.dim() - 1), eps);
  return {y.view(x.sizes()), saved};
}

std::vector<at::Tensor> norm_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& weight,
                                      const at::Tensor& bias, const at::Tensor& saved, bool centred,
                                      const Partition& features, at::IntArrayRef needs) {
  LocalNorm norm(as_matrix(x), weight, bias, centred, features.whole_shape(x.sizes()).back());
  norm.begin_backward(as_matrix(dy), saved, needs.at(1), needs.at(2),
                      /*one_pass=*/needs[0] && !features.splits());

  at::Tensor dx, dweight, dbias;
  std::optional<Gather> sums;
  if (!needs[0]) {
    norm.row_sums();
  } else if (features.splits()) {
    sums.emplace(share_pairs(*features.transport, norm.row_sums()));
  } else {
    dx = norm.input_gradient({});
  }
  // The parameters' gradients are computed while the row sums travel.
  if (needs[1] || needs[2]) std::tie(dweight, dbias) = norm.parameter_gradients();
  if (sums) dx = norm.input_gradient(sums->finish());

  std::vector<at::Tensor> results;
  if (needs[0]) results.push_back(dx.view(x.sizes()));
  if (needs[1]) results.push_back(dweight);
  if (needs[2]) results.push_back(dbias);
  return results;
}

}  // namespace fusedtp
