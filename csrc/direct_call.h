// Calls one of our operators from a Python binding. Through torch.ops, converting the arguments costs more
// than a small matmul, so the operators of every layer's steady call are bound this way too. The call still
// goes through the dispatcher, so profilers and dispatch modes see it. torch.compile cannot trace it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "interned.h"

namespace fusedtp {

template <Name name, typename Signature>
struct Direct;

// The signature is that of the operator's function in ops.cpp, and the dispatcher checks it.
template <Name name, typename Result, typename... Arguments>
struct Direct<name, Result(Arguments...)> {
  static Result call(Arguments... arguments) {
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(name.text, "").template typed<Result(Arguments...)>();
    const py::gil_scoped_release release;
    const at::AutoDispatchBelowAutograd no_autograd;
    return op.call(std::forward<Arguments>(arguments)...);
  }
};

// These two have torch's exceptions and warnings reach Python as they do from torch.ops.
template <typename Result, typename... Arguments>
auto with_torch_errors(Result (*function)(Arguments...)) {
  return [function](Arguments... arguments) -> Result {
    HANDLE_TH_ERRORS
    return function(arguments...);
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

template <typename Result, typename Class, typename... Arguments>
auto with_torch_errors(Result (Class::*method)(Arguments...) const) {
  return [method](const Class& object, Arguments... arguments) -> Result {
    HANDLE_TH_ERRORS
    return (object.*method)(arguments...);
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

using Names = std::vector<std::string>;
using Tensors = std::vector<at::Tensor>;
using Optional = std::optional<at::Tensor>;
using Sizes = at::IntArrayRef;

using DirectLinear =
    Direct<"fusedtp::linear", Tensors(const at::Tensor&, at::TensorList, const c10::List<Optional>&, bool,
                                      Names, Sizes, Sizes, Sizes, Sizes, int64_t, Sizes)>;
using DirectLinearBackward =
    Direct<"fusedtp::linear_backward", Tensors(at::TensorList, const Optional&, at::TensorList, bool, Sizes,
                                               Names, Sizes, Sizes, Sizes, Sizes, int64_t, Sizes, Sizes)>;
using DirectWeightGradients =
    Direct<"fusedtp::weight_gradients", Tensors(const at::Tensor&, int64_t, int64_t)>;
using DirectNorm = Direct<"fusedtp::norm", std::tuple<at::Tensor, at::Tensor>(
                                               const at::Tensor&, const Optional&, const Optional&, double,
                                               bool, std::string, Sizes)>;
using DirectNormBackward =
    Direct<"fusedtp::norm_backward",
           Tensors(const at::Tensor&, const at::Tensor&, const Optional&, const Optional&, const at::Tensor&,
                   Sizes, bool, std::string, Sizes)>;

}  // namespace fusedtp
