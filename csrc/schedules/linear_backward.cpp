#include <c10/util/accumulate.h>

#include "kernels/join.h"
#include "kernels/matmul.h"
#include "schedules/fused_ring.h"
#include "schedules/linear_plan.h"

namespace fusedtp {
namespace {

// Returns this rank's shard of the weight gradient grad^T @ x in 3D, by a reduce-scatter over the ranks that
// shard the weight.
at::Tensor scattered_weight_gradient(const at::Tensor& grad, const at::Tensor& x, const Partition& weight) {
  const at::Tensor left = as_matrix(grad).t(), right = as_matrix(x);
  Transport& transport = *weight.transport;
  const auto scatter = make_scatter(transport, weight.split({left.size(0), right.size(1)}), x.options(),
                                    {transport.hosts().two_level() ? Form::kSliced : Form::kRing, 1}, {},
                                    /*batched=*/false);
  scatter->produce([&](size_t region, const at::Tensor& partial) {
    const Box& box = scatter->regions()[region];
    matmul_into(partial[0], left.narrow(0, box.lo[1], box.extent(1)), box.features_of(right, 1));
  });
  return scatter->finish()[0];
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

// Which gradients linear_backward is asked for.
struct Needs {
  Needs(at::IntArrayRef flags, size_t count)
      : input(flags[0]), of_weights(flags.slice(1, count)), of_biases(flags.slice(1 + count)) {}

  bool input;
  at::IntArrayRef of_weights, of_biases;
  bool weights = std::ranges::any_of(of_weights, std::identity());
  bool parameters = weights || std::ranges::any_of(of_biases, std::identity());
};

// Whether the second gather of x (for `regather`) and the scatter of the input gradient use the link one
// after the other, as they do in 1D. The gather overlaps with the input gradient's GEMM, and the scatter
// follows it, so their buffers never exist at the same time.
bool takes_turns(const LinearPlan& plan, bool regather, const Needs& needs) {
  return regather && needs.weights && plan.input.splits() && !plan.output.splits();
}

// One run of a linear's backward. Queued weight gradients are computed while its transfer runs. That is
// before the input gradient's GEMM if the transfer is a gather, and after that GEMM if the transfer is a sum.
class Backward {
 public:
  Backward(const at::Tensor& x, at::TensorList weights, const LinearPlan& plan, const Decision& decision,
           const Needs& needs, GradientQueue& queue, const Turn& turn)
      : x_(x),
        weights_(weights),
        plan_(plan),
        decision_(decision),
        needs_(needs),
        queue_(queue),
        turn_(turn) {}

  std::vector<at::Tensor> fused(at::TensorList grads) {
    if (plan_.output.transport) {
      const auto gathered = fused_gather_matmul(grads[0], weights_, {}, plan_.output, decision_,
                                                needs_.parameters, [&] { fill(); });
      start_parameter_gradients(gathered.back(), x_);
      return results(gathered[0]);
    }
    std::vector<at::Tensor> ins = grads.vec(), rights = weights_.vec();
    if (std::ssize(weights_) > fused::kMaxWeights) {
      const auto [grad, weight] = join_for_backward(grads, weights_);
      ins = {grad}, rights = {weight};
    }
    FusedScatter scatter(ins, rights, plan_.input, decision_);
    start_parameter_gradients(grads, x_);
    fill();
    return results(scatter.finish());
  }

  std::vector<at::Tensor> in_pieces(std::vector<at::Tensor> grads, bool regather) {
    // Transfers start in the order they are needed: the weight and the output gradient, then the input.
    std::optional<Arriving> weight, grad, input;
    std::optional<Pipeline> pipeline;
    const Joins joins = decision_.joins;
    at::Tensor first_grad = grads[0];
    if (needs_.input) {
      at::Tensor first_weight = weights_[0];
      if (joins != Joins::kNone) std::tie(first_grad, first_weight) = join_for_backward(grads, weights_);
      weight.emplace(first_weight, plan_.weight);
      pipeline.emplace(first_grad, plan_.output, plan_.input,
                       plan_.weight.whole_shape(weights_[0].sizes()).back(), piecewise(decision_.how),
                       needs_.parameters);
    } else {
      grad.emplace(first_grad, plan_.output);
    }
    if (needs_.weights) input.emplace(x_, regather ? plan_.input : Partition{});
    if (plan_.output.splits()) fill();

    if (pipeline) {
      const at::Tensor first = weight->get();
      weight.reset();
      pipeline->run([&](const Box& box, const at::Tensor& in, const at::Tensor& out) {
        matmul_into(out, in, box.features_of(first, 1));
        for (size_t i = 1; i < weights_.size() && joins == Joins::kNone; ++i) {
          matmul_add(out, box.tokens_of(pipeline->fold(grads[i])), box.features_of(weights_[i], 1));
        }
        if (takes_turns(plan_, regather, needs_)) input->get();
      });
    }
    if (joins == Joins::kNone) grads[0] = pipeline ? pipeline->gathered() : grad->get();

    const bool as_one =
        joins == Joins::kWeightGradientsToo && std::ranges::all_of(needs_.of_weights, std::identity());
    start_parameter_gradients(grads, input ? input->get() : at::Tensor(), as_one ? first_grad : at::Tensor());
    if (!pipeline) return results({});
    if (plan_.input.transport && pipeline->has_second_round()) {
      fill([&] { pipeline->advance(); });
    } else if (plan_.input.transport) {
      fill();
    }
    return results(pipeline->finish());
  }

 private:
  void fill(const std::function<void()>& halfway = {}) { queue_.fill(turn_, decision_.cover, halfway); }

  // Computes the bias gradients, and queues the weight gradients. `x` and `grads` are already gathered.
  // `joined`, if defined, is `grads` concatenated along the features, and all weights then share one GEMM.
  void start_parameter_gradients(at::TensorList grads, const at::Tensor& x, const at::Tensor& joined = {}) {
    std::vector<at::Tensor> needed;
    for (size_t i = 0; i < grads.size(); ++i) {
      if (needs_.of_weights[i]) needed.push_back(grads[i]);
      if (needs_.of_biases[i]) of_biases_.push_back(as_matrix(grads[i]).sum(0));
    }
    if (needed.empty()) return;
    if (plan_.weight.splits())
      return of_weights_.push_back(scattered_weight_gradient(grads[0], x, plan_.weight));
    queue_.push(
        turn_, typical_flops(x),
        joined.defined() ? WeightGradients({joined}, x, widths_of(weights_)) : WeightGradients(needed, x));
  }

  // The FLOPs of a typical rank's weight gradients, for the queue's account. On a GPU this is the GEMMs'
  // predicted time at the full rate, so it includes multiprocessors that a narrow GEMM leaves idle: such a
  // GEMM still hides a transfer for as long as it runs.
  double typical_flops(const at::Tensor& x) const {
    const double tokens = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), count = weights_.size();
    const double in = plan_.pieces.in_features, out = plan_.pieces.out_features;
    const Machine& machine = decision_.cover.machine;
    if (!machine.multiprocessors) return 2 * tokens * in * out;
    Clock clock(machine, x.element_size());
    clock.gemm(1, std::ceil(out / count), in, tokens);
    return count * clock.compute * machine.flops;
  }

  std::vector<at::Tensor> results(const at::Tensor& of_input) {
    if (needs_.weights && !plan_.weight.splits() && !turn_.defers()) of_weights_ = queue_.take(turn_.key);
    std::vector<at::Tensor> all(needs_.input ? 1 : 0, of_input);
    all.insert(all.end(), of_weights_.begin(), of_weights_.end());
    all.insert(all.end(), of_biases_.begin(), of_biases_.end());
    return all;
  }

  const at::Tensor& x_;
  at::TensorList weights_;
  const LinearPlan& plan_;
  const Decision& decision_;
  const Needs& needs_;
  GradientQueue& queue_;
  Turn turn_;
  std::vector<at::Tensor> of_weights_, of_biases_;
};

}  // namespace

std::vector<at::Tensor> linear_backward(at::TensorList grads, const at::Tensor& x, at::TensorList weights,
                                        const LinearPlan& plan, bool regather, at::IntArrayRef flags,
                                        GradientQueue& queue, const Turn& turn) {
  check_plan(plan, weights.size());
  const Needs needs(flags, weights.size());
  std::vector<at::Tensor> dense;
  for (const at::Tensor& grad : grads) dense.push_back(grad.contiguous());

  const double waiting_flops = queue.begin(turn);
  Decision decision;
  if (needs.input) {
    const int64_t features = plan.weight.whole_shape(weights[0].sizes()).back();
    Pieces pieces = plan.pieces.reversed();
    if (takes_turns(plan, regather, needs)) pieces.count = 0;
    decision = choose(plan, pieces, dense[0], /*backward=*/true, features,
                      plan.input.transport ? widths_of(weights) : std::vector{features},
                      /*weight_gradient=*/needs.weights && !plan.output.splits(), waiting_flops);
  }
  return carry_out(plan, decision, [&](const LinearPlan& on, const Decision& decided) {
    const bool warms_up = &decided != &decision;  // a warm-up must not change the pass's queue
    std::optional<GradientQueue> dropped;
    if (warms_up) dropped.emplace().begin({});
    Backward backward(x, weights, on, decided, needs, warms_up ? *dropped : queue, warms_up ? Turn{} : turn);
    const bool fuses = decided.how.form == Form::kFused && fused_gemm_supports(dense, weights);
    return fuses ? backward.fused(dense) : backward.in_pieces(dense, regather);
  });
}

}  // namespace fusedtp
