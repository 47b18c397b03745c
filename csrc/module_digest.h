// Digests of a model's Python objects, by which each forward pass notices a new module, hook or parameter.
// fusedtp/convert/structure.py looks more closely only when one has changed.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace fusedtp {

// Of a dict's keys, and of the addresses of its values. An attribute that is no dict counts as one value.
using AttributeDigest = std::pair<uint64_t, uint64_t>;

// One digest for each of the attributes `names`, over all `modules`. A value whose type is `tensor_type` also
// counts with its storage and its sizes. The caller must keep the earlier objects alive, or a new one might
// get the address of an old one.
std::vector<AttributeDigest> digest_attributes(const pybind11::list& modules, const pybind11::tuple& names,
                                               const pybind11::type& tensor_type);

}  // namespace fusedtp
