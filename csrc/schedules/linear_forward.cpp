#include "kernels/allocate.h"
#include "kernels/join.h"
#include "kernels/matmul.h"
#include "kernels/views.h"
#include "schedules/fused_ring.h"
#include "schedules/gather_in_place.h"
#include "schedules/linear_plan.h"

namespace fusedtp {
namespace {

// Computes in @ weight^T + bias for concatenated weights, and splits the result's features among `outs`.
void multiply_and_split(at::TensorList outs, const at::Tensor& in, const at::Tensor& weight,
                        const at::Tensor& bias) {
  const at::Tensor joined = allocate({in.size(0), in.size(1), weight.size(0)}, in.options());
  matmul_into(joined, in, transposed(weight), bias);
  Copies copies;
  copies.split(joined, outs, kFeatureAxis);
  copies.run();
}

std::vector<at::Tensor> forward(const at::Tensor& x, at::TensorList weights, at::TensorList biases,
                                const LinearPlan& plan, const Decision& decision, bool keep_gathered) {
  const bool summed = plan.output.transport != nullptr;
  if (decision.how.form == Form::kFused) {
    std::vector<at::Tensor> rights;
    for (const at::Tensor& weight : weights) rights.push_back(weight.t());
    if (summed && fused_gemm_supports(x, rights))
      return {FusedScatter(x, rights, plan.output, decision).finish(biases[0])};
    if (!summed && fused_gemm_supports(x, rights, biases))
      return fused_gather_matmul(x, rights, biases, plan.input, decision, keep_gathered);
  }
  const Pipelining how = piecewise(decision.how);
  const Joins joins = decision.joins;
  const std::vector<int64_t> widths = widths_of(weights);
  if (auto outputs = keep_gathered ? std::nullopt : gather_matmul_in_place(x, weights, biases, plan, how))
    return *outputs;

  Arriving weight(weights[0], plan.weight);
  Pipeline pipeline(x, plan.input, plan.output, widths[0], how, keep_gathered,
                    summed ? biases[0] : at::Tensor());
  std::vector<at::Tensor> outputs(weights.size());
  for (size_t i = 1; i < weights.size(); ++i) outputs[i] = pipeline.empty(widths[i]);

  at::Tensor first = weight.get(), first_bias = summed ? at::Tensor() : biases[0];
  if (joins != Joins::kNone) {  // the weights are concatenated while the first piece travels
    Copies copies;
    first = copies.join(weights, 0);
    first_bias = join_biases(copies, biases, weights);
    copies.run();
  }
  // ATen adds the bias of a batched GEMM by first copying it into the output. Making that copy here instead
  // overlaps it with the wait for the first piece.
  const bool fills_first = joins == Joins::kNone && pipeline.batches();
  for (size_t i = 0; i < weights.size() && fills_first; ++i) {
    if (biases[i].defined()) (i == 0 ? pipeline.result() : outputs[i]).copy_(biases[i]);
  }
  pipeline.run([&](const Box& box, const at::Tensor& in, const at::Tensor& out) {
    std::vector<at::Tensor> outs = {out};
    for (size_t i = 1; i < weights.size(); ++i) outs.push_back(box.tokens_of(pipeline.fold(outputs[i])));
    if (joins != Joins::kNone) return multiply_and_split(outs, in, first, first_bias);
    for (size_t i = 0; i < weights.size(); ++i) {
      const at::Tensor right = transposed(i == 0 ? box.features_of(first, 0) : weights[i]);
      const at::Tensor& bias = i == 0 ? first_bias : biases[i];
      fills_first&& bias.defined() ? matmul_add(outs[i], in, right) : matmul_into(outs[i], in, right, bias);
    }
  });
  outputs[0] = pipeline.finish();
  if (keep_gathered) outputs.push_back(pipeline.gathered());
  return outputs;
}

}  // namespace

std::vector<at::Tensor> linear_forward(const at::Tensor& x, at::TensorList weights, at::TensorList biases,
                                       const LinearPlan& plan, bool keep_gathered) {
  check_plan(plan, weights.size());
  const Decision decision = choose(plan, plan.pieces, x, /*backward=*/false, weights[0].size(0),
                                   plan.output.transport ? std::vector{x.size(-1)} : widths_of(weights));
  return carry_out(plan, decision,
                   [&, dense = x.contiguous()](const LinearPlan& on, const Decision& decided) {
                     return forward(dense, weights, biases, on, decided, keep_gathered);
                   });
}

}  // namespace fusedtp
