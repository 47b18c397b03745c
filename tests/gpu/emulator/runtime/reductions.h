// NCCL's data types and its arithmetic.
#pragma once

#include <nccl.h>

namespace emulator::nccl {

size_t width(ncclDataType_t type);

// into = op(into, term) / divisor. It rounds after every term, as a ring does.
void fold(void* into, const void* term, size_t count, ncclDataType_t type, ncclRedOp_t op, int divisor);

}  // namespace emulator::nccl
