// The CUDA kernels' entry points. Neither torch's nor CUDA's headers are needed to call them.
// Each enqueues work on the context's stream, and returns null or the launch's error message.
#pragma once

#include <cstdint>

namespace fusedtp::cuda {

enum class Dtype { kFloat64, kFloat32, kBFloat16, kFloat16 };

struct Context {
  void* stream;
  int multiprocessors;
};

constexpr int kMaxTerms = 128;

struct SumPieces {
  void* out;  // may be one of the terms
  const void* terms[kMaxTerms];
  const void* bias;  // `width` values, repeated along the output; or null
  int64_t numel, width;
  int count;
};

const char* sum_pieces(const SumPieces& sum, Dtype dtype, const Context& context);

constexpr int kMaxCopies = 16;

struct CopyBlocks {
  // A copy of [samples, rows] contiguous rows. All sizes and pitches must be even numbers of bytes, and the
  // source and the destination must not overlap.
  struct Copy {
    void* to;
    const void* from;
    int64_t to_pitch[2], from_pitch[2];  // bytes between samples, and between rows
    int64_t row_bytes;
    int samples, rows;
  };
  Copy copies[kMaxCopies];
  int count;
};

const char* copy_blocks(const CopyBlocks& all, const Context& context);

constexpr int kMaxFlags = 32;

struct AwaitFlags {
  struct Wait {
    const uint32_t* flag;
    uint32_t value;
    int peer;  // for the message on a timeout
  };
  Wait waits[kMaxFlags];
  int count;
  int64_t timeout_ms;
};

// Launches a kernel that ends once every flag has reached its value, and traps after `timeout_ms`.
const char* await_flags(const AwaitFlags& all, const Context& context);

}  // namespace fusedtp::cuda
