#include "schedules/gather_in_place.h"

#include "kernels/allocate.h"
#include "kernels/matmul.h"

namespace fusedtp {

std::optional<std::vector<at::Tensor>> gather_matmul_in_place(const at::Tensor& x, at::TensorList weights,
                                                              at::TensorList biases, const LinearPlan& plan,
                                                              const Pipelining& how) {
  if (!plan.input.splits() || plan.output.transport || plan.weight.transport || how.form == Form::kSliced ||
      !x.is_cpu() || !plan.pieces.automatic())
    return std::nullopt;
  Transport& transport = *plan.input.transport;
  if (!transport.facts().lands_in_place || x.numel() == 0 ||
      x.nbytes() % PeerMemoryExchange::Landing::kAlignment)
    return std::nullopt;
  std::vector<int64_t> shape = plan.input.whole_shape(x.sizes());
  const Split split = plan.input.split(shape);
  // Shards must be equal, and follow each other in the gathered tensor as they do in the transport's buffer.
  if (split.axis() != 1 || split.whole().extent(0) != 1 || !split.even()) return std::nullopt;
  const at::Tensor shard = as_matrix(x.contiguous());

  // The whole form sends the same messages as a ring with one piece, so a ring serves for both.
  const int64_t sent_pieces = std::max<int64_t>(how.pieces, 1), rank = transport.rank(),
                shard_rows = shard.size(0);
  Gather gather(transport, shard, split, {Form::kRing, sent_pieces}, /*keep=*/false);
  const at::Tensor rows =
      gather.exchange().in_place()->landing().regions.view(x.scalar_type()).view({-1, shard.size(1)});

  std::vector<at::Tensor> outputs;
  for (const at::Tensor& weight : weights) {
    std::vector<int64_t> out_shape = shape;
    out_shape.back() = weight.size(0);
    outputs.push_back(allocate(out_shape, x.options()));
  }
  const auto multiply = [&](const at::Tensor& in, int64_t first_row) {
    for (size_t i = 0; i < weights.size(); ++i) {
      matmul_into(as_matrix(outputs[i]).narrow(0, first_row, in.size(0)), in, weights[i].t(), biases[i]);
    }
  };

  if (how.form == Form::kWhole) {
    rows.narrow(0, rank * shard_rows, shard_rows).copy_(shard);
    gather.wait();
    multiply(rows, 0);
  } else {
    multiply(shard, rank * shard_rows);
    gather.wait();
    multiply(rows.slice(0, 0, rank * shard_rows), 0);
    multiply(rows.slice(0, (rank + 1) * shard_rows), (rank + 1) * shard_rows);
  }
  gather.finish();
  return outputs;
}

}  // namespace fusedtp
