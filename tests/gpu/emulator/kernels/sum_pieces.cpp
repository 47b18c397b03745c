#include "kernels/cuda/sum_pieces.cu"

#include "kernels/declarations.h"

namespace fusedtp::cuda {

Declaration declare(const Launched<SumPieces>& launched) {
  const SumPieces& sum = launched.arguments;
  const int64_t element = element_bytes([&]<typename T>(T) {
    return launched.kernel == sum_pieces_kernel<T, 1> || launched.kernel == sum_pieces_kernel<T, kLanes<T>>;
  });
  Declaration declared = {"sum_pieces_kernel",
                          {{sum.bias, std::min(sum.width, sum.numel) * element}},
                          {{sum.out, sum.numel * element}}};
  for (int term = 0; term < sum.count; ++term)
    declared.reads.push_back({sum.terms[term], sum.numel * element});
  return declared;
}

}  // namespace fusedtp::cuda
