#include "schedules/gather_in_place.h"

#include "kernels/allocate.h"
#include "kernels/gather_gemm.h"
#include "kernels/matmul.h"

namespace fusedtp {

std::optional<std::vector<at::Tensor>> gather_matmul_in_place(const at::Tensor& x, at::TensorList weights,
                                                              at::TensorList biases, const LinearPlan& plan,
                                                              const Pipelining& how, bool keep_gathered) {
  if (!plan.input.splits() || plan.output.transport || plan.weight.transport || how.form == Form::kSliced)
    return std::nullopt;
  Transport& transport = *plan.input.transport;
  if (!transport.facts().lands_in_place || x.numel() == 0 || x.nbytes() % Exchange::Landing::kAlignment)
    return std::nullopt;
  std::vector<int64_t> shape = plan.input.whole_shape(x.sizes());
  const Split split = plan.input.split(shape);
  // Shards must be equal, and follow each other in the gathered tensor as they do in the transport's buffer.
  if (split.axis() != 1 || split.whole().extent(0) != 1 || !split.even()) return std::nullopt;
  const at::Tensor shard = as_matrix(x.contiguous());
  // A CPU gains only the copy out of the buffer, which a tensor that is kept needs anyway.
  const bool fused = transport.size() <= kMaxGemmRanks && gather_gemm_supports(shard, weights[0], biases[0]);
  if (!fused && (!x.is_cpu() || keep_gathered || !plan.pieces.automatic())) return std::nullopt;

  // Between each two ranks, one piece and no pipelining are the same message.
  const int64_t sent_pieces = std::max<int64_t>(how.pieces, 1), rank = transport.rank(),
                shard_rows = shard.size(0);
  Gather gather(transport, shard, split, {Form::kRing, sent_pieces}, /*keep=*/false);
  const Exchange::Landing landing = gather.exchange().landing();
  const at::Tensor rows = landing.regions.view(x.scalar_type()).view({-1, shard.size(1)});

  std::vector<at::Tensor> outputs;
  for (const at::Tensor& weight : weights) {
    std::vector<int64_t> out_shape = shape;
    out_shape.back() = weight.size(0);
    outputs.push_back(allocate(out_shape, x.options()));
  }
  const auto multiply = [&](const at::Tensor& in, int64_t first_row, size_t first_weight = 0) {
    for (size_t i = first_weight; i < weights.size(); ++i) {
      matmul_into(as_matrix(outputs[i]).narrow(0, first_row, in.size(0)), in, weights[i].t(), biases[i]);
    }
  };

  if (fused) {
    rows.narrow(0, rank * shard_rows, shard_rows).copy_(shard);
    Arrivals arrivals = {rank,          transport.size(),    shard_rows,     {},
                         landing.flags, landing.flag_stride, landing.before, transport.timeout().count()};
    for (const Piece& piece : cut(split.shard(0), sent_pieces, gather_taper(transport.size()))) {
      if (!piece.empty()) arrivals.piece_ends.push_back(piece.back().hi[1]);
    }
    gather_gemm(as_matrix(outputs[0]), rows, weights[0], biases[0], arrivals);
    multiply(rows, 0, 1);
    gather.exchange().leave_in_place(/*wait=*/false);  // the GEMM has seen every flag
  } else if (how.form == Form::kWhole) {
    rows.narrow(0, rank * shard_rows, shard_rows).copy_(shard);
    gather.exchange().leave_in_place(/*wait=*/true);
    multiply(rows, 0);
  } else {
    multiply(shard, rank * shard_rows);
    gather.exchange().leave_in_place(/*wait=*/true);
    multiply(rows.slice(0, 0, rank * shard_rows), 0);
    multiply(rows.slice(0, (rank + 1) * shard_rows), (rank + 1) * shard_rows);
  }

  if (keep_gathered) outputs.push_back(rows.clone().view(shape));
  gather.finish();
  return outputs;
}

}  // namespace fusedtp
