#include "deferring_linear.h"

#include "deferral.h"
#include "direct_call.h"
#include "dtensors.h"

namespace fusedtp {
namespace {

bool is_set(const py::tuple& flags, size_t index) {
  return index < flags.size() && PyTuple_GET_ITEM(flags.ptr(), index) == Py_True;
}

// The Function's inputs are the schedule, x, the weights, the biases and the signal.
constexpr size_t kInput = 1, kWeights = 2;

}  // namespace

py::tuple DeferringLinear::forward(const at::Tensor& x, const py::tuple& parameters,
                                   const py::tuple& needs) const {
  const size_t count = parameters.size() / 2;
  Tensors weights;
  c10::List<Optional> biases;
  py::list specs(2 * count);
  bool trains = false;
  for (size_t i = 0; i < 2 * count; ++i) {
    at::Tensor local = local_of(parameters[i]);
    if (local.defined() && local.scalar_type() != x.scalar_type()) local = local.to(x.scalar_type());
    specs[i] = spec_of(parameters[i]);
    if (i < count) {
      weights.push_back(local);
      trains = trains || is_set(needs, kWeights + i);
    } else {
      biases.push_back(local.defined() ? Optional(local) : std::nullopt);
    }
  }
  const bool keep_gathered = trains && dims.at(0) >= 0;
  const Tensors results = DirectLinear::call(x, weights, biases, keep_gathered, groups, dims, input_sizes,
                                             output_sizes, weight_sizes, pieces, features);
  py::tuple outputs(count), saved(1 + count);
  saved[0] = py::cast(keep_gathered ? results.back() : trains ? x : at::Tensor());
  for (size_t i = 0; i < count; ++i) {
    outputs[i] = py::cast(results[i]);
    // Without a gradient for x, backward reads only the weights' shapes, so their values may change.
    if (!needs.empty())
      saved[1 + i] = py::cast(is_set(needs, kInput) ? weights[i] : weights[i].variable_data());
  }
  return py::make_tuple(outputs, needs.empty() ? py::tuple() : saved, specs);
}

py::tuple DeferringLinear::backward(const Tensors& grads, const py::tuple& saved, const py::tuple& needs,
                                    const py::list& specs, int64_t lag,
                                    const py::function& barrier_names) const {
  const size_t count = grads.size(), signal = needs.size() - 1;
  const Deferral deferral = take_turn(groups.at(3), lag, is_set(needs, signal), barrier_names);
  const auto is_weight = [&](size_t input) { return kWeights <= input && input < kWeights + count; };
  std::vector<int64_t> wanted;
  for (size_t i = kInput; i < signal; ++i)
    wanted.push_back(is_set(needs, i) && (deferral.ticket_runs || !is_weight(i)));
  Tensors weights;
  for (size_t i = 0; i < count; ++i) weights.push_back(local_of(saved[1 + i]));
  const Optional x = saved[0].is_none() ? Optional() : local_of(saved[0]);

  const Tensors results =
      DirectLinearBackward::call(grads, x, weights, false, wanted, groups, dims, input_sizes, output_sizes,
                                 weight_sizes, pieces, features, deferral.turn);
  py::tuple gradients(needs.size());
  auto next = results.begin();
  for (size_t i = 0; i < signal; ++i) {
    const bool given = i >= kInput && wanted[i - kInput] && !(deferral.signal.defined() && is_weight(i));
    gradients[i] = !given        ? py::none()
                   : i == kInput ? py::cast(*next++)
                                 : gradient_for(specs[i - kWeights], *next++);
  }
  gradients[signal] = py::cast(deferral.signal);
  return gradients;
}

py::tuple ticket_forward(const py::tuple& weights) {
  py::tuple outputs(weights.size() + 1);
  py::list specs(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    outputs[i] = py::cast(local_of(weights[i]).detach());
    specs[i] = spec_of(weights[i]);
  }
  outputs[weights.size()] = py::cast(at::empty({0}, local_of(weights[0]).options()));
  return py::make_tuple(outputs, specs);
}

py::tuple ticket_backward(const at::Tensor& signal, const py::tuple& needs, const py::list& specs) {
  const auto [queue, key] = entry_of_running_ticket();
  const Tensors results = DirectWeightGradients::call(signal, queue, key);
  py::tuple gradients(needs.size());
  auto next = results.begin();
  for (size_t i = 0; i < needs.size(); ++i)
    gradients[i] = is_set(needs, i) ? gradient_for(specs[i], *next++) : py::none();
  return gradients;
}

}  // namespace fusedtp
