// The pipeline gather -> matmul -> sum over ranks, whose stages overlap piece by piece. The gather or the sum
// may be absent. A linear layer's backward is the same pipeline with the input's and the output's partitions
// swapped.
#pragma once

#include "schedules/gather.h"
#include "schedules/reduction.h"

namespace fusedtp {

// How one group of ranks shares a tensor: sharded along one dimension, or replicated.
struct Partition {
  static constexpr int64_t kCopied = -1;

  std::shared_ptr<Transport> transport;  // null if no group shares the tensor
  int64_t dim = kCopied;                 // the sharded dimension, or kCopied if the tensor is replicated
  std::vector<int64_t> sizes;            // each rank's size along `dim`

  bool splits() const { return transport && dim != kCopied; }
  bool copies() const { return transport && dim == kCopied; }
  std::vector<int64_t> whole_shape(at::IntArrayRef shard) const;
  std::vector<int64_t> shard_shape(at::IntArrayRef whole) const;
  // This partition as a Split of a tensor of shape `whole`, with the Folding that suits this partition alone.
  Split split(at::IntArrayRef whole) const;
};

// Returns a Folding of a tensor of shape `whole` in which the shards of all these partitions are Boxes.
Folding folding_for(at::IntArrayRef whole, std::initializer_list<const Partition*> partitions);

class Pipeline {
 public:
  // The caller's GEMM for one block: out = in @ (some matrix), for the tokens and the output features of
  // `box`.
  using Tile = std::function<void(const Box& box, const at::Tensor& in, const at::Tensor& out)>;

  // Starts the gather. `input` must be contiguous. The sum adds `bias`, so a bias needs an `out` partition.
  Pipeline(const at::Tensor& input, const Partition& in, const Partition& out, int64_t out_features,
           const Pipelining& how, bool keep_gathered, const at::Tensor& bias = {});

  // Views a tensor that has the gathered input's leading dimensions as [samples, rows, features], so that a
  // Tile's box indexes it.
  at::Tensor fold(const at::Tensor& tensor) const {
    return tensor.view(folding_.box(tensor.size(-1)).shape());
  }
  // Allocates a tensor with the gathered input's leading dimensions and this many features.
  at::Tensor empty(int64_t features) const;

  // batches() says whether the pipeline has no sum and some of its tiles are batched GEMMs. result() is the
  // tensor that the tiles write to in a pipeline with no sum.
  bool batches() const { return gather_ && !reduction_ && gather_->batches(); }
  const at::Tensor& result() const { return result_; }

  // Calls `tile` for every block. The sum's transfers may still be in flight afterwards, until finish().
  void run(const Tile& tile);
  // The gathered input. Valid after run(), if `keep_gathered` was set.
  const at::Tensor& gathered() const { return input_; }
  bool has_second_round() const { return reduction_ && reduction_->has_second_round(); }
  void advance();
  at::Tensor finish();

 private:
  std::vector<int64_t> whole_shape_, result_shape_;
  Folding folding_;
  int64_t streams_;
  at::Tensor input_, result_;
  std::unique_ptr<Reduction> reduction_;
  std::optional<Gather> gather_;
};

}  // namespace fusedtp
