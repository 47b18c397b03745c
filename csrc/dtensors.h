// What a steady call does with DTensors, which are Python objects. The caller of each function holds the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace fusedtp {

// Whether the object's class is DTensor itself, and no subclass.
bool is_dtensor(pybind11::handle object);

// The local tensor of a DTensor, outside the autograd graph. Any other tensor is returned as it is, and None
// as an undefined tensor.
at::Tensor local_of(pybind11::handle parameter);

// A DTensor's DTensorSpec, or None for any other object.
pybind11::object spec_of(pybind11::handle parameter);

// Turns the gradient of a local tensor into that of its parameter, whose `spec_of` is `spec`.
pybind11::object gradient_for(pybind11::handle spec, const at::Tensor& local_gradient);

// DTensor's handler for aten.detach. Autograd detaches every gradient that it stores in a parameter, so in
// Python this handler would be a large part of a training step's work on the host.
//
// The first two arguments are bound once: the names of our meshes' process groups, and the handler for all
// other DTensors. That handler also serves torch.compile's tracing, in which local tensors are not plain. The
// result has the same spec and storage, and autograd's layer above the handler shares the version counter.
pybind11::object detach_dtensor(const pybind11::set& group_names, pybind11::handle otherwise,
                                pybind11::handle op, const pybind11::tuple& args, pybind11::handle kwargs);

}  // namespace fusedtp
