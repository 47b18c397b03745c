#include "runtime/reductions.h"

#include <bit>

#include "emulator.h"

namespace emulator::nccl {
namespace {

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename T>
T combine(T a, T b, ncclRedOp_t op) {
  if (op == ncclMax) return a < b ? b : a;
  if (op == ncclMin) return b < a ? b : a;
  return op == ncclProd ? T(a * b) : T(a + b);
}

template <typename T>
void fold_as(void* into, const void* term, size_t count, ncclRedOp_t op, int divisor) {
  T* values = static_cast<T*>(into);
  for (size_t i = 0; i < count; ++i) {
    values[i] = combine(values[i], static_cast<const T*>(term)[i], op);
    if (divisor > 1) values[i] = T(values[i] / divisor);
  }
}

struct Type {
  size_t width;
  decltype(&fold_as<float>) fold;
};

template <typename T>
constexpr Type kType = {sizeof(T), fold_as<T>};

Type describe(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
      return kType<int8_t>;
    case ncclUint8:
      return kType<uint8_t>;
    case ncclInt32:
      return kType<int32_t>;
    case ncclUint32:
      return kType<uint32_t>;
    case ncclInt64:
      return kType<int64_t>;
    case ncclUint64:
      return kType<uint64_t>;
    case ncclFloat16:
      return kType<_Float16>;
    case ncclBfloat16:
      return kType<BFloat16>;
    case ncclFloat32:
      return kType<float>;
    case ncclFloat64:
      return kType<double>;
    default:
      return {1, nullptr};  // the 8-bit floats
  }
}

}  // namespace

size_t width(ncclDataType_t type) {
  return describe(type).width;
}

void fold(void* into, const void* term, size_t count, ncclDataType_t type, ncclRedOp_t op, int divisor) {
  if (!describe(type).fold) fail("reductions of NCCL's type %d are not emulated", type);
  describe(type).fold(into, term, count, op, divisor);
}

}  // namespace emulator::nccl
