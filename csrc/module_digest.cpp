#include "module_digest.h"

#include <torch/csrc/autograd/python_variable.h>

namespace py = pybind11;

namespace fusedtp {
namespace {

void mix(uint64_t& digest, uint64_t value) {
  digest = (digest ^ value) * 0x9E3779B97F4A7C15;
  digest ^= digest >> 32;
}

void mix_address(uint64_t& digest, const void* object) {
  mix(digest, reinterpret_cast<uintptr_t>(object));
}

void mix_attribute(AttributeDigest& digest, PyObject* attribute, const py::type& tensor_type) {
  auto& [keys, values] = digest;
  mix(keys, 1);  // marks a module's start, so that an entry cannot move to the next module unnoticed
  mix(values, 1);
  if (!attribute || !PyDict_Check(attribute)) return mix_address(values, attribute);
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(attribute, &position, &key, &value);) {
    mix(keys, py::hash(key));
    mix_address(values, value);
    if (py::type::handle_of(value).is(tensor_type)) {
      const c10::TensorImpl* tensor = THPVariable_Unpack(value).unsafeGetTensorImpl();
      mix_address(values, tensor->unsafe_storage().unsafeGetStorageImpl());
      for (const int64_t size : tensor->sizes()) mix(values, size);
    }
  }
}

}  // namespace

std::vector<AttributeDigest> digest_attributes(const py::list& modules, const py::tuple& names,
                                               const py::type& tensor_type) {
  std::vector<AttributeDigest> digests(names.size());
  for (const py::handle module : modules) {
    const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module.ptr(), nullptr));
    if (!attributes) throw py::error_already_set();
    AttributeDigest* digest = digests.data();
    for (const py::handle name : names) {
      mix_attribute(*digest++, PyDict_GetItem(attributes.ptr(), name.ptr()), tensor_type);
    }
  }
  return digests;
}

}  // namespace fusedtp
