// One dtype and layout to a file, so that they compile side by side.
#include "kernels/fused/launch.cuh"

namespace fusedtp::fused {

template const char* load<cuda::Dtype::kFloat16, Major::kK>(int*);
template const char* launch<cuda::Dtype::kFloat16, Major::kK>(const Gemm&, int, int, void*);

}  // namespace fusedtp::fused
