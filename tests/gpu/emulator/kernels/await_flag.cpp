// Replaces await_flags_kernel, whose source is PTX. The host waits, since work runs when it is enqueued.
#include <span>

#include "card.h"
#include "emulator.h"
#include "kernels/cuda/kernels.h"

namespace fusedtp::cuda {

const char* await_flags(const AwaitFlags& all, const Context& context) {
  emulator::Work work(context.stream, "await_flags");
  for (const AwaitFlags::Wait& wait : std::span(all.waits, all.count)) {
    const auto reached = [&] {
      return static_cast<int32_t>(__atomic_load_n(wait.flag, __ATOMIC_ACQUIRE) - wait.value) >= 0;
    };
    emulator::await(reached, "await_flags");
    work.after_flag(wait.flag, wait.value);
    work.reads(wait.flag, sizeof(*wait.flag));
  }
  work.seconds = emulator::card::memory_bound(work.touched_bytes());
  return nullptr;
}

}  // namespace fusedtp::cuda
