// Prints the message for a timeout in the fused GEMM. The kernel itself cannot print, since any function
// call, even to printf or assert, makes ptxas serialise every wgmma. So the kernel writes a word to host
// memory, and waits long enough for a host thread to print it before it traps.
#pragma once

#include <cstdint>

namespace fusedtp::fused {

constexpr int64_t kWatchEveryNs = 250'000'000, kTrapAfterNs = 4 * kWatchEveryNs;

// The report of a timeout. It is one 32-bit word, so that the reports of several blocks cannot mix.
struct alignas(4) Timeout {
  uint8_t happened, rank, shard, piece;
};

// Sets `*word` to the address at which the current device can write a Timeout. The first call starts the host
// thread. Returns null or an error message.
const char* watched_word(uint32_t** word);

}  // namespace fusedtp::fused
