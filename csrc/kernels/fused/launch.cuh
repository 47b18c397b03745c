// The fused GEMM's host side: its TMA descriptors, and its launch.
#pragma once

#include <climits>

#include "kernels/fused/kernel.cuh"

namespace fusedtp::fused {

template <typename Kernel>
cudaLaunchConfig_t configuration(int clusters, void* stream) {
  static cudaLaunchAttribute cluster = {
      cudaLaunchAttributeClusterDimension, {}, {.clusterDim = {kClusterBlocks, 1, 1}}};
  return {dim3(clusters * kClusterBlocks),   dim3(kThreads), sizeof(typename Kernel::Shared),
          static_cast<cudaStream_t>(stream), &cluster,       1};
}

template <typename Kernel>
cudaError_t load_kernel(int* clusters) {
  const auto kernel = fused_gemm_kernel<Kernel>;
  const cudaLaunchConfig_t config = configuration<Kernel>(1, nullptr);
  cudaFuncAttributes attributes;
  cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);  // also forces the kernel to load
  if (status == cudaSuccess) {
    status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, config.dynamicSmemBytes);
  }
  return status == cudaSuccess ? cudaOccupancyMaxActiveClusters(clusters, kernel, &config) : status;
}

template <cuda::Dtype kDtype, Major kMajor>
const char* load(int* clusters) {
  int wide = 0, narrow = 0;
  cudaError_t status = load_kernel<Kernel<kDtype, kMajor, kWideTile>>(&wide);
  if (status == cudaSuccess) status = load_kernel<Kernel<kDtype, kMajor, kNarrowTile>>(&narrow);
  if (status != cudaSuccess) return cudaGetErrorString(status);
  *clusters = std::min(wide, narrow);
  uint32_t* watched;
  return *clusters > 0 ? watched_word(&watched) : "no cluster fits on this device";
}

// The TMA descriptor of a left operand: `batch` contiguous matrices, each of which is one sample of one
// shard.
template <typename Kernel>
cute::TmaDescriptor describe_a(const Gemm& gemm, const void* data, int batch, int depth) {
  using namespace cute;
  using Mainloop = typename Kernel::Mainloop;
  const int rows = gemm.shards.rows;
  const typename Mainloop::StrideA strides = {depth, {}, int64_t{rows} * depth};
  return *make_tma_copy_A_sm90(typename Mainloop::GmemTiledCopyA{},
                               make_tensor(static_cast<const typename Mainloop::InternalElementA*>(data),
                                           make_shape(rows, depth, batch), strides),
                               typename Mainloop::SmemLayoutA{}(_, _, _0{}), typename Kernel::Block{},
                               typename Kernel::Cluster{})
              .get_tma_descriptor();
}

template <typename Kernel>
cute::TmaDescriptor describe_b(const Gemm& gemm, const Gemm::Weight& weight) {
  using namespace cute;
  using Mainloop = typename Kernel::Mainloop;
  const auto shape =
      gemm.gathers ? make_shape(weight.features, gemm.width, 1) : make_shape(gemm.width, weight.features, 1);
  typename Mainloop::StrideB strides = {};
  get<is_same_v<typename Kernel::WeightLayout, typename Kernel::Rows> ? 1 : 0>(strides) = weight.stride;
  return *make_tma_copy_B_sm90(
              typename Mainloop::GmemTiledCopyB{},
              make_tensor(static_cast<const typename Mainloop::InternalElementB*>(weight.data), shape,
                          strides),
              typename Mainloop::SmemLayoutB{}(_, _, _0{}), typename Kernel::Block{},
              typename Kernel::Cluster{})
              .get_tma_descriptor();
}

template <typename Kernel>
auto describe_stores(const Gemm& gemm, void* out, int columns, const void* bias) {
  using Element = typename Kernel::Element;
  const Shards& shards = gemm.shards;
  typename Kernel::Epilogue::Arguments arguments = {};
  arguments.ptr_D = static_cast<Element*>(out);
  arguments.dD = {columns, {}, int64_t{shards.rows} * columns};
  arguments.thread.bias_ptr = static_cast<const Element*>(bias);
  return Kernel::Epilogue::to_underlying_arguments(
      cute::make_shape(shards.rows, columns, 1, shards.ranks * shards.samples), arguments, nullptr);
}

template <typename Kernel>
const char* launch_kernel(const Gemm& gemm, int clusters, void* stream) {
  const int batch = gemm.shards.ranks * gemm.shards.samples;
  const auto steps = [](int depth) { return (depth + kTileDepth - 1) / kTileDepth; };
  typename Kernel::Params params = {};
  Job& job = params.job;
  job.gemm = gemm;
  job.order = TileOrder(gemm.shards, gemm.gathers, gemm.columns());
  if (const char* error = watched_word(&job.machine.watched)) return error;
  std::fill_n(job.first_columns + 1, kMaxWeights - 1, INT_MAX);

  encodings = {};
  for (int i = 0; i < gemm.count; ++i) {
    const Gemm::Weight& weight = gemm.weights[i];
    params.b[i] = describe_b<Kernel>(gemm, weight);
    if (gemm.gathers) {
      params.stores[i] = describe_stores<Kernel>(gemm, weight.activation, weight.features, weight.bias);
      if (i > 0)
        job.first_columns[i] = job.first_columns[i - 1] + gemm.tiles_across(gemm.weights[i - 1].features);
    } else {
      params.a[i] = describe_a<Kernel>(gemm, weight.activation, batch, weight.features);
      job.depth += steps(weight.features);
    }
  }
  if (gemm.gathers) {
    params.a[0] = describe_a<Kernel>(gemm, gemm.own, gemm.shards.samples, gemm.width);
    params.a[1] = describe_a<Kernel>(gemm, gemm.by_rank, batch, gemm.width);
    job.depth = steps(gemm.width);
  } else {
    params.stores[0] = describe_stores<Kernel>(gemm, gemm.by_rank, gemm.width, nullptr);
  }
  if (encodings.refused > 0) return "the driver refuses a TMA descriptor, which CUTLASS has printed";
  if (encodings.made == 0)
    return "this version of CUTLASS encodes TMA descriptors where they cannot be checked";

  // With `kept`, all clusters are launched, since even one without a tile helps to copy the shards.
  const auto config =
      configuration<Kernel>(gemm.kept ? clusters : std::min(clusters, job.order.size()), stream);
  void* pointers[] = {&params};
  const cudaError_t status =
      cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(fused_gemm_kernel<Kernel>), pointers);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template <cuda::Dtype kDtype, Major kMajor>
const char* launch(const Gemm& gemm, int clusters, int device, void* stream) {
  // The driver encodes TMA descriptors only on a thread with a current context, which a new thread lacks.
  if (const cudaError_t status = cudaSetDevice(device)) return cudaGetErrorString(status);
  return gemm.tile_columns == kWideTile
             ? launch_kernel<Kernel<kDtype, kMajor, kWideTile>>(gemm, clusters, stream)
             : launch_kernel<Kernel<kDtype, kMajor, kNarrowTile>>(gemm, clusters, stream);
}

}  // namespace fusedtp::fused
