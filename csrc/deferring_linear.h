// The bodies of the two autograd Functions of a 1D linear, `_DeferringLinear` and `_Ticket` in
// fusedtp/_core/autograd.py. They are in C++ because a model calls them more often than any others. The
// caller of each function holds the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace fusedtp {

// The fields are the last arguments of the operator `linear`.
struct DeferringLinear {
  std::vector<std::string> groups;
  std::vector<int64_t> dims, input_sizes, output_sizes, weight_sizes;
  int64_t pieces;
  std::vector<int64_t> features;

  // `parameters` has the weights and then the biases, and may have one more item. `needs` is the Function's
  // needs_input_grad, or is empty without gradients. Returns the outputs, the tensors to save for backward,
  // and the parameters' specs.
  pybind11::tuple forward(const at::Tensor& x, const pybind11::tuple& parameters,
                          const pybind11::tuple& needs) const;

  // Returns a gradient or None for each of the Function's inputs. For `lag` and `barrier_names`, see
  // take_turn.
  pybind11::tuple backward(const std::vector<at::Tensor>& grads, const pybind11::tuple& saved,
                           const pybind11::tuple& needs, const pybind11::list& specs, int64_t lag,
                           const pybind11::function& barrier_names) const;
};

// Returns aliases of the local weights followed by the signal, and the weights' specs.
pybind11::tuple ticket_forward(const pybind11::tuple& weights);

// Finishes the weight gradients that the running ticket's linear has deferred. Returns one for each weight
// that `needs` it, and None for the others.
pybind11::tuple ticket_backward(const at::Tensor& signal, const pybind11::tuple& needs,
                                const pybind11::list& specs);

}  // namespace fusedtp
