// One dtype and layout to a file, so that they compile side by side.
#include "kernels/fused/launch.cuh"

namespace fusedtp::fused {

template const char* load<cuda::Dtype::kFloat16, Major::kN>(int*);
template const char* launch<cuda::Dtype::kFloat16, Major::kN>(const Gemm&, int, int, void*);

}  // namespace fusedtp::fused
