#include "dtensors.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "interned.h"

namespace fusedtp {
namespace {

py::handle dtensor_class() {
  static py::handle found;  // set under the GIL. A static's own lock could deadlock with an import
  if (!found) found = py::object(py::module_::import("torch.distributed.tensor").attr("DTensor")).release();
  return found;
}

// This skips DTensor.__init__, which does nothing and is slow.
py::object new_dtensor(const at::Tensor& local, py::handle spec) {
  static py::handle keywords;
  if (!keywords) keywords = py::make_tuple(interned<"requires_grad">()).release();
  const py::object make = dtensor_class().attr(interned<"__new__">()), tensor = py::cast(local);
  PyObject* arguments[] = {dtensor_class().ptr(), tensor.ptr(), spec.ptr(), Py_False};
  PyObject* result = PyObject_Vectorcall(make.ptr(), arguments, 3, keywords.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace

bool is_dtensor(py::handle object) {
  return py::type::handle_of(object).is(dtensor_class());
}

at::Tensor local_of(py::handle parameter) {
  if (is_dtensor(parameter)) return THPVariable_Unpack(parameter.attr(interned<"_local_tensor">()).ptr());
  return parameter.is_none() ? at::Tensor() : parameter.cast<at::Tensor>();
}

py::object spec_of(py::handle parameter) {
  return is_dtensor(parameter) ? py::getattr(parameter, interned<"_spec">()) : py::none();
}

py::object gradient_for(py::handle spec, const at::Tensor& local_gradient) {
  if (spec.is_none()) return py::cast(local_gradient);
  const py::object meta = spec.attr(interned<"tensor_meta">()), dtype = meta.attr(interned<"dtype">());
  const at::ScalarType type = reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
  return new_dtensor(
      (local_gradient.scalar_type() == type ? local_gradient : local_gradient.to(type)).contiguous(), spec);
}

py::object detach_dtensor(const py::set& group_names, py::handle otherwise, py::handle op,
                          const py::tuple& args, py::handle kwargs) {
  const py::object x = args[0];
  const py::object local = x.attr(interned<"_local_tensor">()), spec = x.attr(interned<"_spec">());
  const py::object names =
      py::getattr(spec.attr(interned<"mesh">()), interned<"_dim_group_names">(), py::tuple());
  bool is_ours = false;
  for (const py::handle name : names) is_ours = is_ours || group_names.contains(name);
  if (!is_ours || py::type::handle_of(local).ptr() != THPVariableClass) return otherwise(op, args, kwargs);

  py::object result = new_dtensor(THPVariable_Unpack(local.ptr()).detach(), spec);
  // The two wrappers must count as aliases, as after any of torch's views.
  const c10::Storage& storage = THPVariable_Unpack(x.ptr()).storage();
  THPVariable_Unpack(result.ptr()).unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  return result;
}

}  // namespace fusedtp
