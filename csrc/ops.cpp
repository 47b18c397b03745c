// The operators. Each takes group names and explicit sizes, waits for its own transfers, and returns new
// tensors. An empty group name means one rank. Gradients are wired up in fusedtp/_core/autograd.py.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "kernels/allocate.h"
#include "schedules/head.h"
#include "schedules/linear.h"
#include "schedules/norm.h"
#include "schedules/route.h"
#include "schedules/routed_rows.h"
#include "schedules/softmax.h"
#include "schedules/summa.h"
#include "transport/claim.h"

namespace fusedtp {
namespace {

using Names = std::vector<std::string>;
using Tensors = std::vector<at::Tensor>;
using Optional = std::optional<at::Tensor>;
using OptionalTensors = c10::List<Optional>;

at::Tensor or_undefined(const Optional& tensor) {
  return tensor.value_or(at::Tensor());
}

// Held by every operator. The caller has applied autocast already, and some backends change the device.
struct Scope {
  Scope(const at::Tensor& tensor, c10::ArrayRef<std::string> groups)
      : claim(groups), device(tensor.device()) {}
  ~Scope() noexcept(false) {
    if (std::uncaught_exceptions() == exceptions) claim.finish();
  }

  Claim claim;
  int exceptions = std::uncaught_exceptions();
  c10::DeviceGuard device;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
};

std::shared_ptr<Transport> find(const std::string& group, const at::Tensor& like) {
  auto transport = group.empty() ? nullptr : transport_for(group, like.device());
  return transport && transport->size() > 1 ? transport : nullptr;
}

Partition partition(const std::string& group, int64_t dim, at::IntArrayRef sizes, const at::Tensor& like) {
  Partition partition = {find(group, like), dim, sizes.vec()};
  TORCH_CHECK_VALUE(!partition.splits() ||
                        (0 <= dim && dim < like.dim() && std::ssize(sizes) == partition.transport->size()),
                    "fusedtp: expected a dimension of the tensor and one size for each rank, got ", dim,
                    " and ", sizes);
  return partition;
}

// The groups are the three partitions' and the whole team's.
LinearPlan linear_plan(const Names& groups, at::IntArrayRef dims, std::array<at::IntArrayRef, 3> sizes,
                       Pieces pieces, const at::Tensor& activation, const at::Tensor& weight) {
  return {partition(groups.at(0), dims.at(0), sizes[0], activation),
          partition(groups.at(1), dims.at(1), sizes[1], activation),
          partition(groups.at(2), 1, sizes[2], weight), pieces};
}

Tensors linear_op(const at::Tensor& x, at::TensorList weights, const OptionalTensors& biases,
                  bool keep_gathered, Names groups, at::IntArrayRef dims, at::IntArrayRef input_sizes,
                  at::IntArrayRef output_sizes, at::IntArrayRef weight_sizes, int64_t pieces,
                  at::IntArrayRef features) {
  const Scope scope(x, groups);
  TORCH_CHECK_VALUE(biases.size() == weights.size(),
                    "fusedtp::linear: expected one bias or None for each weight");
  Tensors dense_biases;
  for (size_t i = 0; i < biases.size(); ++i) dense_biases.push_back(or_undefined(biases.get(i)));
  const LinearPlan plan =
      linear_plan(groups, dims, {input_sizes, output_sizes, weight_sizes},
                  {pieces, features.at(0), features.at(1), find(groups.at(3), x)}, x, weights.at(0));
  TORCH_CHECK_VALUE(!keep_gathered || plan.input.splits(), "fusedtp::linear: keep_gathered needs a gather");
  return linear_forward(x, weights, dense_biases, plan, keep_gathered);
}

// `turn` is empty, or has the id of a GradientQueue and then the fields of a Turn.
Tensors linear_backward_op(at::TensorList grads, const Optional& x, at::TensorList weights, bool regather,
                           at::IntArrayRef needs, Names groups, at::IntArrayRef dims,
                           at::IntArrayRef input_sizes, at::IntArrayRef output_sizes,
                           at::IntArrayRef weight_sizes, int64_t pieces, at::IntArrayRef features,
                           at::IntArrayRef turn) {
  const Scope scope(grads.at(0), groups);
  TORCH_CHECK_VALUE(grads.size() == weights.size() && needs.size() == 1 + 2 * weights.size(),
                    "fusedtp::linear_backward: expected one gradient and two flags for each weight");
  const LinearPlan plan = linear_plan(groups, dims, {input_sizes, output_sizes, weight_sizes},
                                      {pieces, features.at(0), features.at(1), find(groups.at(3), grads[0])},
                                      grads[0], weights[0]);
  const auto queue = turn.empty() ? std::make_shared<GradientQueue>() : GradientQueue::find(turn.at(0));
  return linear_backward(grads, or_undefined(x), weights, plan, regather, needs, *queue,
                         turn.empty() ? Turn{} : Turn{turn.at(1), turn.at(2), turn.at(3), turn.at(4)});
}

// Those that linear_backward left in the queue. `like` gives the device.
Tensors weight_gradients_op(const at::Tensor& like, int64_t queue, int64_t key) {
  const Scope scope(like, {});
  return GradientQueue::find(queue)->take(key);
}

// See RegisteredBuffer.
void use_registered_op(const at::Tensor& bytes, std::string group) {
  const Scope scope(bytes, group);
  transport_for(group, bytes.device())->for_one_off().registered.adopt(bytes);
}

// The groups are the row's, the column's, the depth's and the whole team's. `scale` is the largest block's
// (m, k, n).
SummaPlan summa_plan(const Names& groups, int64_t form, at::IntArrayRef sizes, bool weight, int64_t pieces,
                     at::IntArrayRef scale, const at::Tensor& like) {
  SummaPlan plan = {find(groups.at(0), like),
                    find(groups.at(1), like),
                    find(groups.at(2), like),
                    static_cast<Product>(form),
                    sizes.vec(),
                    weight,
                    1};
  const int64_t q = std::ssize(sizes);
  TORCH_CHECK_VALUE(0 <= form && form <= 2 && (!weight || plan.form == Product::kAB) &&
                        q == (plan.row ? plan.row->size() : 1) &&
                        q == (plan.column ? plan.column->size() : 1),
                    "fusedtp::summa: expected a known form on a square grid with a size for each step, got ",
                    form, " and ", sizes);
  if (!plan.row) return plan;
  const Pieces choice = {pieces, scale.at(1), scale.at(2), find(groups.at(3), like)};
  const Workload work(
      {Schedule::kSumma, q, scale[0], scale[1], scale[2], static_cast<int64_t>(like.element_size())});
  plan.slices = std::max<int64_t>(choice.choose(work, *plan.row, *plan.column, like).how.pieces, 1);
  return plan;
}

// With `weight`, b is a linear layer's [out, in], and stands for its transpose.
at::Tensor summa_op(const at::Tensor& a, const at::Tensor& b, const Optional& bias, Names groups,
                    int64_t form, at::IntArrayRef sizes, bool weight, int64_t pieces, at::IntArrayRef scale) {
  const Scope scope(a, groups);
  return summa_forward(a, weight ? b.t() : b, or_undefined(bias),
                       summa_plan(groups, form, sizes, weight, pieces, scale, a));
}

Tensors summa_backward_op(const at::Tensor& grad, const Optional& a, const Optional& b, at::IntArrayRef needs,
                          Names groups, int64_t form, at::IntArrayRef sizes, bool weight, int64_t pieces,
                          at::IntArrayRef scale) {
  const Scope scope(grad, groups);
  return summa_backward(grad, or_undefined(a), weight && b ? b->t() : or_undefined(b),
                        summa_plan(groups, form, sizes, weight, pieces, scale, grad), needs);
}

std::tuple<at::Tensor, at::Tensor> norm_op(const at::Tensor& x, const Optional& weight, const Optional& bias,
                                           double eps, bool centred, std::string group,
                                           at::IntArrayRef widths) {
  const Scope scope(x, group);
  return norm_forward(x, or_undefined(weight), or_undefined(bias), eps, centred,
                      partition(group, x.dim() - 1, widths, x));
}

Tensors norm_backward_op(const at::Tensor& dy, const at::Tensor& x, const Optional& weight,
                         const Optional& bias, const at::Tensor& saved, at::IntArrayRef needs, bool centred,
                         std::string group, at::IntArrayRef widths) {
  const Scope scope(x, group);
  return norm_backward(dy, x, or_undefined(weight), or_undefined(bias), saved, centred,
                       partition(group, x.dim() - 1, widths, x), needs);
}

at::Tensor softmax_op(const at::Tensor& logits, const at::Tensor& targets, const Optional& weights,
                      bool detailed, std::string group) {
  const Scope scope(logits, group);
  const LocalLogits local(logits, targets, or_undefined(weights), {});
  return SharedSums(find(group, logits).get(), local.sums(detailed)).finish();
}

at::Tensor softmax_backward_op(const at::Tensor& logits, const at::Tensor& targets, const Optional& weights,
                               const at::Tensor& statistics, const at::Tensor& upstream) {
  const Scope scope(logits, {});
  const at::Tensor gradient = allocate(logits.sizes(), logits.options());
  LocalLogits(logits, targets, or_undefined(weights), {}).gradient_into(gradient, statistics, upstream);
  return gradient;
}

// With no sizes, every rank has all the tokens.
Partition tokens_of(const std::string& group, at::IntArrayRef sizes, const at::Tensor& x) {
  return partition(group, sizes.empty() ? Partition::kCopied : 0, sizes, x);
}

Tensors head_op(const at::Tensor& x, const at::Tensor& weight, const Optional& bias,
                const at::Tensor& targets, bool detailed, const Optional& upstream, at::IntArrayRef needs,
                std::string group, at::IntArrayRef sizes, double scale, double cap, int64_t chunk_tokens) {
  const Scope scope(x, group);
  return head_forward({x.contiguous(),
                       weight,
                       or_undefined(bias),
                       targets,
                       {scale, cap},
                       tokens_of(group, sizes, x),
                       chunk_tokens},
                      detailed, or_undefined(upstream), needs);
}

Tensors head_backward_op(const at::Tensor& x, const at::Tensor& weight, const Optional& bias,
                         const at::Tensor& targets, const at::Tensor& statistics, const at::Tensor& upstream,
                         at::IntArrayRef needs, std::string group, at::IntArrayRef sizes, double scale,
                         double cap, int64_t chunk_tokens) {
  const Scope scope(x, group);
  return head_backward({x.contiguous(),
                        weight,
                        or_undefined(bias),
                        targets,
                        {scale, cap},
                        tokens_of(group, sizes, x),
                        chunk_tokens},
                       statistics, upstream, needs);
}

at::Tensor scaled_op(const at::Tensor& gradient, const at::Tensor& factor, at::ScalarType dtype) {
  const Scope scope(gradient, {});
  return scaled(gradient, factor, dtype);
}

// An operator's `queue` is the id of the GradientQueue whose work hides its transfer, or 0.
std::shared_ptr<GradientQueue> queue_with(int64_t id) {
  return id ? GradientQueue::find(id) : nullptr;
}

at::Tensor all_gather_op(const at::Tensor& x, std::string group, int64_t dim, at::IntArrayRef sizes,
                         int64_t queue) {
  const Scope scope(x, group);
  const Partition in = partition(group, dim, sizes, x);
  if (!in.splits()) return x.clone(at::MemoryFormat::Contiguous);
  return gather_tokens(x, in, queue_with(queue).get());
}

at::Tensor reduce_scatter_op(const at::Tensor& x, std::string group, int64_t dim, at::IntArrayRef sizes) {
  const Scope scope(x, group);
  const Partition out = partition(group, dim, sizes, x);
  if (!out.splits()) return x.clone(at::MemoryFormat::Contiguous);
  return start_scatter(x, out, /*nccl_sums=*/false)->finish().view(out.shard_shape(x.sizes()));
}

// A reduce-scatter inside a model. Unlike reduce_scatter, it leaves the adding to NCCL where a linear would.
at::Tensor scatter_tokens_op(const at::Tensor& x, std::string group, int64_t dim, at::IntArrayRef sizes,
                             int64_t queue) {
  const Scope scope(x, group);
  const Partition out = partition(group, dim, sizes, x);
  if (!out.splits()) return x.clone(at::MemoryFormat::Contiguous);
  return scatter_tokens(x, out, queue_with(queue).get());
}

// Returns the fields of a Picked, and then those of its Rows. The other operators on rows take the latter.
Tensors pick_rows_op(const at::Tensor& x, const at::Tensor& choices, const at::Tensor& weights, int64_t first,
                     int64_t count, std::string group, at::IntArrayRef sizes) {
  const Scope scope(x, group);
  TORCH_CHECK_VALUE(
      x.dim() == 2 && choices.dim() == 2 && choices.sizes() == weights.sizes() &&
          choices.size(0) == x.size(0),
      "fusedtp: expected the experts' tokens as [tokens, features], and their choices and weights as "
      "[tokens, chosen], got ",
      x.sizes(), ", ", choices.sizes(), " and ", weights.sizes());
  const Picked picked = pick_rows(x, choices, weights, first, count, tokens_of(group, sizes, x));
  return {picked.x,           picked.choices,    picked.weights,
          picked.rows.tokens, picked.rows.slots, picked.rows.starts};
}

Rows rows_from(at::TensorList fields) {
  return {fields.at(0), fields.at(1), fields.at(2)};
}

std::tuple<at::Tensor, at::Tensor> pick_rows_backward_op(const Optional& of_x, const Optional& of_weights,
                                                         at::TensorList rows, int64_t chosen,
                                                         std::string group, at::IntArrayRef sizes,
                                                         int64_t queue) {
  const Scope scope(rows.at(0), group);
  return pick_rows_backward(or_undefined(of_x), or_undefined(of_weights), rows_from(rows), chosen,
                            tokens_of(group, sizes, rows[0]), queue_with(queue).get());
}

at::Tensor sum_rows_op(const at::Tensor& y, at::TensorList rows, std::string group, at::IntArrayRef sizes) {
  const Scope scope(y, group);
  return sum_rows(y, rows_from(rows), tokens_of(group, sizes, y), /*queue=*/nullptr);
}

at::Tensor sum_rows_backward_op(const at::Tensor& grad, at::TensorList rows, std::string group,
                                at::IntArrayRef sizes, int64_t queue) {
  const Scope scope(grad, group);
  return sum_rows_backward(grad, rows_from(rows), tokens_of(group, sizes, grad), queue_with(queue).get());
}

at::Tensor all_reduce_op(const at::Tensor& x, std::string group) {
  const Scope scope(x, group);
  const auto transport = find(group, x);
  if (!transport) return x.clone(at::MemoryFormat::Contiguous);
  return start_all_reduce(*transport, x)->finish().view(x.sizes());
}

at::Tensor route_op(const at::Tensor& x, std::string group, at::IntArrayRef shape, at::IntArrayRef sends,
                    at::IntArrayRef receives, bool summed, int64_t pair_numel) {
  const Scope scope(x, group);
  return route(find(group, x).get(), x, shape, sends, receives, summed, pair_numel);
}

}  // namespace

#define FUSEDTP_LINEAR_PLAN                                                                            \
  "str[] groups, int[] dims, SymInt[] input_sizes, SymInt[] output_sizes, SymInt[] weight_sizes, int " \
  "pieces, SymInt[] features"

#define FUSEDTP_SUMMA_PLAN "str[] groups, int form, SymInt[] sizes, bool weight, int pieces, SymInt[] scale"

#define FUSEDTP_HEAD_PLAN "str group, SymInt[] sizes, float scale, float cap, int chunk_tokens"

TORCH_LIBRARY(fusedtp, library) {
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function),
                {at::Tag::pt2_compliant_tag});
  };
  const auto define_eager = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  define("linear(Tensor x, Tensor[] weights, Tensor?[] biases, bool keep_gathered, " FUSEDTP_LINEAR_PLAN
         ") -> Tensor[]",
         &linear_op);
  define(
      "linear_backward(Tensor[] grads, Tensor? x, Tensor[] weights, bool regather, int[] "
      "needs, " FUSEDTP_LINEAR_PLAN ", int[] turn=[]) -> Tensor[]",
      &linear_backward_op);
  // These two have side effects, and compiled code never calls them.
  define_eager("weight_gradients(Tensor like, int queue, int key) -> Tensor[]", &weight_gradients_op);
  define_eager("use_registered(Tensor bytes, str group) -> ()", &use_registered_op);
  // The shapes of these depend on the routing, so compiled code never calls them either.
  define_eager(
      "pick_rows(Tensor x, Tensor choices, Tensor weights, int first, int count, str group, int[] sizes) -> "
      "Tensor[]",
      &pick_rows_op);
  define_eager(
      "pick_rows_backward(Tensor? of_x, Tensor? of_weights, Tensor[] rows, int chosen, str group, int[] "
      "sizes, int queue) -> (Tensor, Tensor)",
      &pick_rows_backward_op);
  define_eager("sum_rows(Tensor y, Tensor[] rows, str group, int[] sizes) -> Tensor", &sum_rows_op);
  define_eager("sum_rows_backward(Tensor grad, Tensor[] rows, str group, int[] sizes, int queue) -> Tensor",
               &sum_rows_backward_op);
  define("summa(Tensor a, Tensor b, Tensor? bias, " FUSEDTP_SUMMA_PLAN ") -> Tensor", &summa_op);
  define("summa_backward(Tensor grad, Tensor? a, Tensor? b, int[] needs, " FUSEDTP_SUMMA_PLAN ") -> Tensor[]",
         &summa_backward_op);
  define(
      "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centred, str group, SymInt[] widths) -> "
      "(Tensor, Tensor)",
      &norm_op);
  define(
      "norm_backward(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, Tensor saved, int[] needs, bool "
      "centred, "
      "str group, SymInt[] widths) -> Tensor[]",
      &norm_backward_op);
  define("softmax(Tensor logits, Tensor targets, Tensor? weights, bool detailed, str group) -> Tensor",
         &softmax_op);
  define(
      "softmax_backward(Tensor logits, Tensor targets, Tensor? weights, Tensor statistics, Tensor upstream) "
      "-> Tensor",
      &softmax_backward_op);
  define(
      "head(Tensor x, Tensor weight, Tensor? bias, Tensor targets, bool detailed, Tensor? upstream, int[] "
      "needs, " FUSEDTP_HEAD_PLAN ") -> Tensor[]",
      &head_op);
  define(
      "head_backward(Tensor x, Tensor weight, Tensor? bias, Tensor targets, Tensor statistics, Tensor "
      "upstream, int[] needs, " FUSEDTP_HEAD_PLAN ") -> Tensor[]",
      &head_backward_op);
  define("scaled(Tensor gradient, Tensor factor, ScalarType dtype) -> Tensor", &scaled_op);
  define("all_gather(Tensor x, str group, int dim, SymInt[] sizes, int queue=0) -> Tensor", &all_gather_op);
  define("reduce_scatter(Tensor x, str group, int dim, SymInt[] sizes) -> Tensor", &reduce_scatter_op);
  define("scatter_tokens(Tensor x, str group, int dim, SymInt[] sizes, int queue=0) -> Tensor",
         &scatter_tokens_op);
  define("all_reduce(Tensor x, str group) -> Tensor", &all_reduce_op);
  define(
      "route(Tensor x, str group, SymInt[] shape, SymInt[] sends, SymInt[] receives, bool summed, "
      "SymInt pair_numel) -> Tensor",
      &route_op);
}

}  // namespace fusedtp
