// A wgmma loop that compiles in a second, in which the tests plant slowdowns. It is never run.
#include <cassert>
#include <cstdint>

__global__ void small_wgmma(float* out, uint64_t a, uint64_t b, int steps) {
#ifdef PLANT_ASSERT
  assert(steps > 0);
#endif
  float sum[4] = {};
  for (int step = 0; step < steps; ++step) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "l"(a + step), "l"(b + step));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  }
  out[threadIdx.x] = sum[0] + sum[1] + sum[2] + sum[3];
#ifdef PLANT_ARRAY
  float table[64];
  for (int i = 0; i < 64; ++i) table[i] = out[i];
  out[0] = table[steps];
#endif
}
