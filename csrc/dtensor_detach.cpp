#include "dtensor_detach.h"

#include <torch/csrc/autograd/python_variable.h>

#include "interned.h"

namespace py = pybind11;

namespace fusedtp {

py::object detach_dtensor(const py::type& dtensor, const py::type& plain, const py::set& group_names,
                          py::handle otherwise, py::handle op, const py::tuple& args, py::handle kwargs) {
  const py::object x = args[0];
  const py::object local = x.attr(interned<"_local_tensor">()), spec = x.attr(interned<"_spec">());
  const py::object names =
      py::getattr(spec.attr(interned<"mesh">()), interned<"_dim_group_names">(), py::tuple());
  bool is_ours = false;
  for (const py::handle name : names) is_ours = is_ours || group_names.contains(name);
  if (!is_ours || !py::type::handle_of(local).is(plain)) return otherwise(op, args, kwargs);

  py::object result = dtensor.attr(interned<"__new__">())(dtensor, local.attr(interned<"detach">())(), spec,
                                                          py::arg("requires_grad") = false);
  // The two wrappers must count as aliases, as after any of torch's views.
  THPVariable_Unpack(result.ptr())
      .unsafeGetTensorImpl()
      ->set_storage_keep_dtype(THPVariable_Unpack(x.ptr()).storage());
  return result;
}

}  // namespace fusedtp
