// Wraps the host stand-in for this header (tests/gpu/cuda_on_host), so that a launch is work on a stream.
//
// Beside the type of each kernel's arguments there must be
//
//   Declaration declare(const Launched<Arguments>&);
//
// which gives the kernel's name and the bytes that it reads and writes. Without one the launch does not
// compile.
#pragma once

#define cudaLaunchKernel run_on_host
#include_next <cuda_runtime.h>
#undef cudaLaunchKernel

#include <mutex>
#include <vector>

#include "card.h"
#include "emulator.h"

namespace emulator {

template <typename Arguments>
struct Launched {
  void (*kernel)(Arguments);
  dim3 grid;
  const Arguments& arguments;
};

struct Range {
  const void* start;  // null for an operand that was left out
  int64_t bytes;
};

struct Declaration {
  const char* name;
  std::vector<Range> reads, writes;
  bool copies = false;  // it may be moving indices, so the modelled clock runs it too, unless it is large
};

inline std::mutex one_kernel;  // kernels run one at a time, since they share the fibers

}  // namespace emulator

template <typename Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  const emulator::Launched<Arguments> launched = {kernel, grid, *static_cast<Arguments*>(arguments[0])};
  static_assert(
      requires { declare(launched); },
      "declare the bytes that this kernel reads and writes in tests/gpu/emulator/kernels");
  const emulator::Declaration declared = declare(launched);

  const std::lock_guard lock(emulator::one_kernel);
  emulator::Work work(stream, declared.name);
  for (const auto& [start, bytes] : declared.reads) work.reads(start, bytes);
  for (const auto& [start, bytes] : declared.writes) work.writes(start, bytes);
  work.seconds = emulator::card::memory_bound(work.touched_bytes());
  const bool is_small_copy = declared.copies && work.touched_bytes() <= 2 * emulator::kLargeBytes;
  return emulator::times_only() && !is_small_copy
             ? cudaSuccess
             : run_on_host(kernel, grid, block, arguments, shared, stream);
}
