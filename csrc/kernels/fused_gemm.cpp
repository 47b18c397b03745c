#include "kernels/fused_gemm.h"

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "kernels/cuda_launch.h"

namespace fusedtp {
namespace {

using fused::Gemm;
using fused::kMaxExtent;
using fused::Major;

constexpr int64_t kAlignment = 8;        // in elements: TMA wants rows that start at multiples of 16 bytes
constexpr int64_t kMaxTimeoutMs = 1e12;  // still fits 64 bits as nanoseconds

// Whether TMA can address `tensor` as rows of `width` elements that lie `stride` elements apart.
bool addressable(const at::Tensor& tensor, int64_t width, int64_t stride) {
  return tensor.numel() > 0 && width <= kMaxExtent && width % kAlignment == 0 && stride >= width &&
         stride % kAlignment == 0 &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % (kAlignment * tensor.itemsize()) == 0;
}

Major major_of(const at::Tensor& weight) {
  return weight.stride(0) == 1 ? Major::kK : Major::kN;
}

std::array<std::atomic<bool>, 128> is_shared;  // by device, whose index is a signed byte

#ifdef FUSEDTP_CUTLASS

struct Variant {
  const char* (*load)(int*);
  const char* (*launch)(const Gemm&, int, int, void*);
};

template <cuda::Dtype kDtype>
constexpr Variant kByMajor[] = {{fused::load<kDtype, Major::kK>, fused::launch<kDtype, Major::kK>},
                                {fused::load<kDtype, Major::kN>, fused::launch<kDtype, Major::kN>}};
constexpr const Variant* kVariants[] = {kByMajor<cuda::Dtype::kBFloat16>, kByMajor<cuda::Dtype::kFloat16>};

// How many clusters run at once on the device. The first call loads the kernels.
int resident_clusters(c10::Device device) {
  static std::array<std::once_flag, C10_COMPILE_TIME_MAX_GPUS> loaded;
  static std::array<int, C10_COMPILE_TIME_MAX_GPUS> fewest;
  std::call_once(loaded.at(device.index()), [&] {
    const c10::DeviceGuard guard(device);
    fewest[device.index()] = INT_MAX;
    for (const Variant* of_dtype : kVariants) {
      for (const Variant& variant : {of_dtype[0], of_dtype[1]}) {
        int clusters = 0;
        check_launch(variant.load(&clusters), "loading the fused GEMM");
        fewest[device.index()] = std::min(fewest[device.index()], clusters);
      }
    }
  });
  return fewest[device.index()];
}

void launch(const Gemm& gemm, const at::Tensor& weight) {
  const c10::DeviceGuard guard(weight.device());
  const Variant variant = kVariants[weight.scalar_type() == at::kHalf][static_cast<int>(major_of(weight))];
  const auto stream = c10::cuda::getCurrentCUDAStream(weight.get_device());
  const int clusters = std::max(resident_clusters(weight.device()) - is_shared.at(weight.get_device()), 1);
  check_launch(variant.launch(gemm, clusters, weight.get_device(), stream.stream()), "the fused GEMM");
}

#else

int resident_clusters(c10::Device) {
  return 0;
}

void launch(const Gemm&, const at::Tensor&) {}

#endif

void require_support(at::TensorList activations, at::TensorList weights, at::TensorList biases) {
  TORCH_CHECK_VALUE(
      fused_gemm_supports(activations, weights, biases),
      "fusedtp: the fused GEMM needs a build with nvidia-cutlass, a Hopper GPU, and bfloat16 or "
      "float16 matrices with dense, 16-byte aligned rows; got ",
      activations[0].sizes(), " and ", weights[0].sizes(), " of ", activations[0].dtype(), " on ",
      activations[0].device());
}

void require_shape(const at::Tensor& tensor, int64_t tokens, int64_t features) {
  TORCH_CHECK_VALUE(tensor.size(-1) == features && tensor.numel() == tokens * features,
                    "fusedtp: the fused GEMM expected ", tokens, " tokens of ", features, " features, got ",
                    tensor.sizes());
}

Gemm gemm_of(bool gathers, const at::Tensor& by_rank, at::TensorList activations, at::TensorList weights,
             at::TensorList biases, const Tiling& tiling) {
  TORCH_CHECK_VALUE(std::ssize(weights) <= fused::kMaxWeights && activations.size() == weights.size(),
                    "fusedtp: the fused GEMM expected at most ", fused::kMaxWeights,
                    " weights and an activation for each, got ", weights.size(), " and ", activations.size());
  const int64_t tokens = tiling.shards.ranks * tiling.shards.tokens();
  Gemm gemm = {};
  gemm.gathers = gathers;
  gemm.shards = tiling.shards;
  gemm.width = by_rank.size(-1);
  gemm.tile_columns = tiling.tile_columns;
  gemm.by_rank = by_rank.mutable_data_ptr();
  for (const at::Tensor& weight : weights) {
    const at::Tensor& activation = activations[gemm.count];
    require_shape(by_rank, tokens, weight.size(!gathers));
    require_shape(activation, tokens, weight.size(gathers));
    gemm.weights[gemm.count] = {weight.const_data_ptr(), weight.stride(major_of(weight) == Major::kK),
                                biases.empty() ? nullptr : data_or_null(biases[gemm.count]),
                                activation.mutable_data_ptr(), static_cast<int>(activation.size(-1))};
    ++gemm.count;
    fused_flops() += 2 * tokens * weight.numel();
  }
  return gemm;
}

}  // namespace

Tiling::Tiling(int64_t rank, int64_t ranks, int64_t samples, int64_t rows, at::IntArrayRef ends,
               int64_t columns)
    : shards{}, tile_columns(columns) {
  TORCH_CHECK_VALUE(0 <= rank && rank < ranks && ranks <= fused::kMaxRanks,
                    "fusedtp: expected one of at most ", fused::kMaxRanks, " ranks, got rank ", rank, " of ",
                    ranks);
  TORCH_CHECK_VALUE(!ends.empty() && std::ssize(ends) <= fused::kMaxPieces && ends.front() > 0 &&
                        std::ranges::adjacent_find(ends, std::greater_equal()) == ends.end() &&
                        ends.back() == samples * rows && ranks * ends.back() <= kMaxExtent,
                    "fusedtp: expected at most ", fused::kMaxPieces, " piece ends that ascend to ",
                    samples * rows, ", and at most ", kMaxExtent, " tokens in all, got ", ends);
  TORCH_CHECK_VALUE(columns == fused::kWideTile || columns == fused::kNarrowTile,
                    "fusedtp: expected tiles of ", fused::kWideTile, " or ", fused::kNarrowTile,
                    " columns, got ", columns);
  shards.rank = rank;
  shards.ranks = ranks;
  shards.samples = samples;
  shards.rows = rows;
  shards.pieces = ends.size();
  std::ranges::copy(ends, shards.piece_ends);
}

fused::Arrivals arrivals_of(const uint32_t* flags, int64_t flag_stride, at::ArrayRef<uint32_t> before,
                            int64_t timeout_ms) {
  TORCH_CHECK_VALUE(timeout_ms > 0, "fusedtp: expected a positive timeout, got ", timeout_ms, " ms");
  TORCH_INTERNAL_ASSERT(std::ssize(before) <= fused::kMaxRanks);
  fused::Arrivals arrivals = {flags, flag_stride, std::min(timeout_ms, kMaxTimeoutMs) * 1'000'000, {}};
  std::ranges::copy(before, arrivals.before);
  return arrivals;
}

bool has_fused_gemm([[maybe_unused]] c10::Device device) {
  int major = 0;
#ifdef FUSEDTP_CUTLASS
  if (device.is_cuda())
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index()));
#endif
  return major == 9;
}

bool fused_gemm_supports(at::TensorList activations, at::TensorList weights, at::TensorList biases) {
  const at::Tensor& like = activations[0];
  const auto alike = [&](const at::Tensor& tensor) {
    return tensor.device() == like.device() && tensor.dtype() == like.dtype();
  };
  const auto dense = [&](const at::Tensor& tensor) {
    return !tensor.defined() || (alike(tensor) && tensor.dim() > 0 && tensor.is_contiguous() &&
                                 tensor.numel() <= kMaxExtent * tensor.size(-1) &&
                                 addressable(tensor, tensor.size(-1), tensor.size(-1)));
  };
  const auto fits = [&](const at::Tensor& weight) {
    if (!alike(weight) || weight.dim() != 2 || major_of(weight) != major_of(weights[0])) return false;
    const int inner = major_of(weight) == Major::kN, outer = 1 - inner;
    return weight.stride(inner) == 1 && weight.size(outer) % kAlignment == 0 &&
           weight.size(outer) <= kMaxExtent && addressable(weight, weight.size(inner), weight.stride(outer));
  };
  return has_fused_gemm(like.device()) &&
         (like.scalar_type() == at::kBFloat16 || like.scalar_type() == at::kHalf) &&
         std::ranges::all_of(activations, dense) && std::ranges::all_of(biases, dense) &&
         std::ranges::all_of(weights, fits);
}

void load_fused_gemm(c10::Device device, bool shared) {
  if (shared) is_shared.at(device.index()) = true;
  if (has_fused_gemm(device)) resident_clusters(device);
}

void gather_gemm(at::TensorList outs, const at::Tensor& kept, const at::Tensor& own, const at::Tensor& landed,
                 at::TensorList weights, at::TensorList biases, const Tiling& tiling,
                 const fused::Arrivals& arrivals) {
  RECORD_USER_SCOPE("fusedtp::gather_gemm");
  require_support({own, landed, kept}, weights, biases);
  require_shape(own, tiling.shards.tokens(), landed.size(-1));
  for (size_t i = 0; i < biases.size(); ++i) {
    if (biases[i].defined()) require_shape(biases[i], 1, weights[i].size(1));
  }
  // Every launch checks the flags, but only the first one has to wait for them.
  for (size_t first = 0; first < weights.size(); first += fused::kMaxWeights) {
    const size_t count = std::min<size_t>(fused::kMaxWeights, weights.size() - first);
    Gemm gemm = gemm_of(/*gathers=*/true, landed, outs.slice(first, count), weights.slice(first, count),
                        biases.empty() ? biases : biases.slice(first, count), tiling);
    gemm.own = own.const_data_ptr();
    gemm.kept = first == 0 && kept.defined() ? kept.mutable_data_ptr() : nullptr;
    gemm.arrivals = arrivals;
    launch(gemm, weights[0]);
  }
}

std::vector<uint32_t> gemm_scatter(const at::Tensor& terms, at::TensorList ins, at::TensorList weights,
                                   const Tiling& tiling, uint32_t* counters) {
  RECORD_USER_SCOPE("fusedtp::gemm_scatter");
  require_support(ins, weights, {});
  Gemm gemm = gemm_of(/*gathers=*/false, terms, ins, weights, {}, tiling);
  gemm.counters = counters;
  launch(gemm, weights[0]);
  std::vector<uint32_t> growth;
  for (int counter = 0; counter < (gemm.shards.ranks - 1) * gemm.shards.pieces; ++counter)
    growth.push_back(gemm.shards.tiles_in_piece(counter % gemm.shards.pieces) * gemm.columns());
  return growth;
}

std::atomic<int64_t>& fused_flops() {
  static std::atomic<int64_t> count = 0;
  return count;
}

}  // namespace fusedtp
