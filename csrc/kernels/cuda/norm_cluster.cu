// The norms' backward pass with a thread-block cluster for each row, and the choice of the clusters' size.
#include "kernels/cuda/norm_cluster.h"

#include <map>
#include <mutex>
#include <tuple>

#include "kernels/cuda/norm_backward.cuh"
#include "kernels/cuda/row_queue.cuh"

// The st.async instruction came with CUDA 12.1.
#define FUSEDTP_HAS_ST_ASYNC (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)

#if __CUDA_ARCH__ == 900 && FUSEDTP_HAS_ST_ASYNC
#include "kernels/cuda/cluster_sum.cuh"
#endif

namespace fusedtp::cuda {
namespace {

constexpr int kMostBlocks = 8;  // larger clusters are not portable
constexpr int kMostWarps = 16;  // in a block

// The packs that a thread holds: 16 columns, or 8 in float64. Their inputs, weight and column sums fill the
// thread's 128 registers.
template <typename T>
constexpr int kPacks = sizeof(T) == 2 ? 2 : 4;

template <typename T>
using Queue = RowQueue<T, kLanes<T>, kPacks<T>>;

// Cluster c takes rows c, c + clusters and so on, and writes row c of `partials`.
template <typename T, int N, bool kBias>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    norm_cluster_kernel(const __grid_constant__ Backward<Wide<T>> job) {
#if __CUDA_ARCH__ == 900 && FUSEDTP_HAS_ST_ASYNC
  using W = Wide<T>;
  constexpr int K = kPacks<T>;
  const Norm& norm = job.norm;
  ClusterSum<W, kMostBlocks * kMostWarps> cluster_sum;
  const int64_t cluster = __clusterIdx().x, clusters = __clusterGridDimInClusters().x;
  const int64_t start = cluster_sum.rank() * Tile<N, K>::span();
  cluster_sum.open();

  Queue<T> queue(job, start);
#pragma unroll
  for (int ahead = 0; ahead < queue.kDepth; ++ahead) queue.push(cluster + ahead * clusters);
  W weight[K][N], dweight[K][N] = {}, dbias[K][N] = {};
  load_weight<T>(norm, start, weight);

  for (int64_t row = cluster; row < norm.rows; row += clusters) {
    const Inputs<T, N, K> in = queue.pop();
    W sums[2] = {};
#pragma unroll
    for (int k = 0; k < K; ++k) in.add_row_sums(k, weight[k], sums);
    cluster_sum.send(sums);
#pragma unroll
    for (int k = 0; k < K; ++k) in.add_column_sums(k, dweight[k], dbias[k], kBias);
    cluster_sum.receive(sums);
    queue.push(row + queue.kDepth * clusters);

    const Tile<N, K> tile(norm, row, start);
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (tile.has(k)) in.store_gradient(job, tile, k, weight[k], sums);
    }
  }

  if (job.partials) {
    W* out = job.partials + (1 + kBias) * norm.width * cluster;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const int64_t column = Tile<N, K>(norm, 0, start).column(k);
      if (column >= norm.width) continue;
      Pack<W, N>::store(out, column, dweight[k]);
      if (kBias) Pack<W, N>::store(out + norm.width, column, dbias[k]);
    }
  }
  cluster_sum.close();
#else
  __trap();
#endif
}

// A kernel, and the warps that it needs for one row.
struct Work {
  const void* kernel;
  int64_t warps;
  int warp_bytes;  // dynamic shared memory for each warp
};

template <typename T>
Work work_for(const Norm& norm, bool sums_bias) {
  constexpr int N = kLanes<T>;
  const auto kernel = sums_bias ? norm_cluster_kernel<T, N, true> : norm_cluster_kernel<T, N, false>;
  return {reinterpret_cast<const void*>(kernel), divide_up(norm.width, kWarp * kPacks<T> * N),
          Queue<T>::kWarpBytes};
}

// The launch configuration for `clusters` clusters, each of which divides a row's warps among `blocks`
// blocks.
struct Launch {
  Launch(const Work& work, int64_t clusters, unsigned blocks, void* stream) {
    const int warps = divide_up(work.warps, blocks);
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {blocks, 1, 1};
    config.gridDim = dim3(clusters * blocks);
    config.blockDim = dim3(warps * kWarp);
    config.dynamicSmemBytes = warps * work.warp_bytes;
    config.stream = static_cast<cudaStream_t>(stream);
    config.attrs = &attribute;
    config.numAttrs = 1;
  }
  Launch(const Launch&) = delete;

  cudaLaunchAttribute attribute = {};
  cudaLaunchConfig_t config = {};
};

// Picks the cluster size at which the most clusters run at once, and so the most rows are in flight. The
// smallest size is not always best: blocks of 9 warps leave nearly half of a multiprocessor's registers
// unused.
cudaError_t ask_device(int device, const Work& work, Clusters& best) {
  int major = 0;
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (status != cudaSuccess || major != 9) return status;
  // Hopper can also run PTX that was compiled for an older architecture, in which this kernel only traps.
  cudaFuncAttributes attributes;
  status = cudaFuncGetAttributes(&attributes, work.kernel);
  if (status != cudaSuccess || attributes.ptxVersion != 90) return status;

  status = cudaFuncSetAttribute(work.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                kMostWarps * work.warp_bytes);
  const int fewest = std::max<int64_t>(divide_up(work.warps, kMostWarps), 2);
  for (int blocks = fewest; status == cudaSuccess && blocks <= kMostBlocks; ++blocks) {
    const Launch one(work, 1, blocks, nullptr);
    int count = 0;
    status = cudaOccupancyMaxActiveClusters(&count, work.kernel, &one.config);
    if (count > best.count) best = {blocks, count};
  }
  return status;
}

cudaError_t find_cached(const Work& work, Clusters& clusters) {
  static std::mutex mutex;
  static std::map<std::tuple<int, const void*, int64_t>, Clusters> known;
  int device = 0;
  if (const cudaError_t status = cudaGetDevice(&device)) return status;
  const std::lock_guard lock(mutex);
  const std::tuple key(device, work.kernel, work.warps);
  auto found = known.find(key);
  if (found == known.end()) {
    Clusters best = {};
    if (const cudaError_t status = ask_device(device, work, best)) return status;
    found = known.emplace(key, best).first;
  }
  clusters = found->second;
  return cudaSuccess;
}

}  // namespace

const char* norm_find_clusters(const Norm& norm, bool sums_bias, Clusters& clusters) {
  clusters = {};
  return with_type(norm.dtype, [&]<typename T>(T) -> const char* {
    const Work work = work_for<T>(norm, sums_bias);
    if (!FUSEDTP_HAS_ST_ASYNC || work.warps > kMostBlocks * kMostWarps) return nullptr;
    const cudaError_t status = find_cached(work, clusters);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  });
}

const char* norm_cluster_gradient(const Norm& norm, const NormBackward& backward, void* dx,
                                  const Context& context) {
  return with_type(norm.dtype, [&]<typename T>(T) -> const char* {
    auto job = prepare<Wide<T>>(norm, backward, dx);
    void* pointers[] = {&job};
    const Work work = work_for<T>(norm, backward.sums_bias);
    const Launch all(work, backward.partial_rows, backward.cluster_blocks, context.stream);
    const cudaError_t status = cudaLaunchKernelExC(&all.config, work.kernel, pointers);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  });
}

}  // namespace fusedtp::cuda
