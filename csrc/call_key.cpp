#include "call_key.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/python_variable.h>

#include "dtensors.h"
#include "interned.h"

namespace py = pybind11;

namespace fusedtp {
namespace {

int64_t address(py::handle object) {
  return reinterpret_cast<intptr_t>(object.ptr());
}

int64_t device_number(const at::Tensor& tensor) {
  return std::hash<c10::Device>()(tensor.device());
}

// Module.__getattr__ is slow, so this looks in the module's table of parameters first.
py::object parameter_of(py::handle layer, py::handle name) {
  const py::object table = py::getattr(layer, interned<"_parameters">());
  PyObject* found = PyDict_CheckExact(table.ptr()) ? PyDict_GetItem(table.ptr(), name.ptr()) : nullptr;
  return found ? py::reinterpret_borrow<py::object>(found) : py::getattr(layer, name);
}

}  // namespace

py::tuple call_key(py::handle x, const py::sequence& layers) {
  const at::Tensor& input = THPVariable_Unpack(x.ptr());
  const auto autocast = c10::impl::tls_local_dispatch_key_set().excluded_ & c10::autocast_dispatch_keyset;
  c10::SmallVector<int64_t, 32> key = {static_cast<int64_t>(autocast.raw_repr()),
                                       static_cast<int64_t>(input.scalar_type()), device_number(input),
                                       input.dim()};
  key.append(input.sizes().begin(), input.sizes().end());

  py::list parameters;
  for (const py::handle name : {interned<"weight">(), interned<"bias">()}) {
    for (const auto& layer : layers) {
      const py::object parameter = parameter_of(layer, name);
      parameters.append(parameter);
      key.push_back(address(py::type::handle_of(parameter)));
      if (!is_dtensor(parameter)) continue;
      key.push_back(address(spec_of(parameter)));
      key.push_back(THPVariable_Unpack(parameter.ptr()).requires_grad());
      key.push_back(device_number(local_of(parameter)));
    }
  }
  return py::make_tuple(parameters,
                        py::bytes(reinterpret_cast<const char*>(key.data()), key.size_in_bytes()));
}

}  // namespace fusedtp
