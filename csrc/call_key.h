// Describes a layer's call in one string, under which the layer keeps the result of its checks and its
// schedule. In Python this would take as long as a small matmul.
#pragma once

#include <pybind11/pybind11.h>

namespace fusedtp {

// `x` is a plain tensor, and `layers` are modules with a `weight` and a `bias`, which may be None.
//
// Returns a list of all the weights and then all the biases, and a key. The key changes with the shape, dtype
// or device of `x`, with autocast, and with a parameter's type, device, `requires_grad` or DTensorSpec. It
// holds the address of that spec, so whoever keeps the key must keep the spec alive.
pybind11::tuple call_key(pybind11::handle x, const pybind11::sequence& layers);

}  // namespace fusedtp
