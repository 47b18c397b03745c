// DTensor's handler for aten.detach. Autograd detaches every gradient that it stores in a parameter, so in
// Python this handler would be a large part of a training step's work on the host.
#pragma once

#include <pybind11/pybind11.h>

namespace fusedtp {

// The first four arguments are bound once: the classes DTensor and Tensor, the names of our meshes' process
// groups, and the handler for all other DTensors. The last three are those that DTensor gives a handler.
//
// If the DTensor is on one of our meshes, and its local tensor is a plain one, as it is outside
// torch.compile's tracing, the result has the same spec and shares its storage. Autograd's layer above the
// handler shares the version counter.
pybind11::object detach_dtensor(const pybind11::type& dtensor, const pybind11::type& plain,
                                const pybind11::set& group_names, pybind11::handle otherwise,
                                pybind11::handle op, const pybind11::tuple& args, pybind11::handle kwargs);

}  // namespace fusedtp
