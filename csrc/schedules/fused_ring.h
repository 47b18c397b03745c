// The fused form: a ring on peer memory whose GEMMs are one persistent kernel. It sends exactly what the
// piecewise ring does, so a rank whose own operands do not suit the kernel runs that instead.
#pragma once

#include "kernels/fused_gemm.h"
#include "schedules/pieces.h"
#include "schedules/pipeline.h"

namespace fusedtp {

// In both, `partition` splits the tokens evenly, and the operands are as fused_gemm_supports() wants them.

// gather(shard) @ weights[i] + biases[i] for each weight, and then the gathered tensor if `keep`.
// `meanwhile` runs once the transfers have started, before the kernel that waits for them.
std::vector<at::Tensor> fused_gather_matmul(const at::Tensor& shard, at::TensorList weights,
                                            at::TensorList biases, const Partition& partition,
                                            const Decision& decision, bool keep,
                                            const std::function<void()>& meanwhile = {});

// This rank's shard of the sum, over the ranks and the weights, of ins[i] @ weights[i].
class FusedScatter {
 public:
  // Launches the GEMM. Its pieces travel under whatever comes before finish().
  FusedScatter(at::TensorList ins, at::TensorList weights, const Partition& partition,
               const Decision& decision);

  at::Tensor finish(const at::Tensor& bias = {});

 private:
  std::vector<int64_t> shape_;
  at::Tensor own_terms_;  // by the rank that they are for
  int64_t rank_;
  std::unique_ptr<Exchange> exchange_;
  std::vector<size_t> windows_;
};

}  // namespace fusedtp
