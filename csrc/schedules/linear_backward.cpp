#include "kernels/allocate.h"
#include "kernels/join.h"
#include "kernels/matmul.h"
#include "schedules/fused_ring.h"
#include "schedules/linear_plan.h"

namespace fusedtp {
namespace {

// grad^T @ x. `pipeline`'s sum is travelling meanwhile; if it has two rounds, each gets half of the GEMM.
at::Tensor weight_gradient(const at::Tensor& grad, const at::Tensor& x, const LinearPlan& plan,
                           Pipeline* pipeline) {
  const at::Tensor left = as_matrix(grad).t(), right = as_matrix(x);
  if (plan.weight.splits()) {
    Transport& transport = *plan.weight.transport;
    const auto scatter =
        make_scatter(transport, plan.weight.split({left.size(0), right.size(1)}), x.options(),
                     {transport.hosts().two_level() ? Form::kSliced : Form::kRing, 1}, {},
                     /*batched=*/false);
    scatter->produce([&](size_t region, const at::Tensor& partial) {
      const Box& box = scatter->regions()[region];
      matmul_into(partial[0], left.narrow(0, box.lo[1], box.extent(1)), box.features_of(right, 1));
    });
    return scatter->finish()[0];
  }

  const at::Tensor result = allocate({left.size(0), right.size(1)}, x.options());
  const bool two_rounds = pipeline && pipeline->has_second_round();
  const int64_t first = two_rounds ? taper(left.size(0), 2)[0] : left.size(0);
  matmul_into(result.slice(0, 0, first), left.slice(0, 0, first), right);
  if (two_rounds) {
    pipeline->advance();
    matmul_into(result.slice(0, first), left.slice(0, first), right);
  }
  return result;
}

std::pair<at::Tensor, at::Tensor> join_for_backward(at::TensorList grads, at::TensorList weights) {
  std::vector<at::Tensor> matrices;
  for (const at::Tensor& grad : grads) matrices.push_back(as_matrix(grad));
  Copies copies;
  const at::Tensor grad = copies.join(matrices, 1), weight = copies.join(weights, 0);
  copies.run();
  std::vector<int64_t> shape = grads[0].sizes().vec();
  shape.back() = grad.size(1);
  return {grad.view(shape), weight};
}

// What linear_backward is asked for.
struct Needs {
  Needs(at::IntArrayRef flags, size_t count)
      : input(flags[0]), of_weights(flags.slice(1, count)), of_biases(flags.slice(1 + count)) {}

  bool input;
  at::IntArrayRef of_weights, of_biases;
  bool weights = std::ranges::any_of(of_weights, std::identity());
  bool parameters = weights || std::ranges::any_of(of_biases, std::identity());
};

// In 1D a second gather of x has the link during the input-gradient GEMM, and the scatter has it afterwards.
// Their buffers then never exist together.
bool takes_turns(const LinearPlan& plan, bool regather, const Needs& needs) {
  return regather && needs.weights && plan.input.splits() && !plan.output.splits();
}

// Appends those of the weights and the biases. `x` is whole, and so are `grads`.
void add_parameter_gradients(std::vector<at::Tensor>& results, at::TensorList grads, const at::Tensor& x,
                             const LinearPlan& plan, at::IntArrayRef of_weights, at::IntArrayRef of_biases,
                             Pipeline* travelling = nullptr) {
  for (size_t i = 0; i < of_weights.size(); ++i) {
    if (of_weights[i]) results.push_back(weight_gradient(grads[i], x, plan, travelling));
  }
  for (size_t i = 0; i < of_biases.size(); ++i) {
    if (of_biases[i]) results.push_back(as_matrix(grads[i]).sum(0));
  }
}

std::vector<at::Tensor> fused_backward(at::TensorList grads, const at::Tensor& x, at::TensorList weights,
                                       const LinearPlan& plan, const Decision& decision, const Needs& needs) {
  if (plan.output.transport) {
    const auto gathered = fused_gather_matmul(grads[0], weights, {}, plan.output, decision, needs.parameters);
    std::vector<at::Tensor> results = {gathered[0]};
    add_parameter_gradients(results, gathered.back(), x, plan, needs.of_weights, needs.of_biases);
    return results;
  }
  std::vector<at::Tensor> ins = grads.vec(), rights = weights.vec(), results(1);
  if (std::ssize(weights) > fused::kMaxWeights) {
    const auto [grad, weight] = join_for_backward(grads, weights);
    ins = {grad}, rights = {weight};
  }
  FusedScatter scatter(ins, rights, plan.input, decision);
  add_parameter_gradients(results, grads, x, plan, needs.of_weights, needs.of_biases);
  results[0] = scatter.finish();
  return results;
}

std::vector<at::Tensor> backward(std::vector<at::Tensor> grads, const at::Tensor& x, at::TensorList weights,
                                 const LinearPlan& plan, const Decision& decision, bool regather,
                                 const Needs& needs) {
  if (decision.how.form == Form::kFused && fused_gemm_supports(grads, weights))
    return fused_backward(grads, x, weights, plan, decision, needs);

  // Transfers start in the order they are needed: the weight and the output gradient, then the input.
  std::optional<Arriving> weight, grad, input;
  std::optional<Pipeline> pipeline;
  const Joins joins = decision.joins;
  at::Tensor first_grad = grads[0];
  if (needs.input) {
    at::Tensor first_weight = weights[0];
    if (joins != Joins::kNone) std::tie(first_grad, first_weight) = join_for_backward(grads, weights);
    weight.emplace(first_weight, plan.weight);
    pipeline.emplace(first_grad, plan.output, plan.input, plan.weight.whole_shape(weights[0].sizes()).back(),
                     piecewise(decision.how), needs.parameters);
  } else {
    grad.emplace(first_grad, plan.output);
  }
  if (needs.weights) input.emplace(x, regather ? plan.input : Partition{});

  if (pipeline) {
    const at::Tensor first = weight->get();
    weight.reset();
    pipeline->run([&](const Box& box, const at::Tensor& in, const at::Tensor& out) {
      matmul_into(out, in, box.features_of(first, 1));
      for (size_t i = 1; i < weights.size() && joins == Joins::kNone; ++i) {
        matmul_add(out, box.tokens_of(pipeline->fold(grads[i])), box.features_of(weights[i], 1));
      }
      if (takes_turns(plan, regather, needs)) input->get();
    });
  }
  if (joins == Joins::kNone) grads[0] = pipeline ? pipeline->gathered() : grad->get();

  std::vector<at::Tensor> results(needs.input ? 1 : 0);
  Pipeline* travelling = pipeline ? &*pipeline : nullptr;
  const at::Tensor whole_x = input ? input->get() : at::Tensor();
  const bool as_one =
      joins == Joins::kWeightGradientsToo && std::ranges::all_of(needs.of_weights, std::identity());
  if (as_one) {
    const at::Tensor all = weight_gradient(first_grad, whole_x, plan, travelling);
    for (const at::Tensor& each : weights) results.push_back(allocate(each.sizes(), each.options()));
    Copies copies;
    copies.split(all, at::TensorList(results).slice(1), 0);
    copies.run();
  }
  add_parameter_gradients(results, grads, whole_x, plan, as_one ? at::IntArrayRef() : needs.of_weights,
                          needs.of_biases, travelling);
  if (pipeline) results[0] = pipeline->finish();
  return results;
}

}  // namespace

std::vector<at::Tensor> linear_backward(at::TensorList grads, const at::Tensor& x, at::TensorList weights,
                                        const LinearPlan& plan, bool regather, at::IntArrayRef flags) {
  check_plan(plan, weights.size());
  const Needs needs(flags, weights.size());
  std::vector<at::Tensor> dense;
  for (const at::Tensor& grad : grads) dense.push_back(grad.contiguous());

  Decision decision;
  if (needs.input) {
    const int64_t features = plan.weight.whole_shape(weights[0].sizes()).back();
    Pieces pieces = plan.pieces.reversed();
    if (takes_turns(plan, regather, needs)) pieces.count = 0;
    decision = choose(plan, pieces, dense[0], /*backward=*/true, features,
                      plan.input.transport ? widths_of(weights) : std::vector{features},
                      /*weight_gradient=*/needs.weights && !plan.output.splits());
  }
  return carry_out(plan, decision, [&](const LinearPlan& on, const Decision& decided) {
    return backward(dense, x, weights, on, decided, regather, needs);
  });
}

}  // namespace fusedtp
