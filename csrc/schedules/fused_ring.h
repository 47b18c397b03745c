// The fused form: a ring on peer memory in which one persistent kernel does all the GEMMs. It sends exactly
// the messages of the ring form, so a rank whose operands do not suit the kernel can run the ring form while
// the other ranks run this one.
#pragma once

#include "kernels/fused_gemm.h"
#include "schedules/pieces.h"
#include "schedules/pipeline.h"

namespace fusedtp {

// For both operations below, `partition` must split the tokens evenly, and the operands must pass
// fused_gemm_supports().

// Returns gather(shard) @ weights[i] + biases[i] for each weight, followed by the gathered tensor if `keep`.
// `meanwhile` is called once the transfers have started, before the launch of the kernel that waits for them.
std::vector<at::Tensor> fused_gather_matmul(const at::Tensor& shard, at::TensorList weights,
                                            at::TensorList biases, const Partition& partition,
                                            const Decision& decision, bool keep,
                                            const std::function<void()>& meanwhile = {});

// A GEMM fused with a reduce-scatter. The result is this rank's shard of the sum of ins[i] @ weights[i], over
// all ranks and all weights.
class FusedScatter {
 public:
  // Launches the GEMM. The transfers overlap with it, and with any work that the caller queues before
  // finish().
  FusedScatter(at::TensorList ins, at::TensorList weights, const Partition& partition,
               const Decision& decision);

  at::Tensor finish(const at::Tensor& bias = {});

 private:
  std::vector<int64_t> shape_;
  at::Tensor own_terms_;  // this rank's partial results, [destination rank, tokens, features]
  int64_t rank_;
  std::unique_ptr<Exchange> exchange_;
  std::vector<size_t> windows_;
};

}  // namespace fusedtp
