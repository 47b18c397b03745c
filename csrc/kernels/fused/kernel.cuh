// One persistent kernel for the gather-GEMM and the GEMM-scatter, around CUTLASS's stock tensor-core loop and
// epilogue. Of a block's twelve warps, one loads tiles and eight multiply and store them. The other three,
// which CUTLASS's own kernel leaves idle, copy a gather's shards for backward, or count a scatter's tiles.
#pragma once

// clang-format off
#include "kernels/fused/descriptors.cuh"
// clang-format on

#include <cutlass/arch/reg_reconfig.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>

#include "kernels/fused/gemm.h"
#include "kernels/fused/hopper.cuh"

namespace fusedtp::fused {

constexpr int kTileDepth = 64;
constexpr int kWarp = 32, kWarpGroup = 4 * kWarp, kMathThreads = 2 * kWarpGroup;
constexpr int kThreads = kWarpGroup + kMathThreads, kSpareWarps = 3;
constexpr int kLoadRegisters = 40, kMathRegisters = 232;

// What the warps need to know besides the descriptors.
struct Job {
  Gemm gemm;
  TileOrder order;
  Hopper machine;
  int first_columns[kMaxWeights];  // in a gather, the column of tiles at which each weight starts
  int depth;                       // a tile's extent along k, in steps of kTileDepth

  template <typename Body>
  FUSEDTP_DEVICE void for_each_tile(Body body) const {
    for (int turn = blockIdx.x / kClusterBlocks; turn < order.size(); turn += gridDim.x / kClusterBlocks) {
      body(order.at(gemm.shards, turn, blockIdx.x % kClusterBlocks));
    }
  }

  // The index of the weight whose output holds this tile. In a scatter it is always 0.
  FUSEDTP_DEVICE int weight_of(const Tile& tile) const {
    int weight = 0;
#pragma unroll
    for (int i = 1; i < kMaxWeights; ++i) weight += tile.column >= first_columns[i];
    return weight;
  }

  // Each sample of each shard is one matrix of a batch. These return its index in a batch that is ordered
  // [ranks, samples], and in one that is ordered [samples, ranks].
  FUSEDTP_DEVICE int by_rank(const Tile& tile) const {
    return tile.shard * gemm.shards.samples + tile.sample;
  }
  FUSEDTP_DEVICE int by_sample(const Tile& tile) const {
    return tile.sample * gemm.shards.ranks + tile.shard;
  }
};

// Copies the gathered shards to `kept`. The spare warps of all blocks divide the tokens among them, and copy
// them in the order in which they arrive.
FUSEDTP_DEVICE void keep_shards(const Job& job, int spare_warp) {
  constexpr int kInFlight = 4;
  const Gemm& gemm = job.gemm;
  const Shards& shards = gemm.shards;
  const int words = gemm.width * 2 / sizeof(uint4);
  Gate gate;
  for (int at = spare_warp * gridDim.x + blockIdx.x; at < shards.ranks * shards.tokens();
       at += kSpareWarps * gridDim.x) {
    const int shard = shards.shard_at(at / shards.tokens(), /*gathers=*/true), token = at % shards.tokens();
    gate.wait(shards, gemm.arrivals, shard, token, job.machine);
    const int64_t source = shard == shards.rank ? token : shard * shards.tokens() + token;
    const int64_t target = (token / shards.rows * shards.ranks + shard) * shards.rows + token % shards.rows;
    const uint4* from =
        static_cast<const uint4*>(shard == shards.rank ? gemm.own : gemm.by_rank) + source * words;
    uint4* to = static_cast<uint4*>(gemm.kept) + target * words;
#pragma unroll 1
    for (int word = threadIdx.x % kWarp; word < words; word += kInFlight * kWarp) {
      uint4 values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (word + i * kWarp < words) values[i] = __ldcg(from + word + i * kWarp);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        // These are streaming stores, since nothing reads the copy soon, and the GEMM needs the cache.
        if (word + i * kWarp < words) __stcs(to + word + i * kWarp, values[i]);
      }
    }
  }
}

// A barrier between the warp that has stored a tile and the spare warp that counts it. The counter's release
// is slow, so the spare warp does it while the storing warp goes on to its next tile.
FUSEDTP_DEVICE void hand_over_tile() {
  __syncwarp();
  cutlass::arch::NamedBarrier::sync(2 * kWarp, 0);
}

FUSEDTP_DEVICE void count_tiles(const Job& job) {
  job.for_each_tile([&](const Tile& tile) {
    if (tile.shard == job.gemm.shards.rank) return;
    hand_over_tile();
    if (threadIdx.x % kWarp != 0) return;
    for_each_counter(job.gemm.shards, tile, [&](int counter) { count_tile(job.gemm.counters + counter); });
  });
}

template <cuda::Dtype kDtype, Major kMajor, int kTileColumns>
struct Kernel {
  using Element = std::conditional_t<kDtype == cuda::Dtype::kFloat16, cutlass::half_t, cutlass::bfloat16_t>;
  using Block = cute::Shape<cute::Int<kTileRows>, cute::Int<kTileColumns>, cute::Int<kTileDepth>>;
  using Cluster = cute::Shape<cute::Int<kClusterBlocks>, cute::_1, cute::_1>;
  using Rows = cutlass::layout::RowMajor;
  using WeightLayout = std::conditional_t<kMajor == Major::kK, cutlass::layout::ColumnMajor, Rows>;
  static constexpr int kAlignment = 16 / sizeof(Element);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Block, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows, kAlignment, Element, Rows,
      kAlignment, cutlass::epilogue::TmaWarpSpecializedCooperative,
      cutlass::epilogue::fusion::LinCombPerColBias<Element, float, Element, void>>::CollectiveOp;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, Rows, kAlignment, Element, WeightLayout,
      kAlignment, float, Block, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
  static_assert(Mainloop::DispatchPolicy::Stages >= 4, "the epilogue has taken a stage's shared memory");
  static_assert(cute::size(typename Mainloop::TiledMma{}) == kMathThreads);

  using Pipeline = typename Mainloop::MainloopPipeline;
  using State = typename Mainloop::PipelineState;

  struct Params {
    // A scatter has a left operand for each weight. In a gather, a[0] is this rank's shard, and a[1] is the
    // buffer in which the other shards arrive.
    cute::TmaDescriptor a[kMaxWeights];
    cute::TmaDescriptor b[kMaxWeights];
    typename Epilogue::Params stores[kMaxWeights];
    Job job;
  };
  static_assert(sizeof(Params) <= 4096, "more than every driver takes as a kernel's arguments");

  struct Shared {
    alignas(16) typename Mainloop::PipelineStorage barriers;
    alignas(16) typename Epilogue::PipelineStorage epilogue_barriers;
    typename Epilogue::TensorStorage epilogue;
    alignas(1024) typename Mainloop::TensorStorage stages;
  };
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a block can have");

  // Queues the loads for one tile of a @ b, from a single thread. Each block of the cluster loads half of b's
  // tile, and multicasts it to both blocks.
  static FUSEDTP_DEVICE void load_product(const cute::TmaDescriptor* of_a, int row, int batch,
                                          const cute::TmaDescriptor* of_b, int column, int depth,
                                          Pipeline& pipeline, State& state, Shared& shared) {
    using namespace cute;
    const typename Mainloop::Params::TMA_A a = {};
    const typename Mainloop::Params::TMA_B b = {};
    static_assert(is_static_v<decltype(make_tuple(a.aux_params_.g_stride_, b.aux_params_.g_stride_))>,
                  "a copy needs more than its descriptor");
    // These tensors hold only coordinates, so their extents do not matter. TMA knows the real extents, and
    // fills what lies outside them with zeros.
    const auto extents = make_shape(depth, depth, depth);
    const auto a_slice = a.get_slice(0);
    const auto b_slice = b.get_slice(blockIdx.x % kClusterBlocks);
    const Tensor a_from = a_slice.partition_S(
        local_tile(a.get_tma_tensor(extents), select<0, 2>(Block{}), make_coord(row, _, batch)));
    const Tensor b_from = b_slice.partition_S(
        local_tile(b.get_tma_tensor(extents), select<1, 2>(Block{}), make_coord(column, _, 0)));
    Tensor a_to = a_slice.partition_D(
        make_tensor(make_smem_ptr(shared.stages.smem_A.data()), typename Mainloop::SmemLayoutA{}));
    Tensor b_to = b_slice.partition_D(
        make_tensor(make_smem_ptr(shared.stages.smem_B.data()), typename Mainloop::SmemLayoutB{}));
#pragma unroll 1
    for (int k = 0; k * kTileDepth < depth; ++k, ++state) {
      pipeline.producer_acquire(state);
      auto& barrier = *pipeline.producer_get_barrier(state);
      copy(a.with(of_a, barrier, 0), a_from(_, _, _, k), a_to(_, _, _, state.index()));
      copy(b.with(of_b, barrier, (1 << kClusterBlocks) - 1), b_from(_, _, _, k),
           b_to(_, _, _, state.index()));
    }
  }

  // The loading warp's loop. It waits for a tile's piece only after queuing all loads of the previous tile,
  // so a late piece delays no earlier tile.
  static FUSEDTP_DEVICE void load_tiles(const Params& params, Pipeline& pipeline, Shared& shared) {
    const Job& job = params.job;
    const Gemm& gemm = job.gemm;
    State state = cutlass::make_producer_start_state<Pipeline>();
    Gate gate;
    job.for_each_tile([&](const Tile& tile) {
      const bool own = tile.shard == gemm.shards.rank;
      if (gemm.gathers) gate.wait(gemm.shards, gemm.arrivals, tile.shard, tile.end - 1, job.machine);
      const int batch = !gemm.gathers ? job.by_sample(tile) : own ? tile.sample : job.by_rank(tile);
      const int first = job.weight_of(tile), column = tile.column - job.first_columns[first];
#pragma unroll 1
      for (int i = first; i < (gemm.gathers ? first + 1 : gemm.count); ++i) {
        load_product(&params.a[gemm.gathers ? !own : i], tile.row, batch, &params.b[i], column,
                     gemm.gathers ? gemm.width : gemm.weights[i].features, pipeline, state, shared);
      }
    });
    pipeline.producer_tail(state);  // stay until the other block has stopped signalling these barriers
  }

  static FUSEDTP_DEVICE void multiply_tiles(const Params& params, Pipeline& pipeline,
                                            typename Epilogue::LoadPipeline& no_loads, Shared& shared) {
    using namespace cute;
    const Job& job = params.job;
    const Gemm& gemm = job.gemm;
    const int thread = threadIdx.x % kMathThreads;
    typename Epilogue::StorePipeline stores({.always_wait = true});
    typename Epilogue::LoadPipelineState no_load_state;
    auto store_state = cutlass::make_producer_start_state<typename Epilogue::StorePipeline>();
    State state;
    job.for_each_tile([&](const Tile& tile) {
      const typename Mainloop::TiledMma mma;
      Tensor sums = partition_fragment_C(mma, take<0, 2>(Block{}));
      Mainloop().mma(pipeline, state, sums, job.depth, thread, shared.stages, {});
      Mainloop().mma_tail(pipeline, state, job.depth);
      state.advance(job.depth);

      const int weight = job.weight_of(tile);
      const auto extents =
          make_shape(gemm.shards.rows, gemm.gathers ? gemm.weights[weight].features : gemm.width, 1,
                     gemm.shards.ranks * gemm.shards.samples);
      const auto place = make_coord(tile.row, tile.column - job.first_columns[weight], _,
                                    gemm.gathers ? job.by_sample(tile) : job.by_rank(tile));
      store_state = get<1>(Epilogue(params.stores[weight], shared.epilogue)
                               .store(no_loads, no_load_state, stores, store_state, extents, Block{}, place,
                                      sums, mma, thread, shared.epilogue));
      // Only the epilogue's first warp issues the TMA stores, so only that warp can wait for them.
      if (!gemm.gathers && tile.shard != gemm.shards.rank && thread < kWarp) {
        finish_stores();
        hand_over_tile();
      }
    });
    stores.producer_tail(store_state);
  }

  static FUSEDTP_DEVICE void run(const Params& params, Shared& shared) {
    const Gemm& gemm = params.job.gemm;
    const int warp = cutlass::canonical_warp_idx_sync();
    const bool multiplies = warp > kSpareWarps;
    if (const int i = warp - 1; 0 <= i && i < gemm.count && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params.a[gemm.gathers ? 0 : i]);
      cute::prefetch_tma_descriptor(&params.b[i]);
      Epilogue::prefetch_tma_descriptors(params.stores[gemm.gathers ? i : 0]);
    }

    typename Pipeline::Params roles;
    if (warp == 0) roles.role = Pipeline::ThreadCategory::Producer;
    if (multiplies) roles.role = Pipeline::ThreadCategory::Consumer;
    roles.is_leader = warp == 0;  // any one of its lanes may be elected to load
    roles.num_consumers = kMathThreads;
    roles.transaction_bytes = Mainloop::TmaTransactionBytes;
    Pipeline pipeline(shared.barriers, roles, Cluster{});
    // This pipeline never loads anything, since the epilogue adds no C matrix.
    typename Epilogue::LoadPipeline no_loads(shared.epilogue_barriers, {});
    cute::cluster_sync();  // waits until both blocks have initialised their barriers

    if (multiplies) {
      cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
      multiply_tiles(params, pipeline, no_loads, shared);
      return;
    }
    cutlass::arch::warpgroup_reg_dealloc<kLoadRegisters>();
    if (warp == 0) {
      if (cute::elect_one_sync()) load_tiles(params, pipeline, shared);
    } else if (gemm.gathers) {
      if (gemm.kept) keep_shards(params.job, warp - 1);
    } else if (warp == 1) {
      count_tiles(params.job);
    }
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    fused_gemm_kernel(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(1024) char shared[];
  Kernel::run(params, *reinterpret_cast<typename Kernel::Shared*>(shared));
}

}  // namespace fusedtp::fused
