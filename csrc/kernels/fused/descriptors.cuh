// Counts the TMA descriptors that the driver encodes and refuses, so that the launch can report a failure.
// CuTe itself only prints one, and its assert is off under NDEBUG. This header redefines the macro through
// which CuTe calls the driver, so include it before any other header of CUTLASS.
#pragma once

#include <cutlass/cutlass.h>

#include <cutlass/cuda_host_adapter.hpp>

namespace fusedtp::fused {

struct Encodings {
  int made = 0, refused = 0;
};

inline thread_local Encodings encodings;

inline CUresult noted(CUresult result) {
  ++(result == CUDA_SUCCESS ? encodings.made : encodings.refused);
  return result;
}

}  // namespace fusedtp::fused

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(function) \
  [](auto... arguments) { return fusedtp::fused::noted(cutlass::call_##function(arguments...)); }
