// Each dtype and weight layout is instantiated in its own file, so that they compile in parallel.
#include "kernels/fused/launch.cuh"

namespace fusedtp::fused {

template const char* load<cuda::Dtype::kBFloat16, Major::kK>(int*);
template const char* launch<cuda::Dtype::kBFloat16, Major::kK>(const Gemm&, int, int, void*);

}  // namespace fusedtp::fused
