// Runs a grid on the host: one block at a time, with a fiber for each of its threads.
//
// This file is compiled without sanitizers. ThreadSanitizer (-DREPORT_RACES) is told that each fiber is a
// thread, and that only __syncthreads and the end of a block order them. As in CUDA, a shuffle does not.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

#ifdef REPORT_RACES
#include <sanitizer/tsan_interface.h>
#define TSAN(...) __VA_ARGS__
#else
#define TSAN(...)
#endif

dim3 blockIdx, blockDim, gridDim;

namespace host {

bool reversed = false, last_block_only = false;

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kStackBytes = 128 << 10;

enum class State { kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  ucontext_t start;
  void* resume[5];
  bool started;
  void* identity;  // ThreadSanitizer's handle for this fiber
  State state;
  uint64_t sent, received;
  int distance, barriers;
} fibers[kMaxThreads], scheduler, *current = &scheduler;

const std::function<void()>* kernel;
TSAN(char block_began, block_ended;)

// Switches between fibers. swapcontext would make a system call, and would make AddressSanitizer forget the
// stack's red zones.
[[gnu::noinline]] void jump(Fiber& next) {
  TSAN(__tsan_switch_to_fiber(next.identity, __tsan_switch_to_fiber_no_sync));
  if (next.started) __builtin_longjmp(next.resume, 1);
  setcontext(&next.start);
}

[[gnu::noinline]] void switch_to(Fiber& next) {
  Fiber& self = *current;
  current = &next;
  self.started = true;
  if (!__builtin_setjmp(self.resume)) jump(next);
}

void pause(State state) {
  current->state = state;
  switch_to(scheduler);
}

void serve() {
  while (true) {
    TSAN(__tsan_acquire(&block_began));
    (*kernel)();
    TSAN(__tsan_release(&block_ended));
    pause(State::kDone);
  }
}

void create(Fiber& fiber) {
  getcontext(&fiber.start);
  fiber.start.uc_stack = {.ss_sp = std::malloc(kStackBytes), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&fiber.start, serve, 0);
  TSAN(scheduler.identity = __tsan_get_current_fiber(), fiber.identity = __tsan_create_fiber(0));
}

// Returns the state that all `count` fibers are in. If they differ it aborts, since a GPU could hang.
State common_state(const Fiber* first, int count) {
  if (std::all_of(first, first + count, [&](const Fiber& fiber) { return fiber.state == first->state; })) {
    return first->state;
  }
  std::fputs("only some threads reached a barrier or a shuffle\n", stderr);
  std::abort();
}

// Runs one warp to its next barrier or to the kernel's end, while the other warps stand still.
void run_warp(Fiber* lanes) {
  while (true) {
    for (int i = 0; i < kWarp; ++i) switch_to(lanes[reversed ? kWarp - 1 - i : i]);
    if (common_state(lanes, kWarp) != State::kAtShuffle) return;
    for (int i = 0; i < kWarp; ++i) lanes[i].received = lanes[i ^ lanes[i].distance].sent;
  }
}

void run_block(int threads) {
  for (int i = 0; i < threads; ++i) {
    if (!fibers[i].started) create(fibers[i]);
    fibers[i].barriers = 0;
  }
  TSAN(__tsan_release(&block_began));
  do {
    for (int i = 0; i < threads; i += kWarp) run_warp(fibers + (reversed ? threads - kWarp - i : i));
  } while (common_state(fibers, threads) != State::kDone);
  TSAN(__tsan_acquire(&block_ended));
}

}  // namespace

bool run_grid(dim3 grid, dim3 block, const std::function<void()>& body) {
  const int64_t threads = int64_t{block.x} * block.y, blocks = int64_t{grid.x} * grid.y;
  if (blocks == 0 || grid.x > INT32_MAX || grid.y > 65535) return false;
  if (threads == 0 || threads > kMaxThreads || threads % kWarp) return false;
  gridDim = grid, blockDim = block, kernel = &body;
  for (int64_t i = last_block_only ? blocks - 1 : 0; i < blocks; ++i) {
    const int64_t index = reversed ? blocks - 1 - i : i;
    blockIdx = dim3(index % grid.x, index / grid.x);
    run_block(threads);
  }
  return true;
}

dim3 thread_index() {
  const unsigned thread = current - fibers;
  return {thread % blockDim.x, thread / blockDim.x};
}

uint64_t shuffle_xor(uint64_t bits, int distance) {
  current->sent = bits, current->distance = distance;
  pause(State::kAtShuffle);
  return current->received;
}

}  // namespace host

void __syncthreads() {
  // Barriers alternate between two of ThreadSanitizer's clocks.
  // With one clock, a thread already at the next barrier would pass its writes to one leaving this one.
  TSAN(static char clocks[2]; char* const clock = &clocks[host::current->barriers++ % 2]);
  TSAN(__tsan_release(clock));
  host::pause(host::State::kAtBarrier);
  TSAN(__tsan_acquire(clock));
}
