// gather -> matmul -> sum over ranks, overlapped piece by piece. Either end may be missing. A linear layer's
// backward is the same pipeline with its two ends swapped.
#pragma once

#include "schedules/gather.h"
#include "schedules/reduction.h"

namespace fusedtp {

// How one group of ranks shares a tensor.
struct Partition {
  static constexpr int64_t kCopied = -1;

  std::shared_ptr<Transport> transport;  // none: nothing is shared
  int64_t dim = kCopied;                 // the split dimension, or kCopied where each rank has it all
  std::vector<int64_t> sizes;            // along `dim`, by rank

  bool splits() const { return transport && dim != kCopied; }
  bool copies() const { return transport && dim == kCopied; }
  std::vector<int64_t> whole_shape(at::IntArrayRef shard) const;
  std::vector<int64_t> shard_shape(at::IntArrayRef whole) const;
  // The split of a tensor of this whole shape, folded on its own.
  Split split(at::IntArrayRef whole) const;
};

// The folding under which all of these partitions' splits of a tensor of this whole shape are blocks.
Folding folding_for(at::IntArrayRef whole, std::initializer_list<const Partition*> partitions);

class Pipeline {
 public:
  // out = in @ (some matrix), for the tokens of `box` and the output features that `box` names.
  using Tile = std::function<void(const Box& box, const at::Tensor& in, const at::Tensor& out)>;

  // `input` is contiguous. `bias` is added by the sum, so it needs an `out` partition. Starts the gather.
  Pipeline(const at::Tensor& input, const Partition& in, const Partition& out, int64_t out_features,
           const Pipelining& how, bool keep_gathered, const at::Tensor& bias = {});

  // Any tensor with the gathered input's leading dimensions, folded so that a Tile's box indexes it.
  at::Tensor fold(const at::Tensor& tensor) const {
    return tensor.view(folding_.box(tensor.size(-1)).shape());
  }
  // A new tensor with those leading dimensions.
  at::Tensor empty(int64_t features) const;

  // Whether the tiles of a lone gather are batched GEMMs, and the result that they write to.
  bool batches() const { return gather_ && !reduction_ && gather_->batches(); }
  const at::Tensor& result() const { return result_; }

  // Runs every tile. The sum may still be travelling afterwards.
  void run(const Tile& tile);
  // After run(), with `keep_gathered`.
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
