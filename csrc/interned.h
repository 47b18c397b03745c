// Python strings for the names of attributes, each made only once.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

namespace fusedtp {

template <size_t N>
struct Name {
  constexpr Name(const char (&name)[N]) { std::copy_n(name, N, text); }
  char text[N];
};

template <Name name>
pybind11::handle interned() {
  static const pybind11::handle string = PyUnicode_InternFromString(name.text);
  return string;
}

}  // namespace fusedtp
