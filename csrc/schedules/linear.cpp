#include "schedules/linear.h"

#include <c10/util/accumulate.h>

#include "kernels/allocate.h"
#include "kernels/join.h"
#include "kernels/matmul.h"
#include "schedules/gather_in_place.h"

namespace fusedtp {
namespace {

// A tensor that may still be on its way. Its gather starts at construction.
class Arriving {
 public:
  Arriving(const at::Tensor& shard, const Leg& leg) : value_(shard), shape_(leg.whole_shape(shard.sizes())) {
    if (leg.splits()) gather_.emplace(*leg.transport, shard, leg.split(shape_));
  }

  const at::Tensor& get() {
    if (gather_) value_ = gather_->finish().view(shape_);
    gather_.reset();
    return value_;
  }

 private:
  at::Tensor value_;
  std::vector<int64_t> shape_;
  std::optional<Gather> gather_;
};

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

// Asks for the choice for a pipeline from `in` to `out`. `widths` are the weights' features on the side that
// does not travel.
Decision choose(const Pieces& pieces, const at::Tensor& input, const Leg& in, const Leg& out,
                int64_t out_features, std::vector<int64_t> widths, bool weight_gradient = false) {
  const Leg& leg = out.transport ? out : in;
  if (!leg.transport || (!out.transport && in.copies())) return {};
  const std::vector<int64_t> shape = in.whole_shape(input.sizes());
  const int64_t tokens = c10::multiply_integers(shape.begin(), shape.end() - 1),
                features = out.transport ? out_features : shape.back();
  const Schedule schedule = out.copies()   ? Schedule::kAllReduce
                            : out.splits() ? Schedule::kScatter
                                           : Schedule::kGather;
  Transport& feeder = *(in.splits() ? in : leg).transport;
  Workload work({schedule, leg.transport->size(), tokens, features, 0,
                 static_cast<int64_t>(input.element_size()),
                 out.transport && in.splits() ? feeder.size() : 1});
  if (leg.splits()) {
    const Split split = folding_for(shape, {&in, &out}).split(leg.dim, leg.sizes, features);
    work.samples = split.widest().extent(0);
    work.rows = split.widest().extent(1);
    work.splits_tokens = split.axis() != kFeatureAxis;
  }
  work.widths = std::move(widths);
  work.weight_gradient = weight_gradient;
  return pieces.choose(work, *leg.transport, feeder, input);
}

std::vector<int64_t> widths_of(at::TensorList weights) {
  std::vector<int64_t> widths;
  for (const at::Tensor& weight : weights) widths.push_back(weight.size(0));
  return widths;
}

// in @ weight^T + bias, whose features go to `outs` in turn.
void multiply_and_split(at::TensorList outs, const at::Tensor& in, const at::Tensor& weight,
                        const at::Tensor& bias) {
  const at::Tensor joined = allocate({in.size(0), in.size(1), weight.size(0)}, in.options());
  matmul_into(joined, in, weight.t(), bias);
  Copies copies;
  copies.split(joined, outs, kFeatureAxis);
  copies.run();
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

void check_plan(const LinearPlan& plan, size_t weights) {
  TORCH_CHECK_VALUE(weights == 1 || (weights > 1 && !plan.output.transport && !plan.weight.transport),
                    "fusedtp: expected one weight, or several with an input leg alone, got ", weights);
}

}  // namespace

std::vector<at::Tensor> linear_forward(const at::Tensor& x, at::TensorList weights, at::TensorList biases,
                                       const LinearPlan& plan, bool keep_gathered) {
  check_plan(plan, weights.size());
  const bool summed = plan.output.transport != nullptr;
  const std::vector<int64_t> widths = widths_of(weights);
  const auto [how, joins] =
      choose(plan.pieces, x, plan.input, plan.output, widths[0], summed ? std::vector{x.size(-1)} : widths);
  if (auto outputs = gather_matmul_in_place(x, weights, biases, plan, how, keep_gathered)) return *outputs;

  Arriving weight(weights[0], plan.weight);
  Pipeline pipeline(x.contiguous(), plan.input, plan.output, widths[0], how, keep_gathered,
                    summed ? biases[0] : at::Tensor());
  std::vector<at::Tensor> outputs(weights.size());
  for (size_t i = 1; i < weights.size(); ++i) outputs[i] = pipeline.empty(widths[i]);

  at::Tensor first = weight.get(), first_bias = summed ? at::Tensor() : biases[0];
  if (joins != Joins::kNone) {  // while the first piece travels
    Copies copies;
    first = copies.join(weights, 0);
    first_bias = join_biases(copies, biases, weights);
    copies.run();
  }
  // ATen gives a batched GEMM its bias by filling the output first. Here that too is done before the first
  // piece lands.
  const bool fills_first = joins == Joins::kNone && pipeline.batches();
  for (size_t i = 0; i < weights.size() && fills_first; ++i) {
    if (biases[i].defined()) (i == 0 ? pipeline.result() : outputs[i]).copy_(biases[i]);
  }
  pipeline.run([&](const Box& box, const at::Tensor& in, const at::Tensor& out) {
    std::vector<at::Tensor> outs = {out};
    for (size_t i = 1; i < weights.size(); ++i) outs.push_back(box.tokens_of(pipeline.fold(outputs[i])));
    if (joins != Joins::kNone) return multiply_and_split(outs, in, first, first_bias);
    for (size_t i = 0; i < weights.size(); ++i) {
      const at::Tensor right = (i == 0 ? box.features_of(first, 0) : weights[i]).t();
      const at::Tensor& bias = i == 0 ? first_bias : biases[i];
      fills_first&& bias.defined() ? matmul_add(outs[i], in, right) : matmul_into(outs[i], in, right, bias);
    }
  });
  outputs[0] = pipeline.finish();
  if (keep_gathered) outputs.push_back(pipeline.gathered());
  return outputs;
}

std::vector<at::Tensor> linear_backward(at::TensorList grads, const at::Tensor& x, at::TensorList weights,
                                        const LinearPlan& plan, bool regather, at::IntArrayRef needs) {
  const size_t count = weights.size();
  check_plan(plan, count);
  const at::IntArrayRef of_weights = needs.slice(1, count), of_biases = needs.slice(1 + count);
  const bool needs_weights = std::ranges::any_of(of_weights, std::identity()),
             needs_parameters = needs_weights || std::ranges::any_of(of_biases, std::identity());
  const std::vector<int64_t> widths = widths_of(weights);
  std::vector<at::Tensor> whole_grads;
  for (const at::Tensor& grad : grads) whole_grads.push_back(grad.contiguous());

  // In 1D a second gather of x has the link during the input-gradient GEMM, and the scatter has it
  // afterwards. Their buffers then never exist together.
  const bool takes_turns = regather && needs_weights && plan.input.splits() && !plan.output.splits();

  // Transfers start in the order they are needed: the weight and the output gradient, then the input.
  std::optional<Arriving> weight, grad, input;
  std::optional<Pipeline> pipeline;
  Joins joins = Joins::kNone;
  at::Tensor first_grad = whole_grads[0];
  if (needs[0]) {
    const int64_t features = plan.weight.whole_shape(weights[0].sizes()).back();
    Pieces pieces = plan.pieces.reversed();
    if (takes_turns) pieces.count = 0;
    const Decision decision = choose(pieces, first_grad, plan.output, plan.input, features,
                                     plan.input.transport ? widths : std::vector{features},
                                     /*weight_gradient=*/needs_weights && !plan.output.splits());
    joins = decision.joins;
    at::Tensor first_weight = weights[0];
    if (joins != Joins::kNone) std::tie(first_grad, first_weight) = join_for_backward(whole_grads, weights);
    weight.emplace(first_weight, plan.weight);
    pipeline.emplace(first_grad, plan.output, plan.input, features, decision.how, needs_parameters);
  } else {
    grad.emplace(first_grad, plan.output);
  }
  if (needs_weights) input.emplace(x, regather ? plan.input : Leg{});

  if (pipeline) {
    const at::Tensor first = weight->get();
    weight.reset();
    pipeline->run([&](const Box& box, const at::Tensor& in, const at::Tensor& out) {
      matmul_into(out, in, box.features_of(first, 1));
      for (size_t i = 1; i < count && joins == Joins::kNone; ++i) {
        matmul_add(out, box.tokens_of(pipeline->fold(whole_grads[i])), box.features_of(weights[i], 1));
      }
      if (takes_turns) input->get();
    });
  }
  if (joins == Joins::kNone) whole_grads[0] = pipeline ? pipeline->gathered() : grad->get();

  std::vector<at::Tensor> results(needs[0] ? 1 : 0);
  Pipeline* travelling = pipeline ? &*pipeline : nullptr;
  if (joins == Joins::kWeightGradientsToo && std::ranges::all_of(of_weights, std::identity())) {
    const at::Tensor all = weight_gradient(first_grad, input->get(), plan, travelling);
    for (const at::Tensor& each : weights) results.push_back(allocate(each.sizes(), each.options()));
    Copies copies;
    copies.split(all, at::TensorList(results).slice(1), 0);
    copies.run();
  } else {
    for (size_t i = 0; i < count; ++i) {
      if (of_weights[i]) results.push_back(weight_gradient(whole_grads[i], input->get(), plan, travelling));
    }
  }
  for (size_t i = 0; i < count; ++i) {
    if (of_biases[i]) results.push_back(as_matrix(whole_grads[i]).sum(0));
  }
  if (pipeline) results[0] = pipeline->finish();
  return results;
}

}  // namespace fusedtp
