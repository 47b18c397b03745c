#include "schedules/pipeline.h"

#include <c10/util/accumulate.h>

#include "kernels/allocate.h"

namespace fusedtp {

Folding folding_for(at::IntArrayRef whole, std::initializer_list<const Partition*> partitions) {
  const at::IntArrayRef leading = whole.slice(0, whole.size() - 1);
  int64_t pivot = 0;
  for (const Partition* partition : partitions) {
    if (partition->splits() && partition->dim < std::ssize(leading)) pivot = std::max(pivot, partition->dim);
  }
  return {leading, pivot};
}

std::vector<int64_t> Partition::whole_shape(at::IntArrayRef shard) const {
  std::vector<int64_t> shape = shard.vec();
  if (!splits()) return shape;
  TORCH_CHECK_VALUE(shape.at(dim) == sizes[transport->rank()], "fusedtp: expected a shard of size ",
                    sizes[transport->rank()], " along dimension ", dim, ", got shape ", shard);
  shape[dim] = c10::sum_integers(sizes);
  return shape;
}

std::vector<int64_t> Partition::shard_shape(at::IntArrayRef whole) const {
  std::vector<int64_t> shape = whole.vec();
  if (splits()) shape.at(dim) = sizes[transport->rank()];
  return shape;
}

Split Partition::split(at::IntArrayRef whole) const {
  return folding_for(whole, {this}).split(dim, sizes, whole.back());
}

Pipeline::Pipeline(const at::Tensor& input, const Partition& in, const Partition& out, int64_t out_features,
                   const Pipelining& how, bool keep_gathered, const at::Tensor& bias)
    : whole_shape_(in.whole_shape(input.sizes())),
      result_shape_(whole_shape_),
      folding_(folding_for(whole_shape_, {&in, &out})),
      // With both a gather and a sum, no side streams are used: the gather's waits run inside the sum's
      // producer, and waits must stay on the caller's stream.
      streams_(in.splits() && out.transport ? 1 : how.streams),
      input_(input) {
  result_shape_.back() = out_features;
  result_shape_ = out.shard_shape(result_shape_);
  const bool batched = !in.splits();  // a gather cannot follow regions that have repeats
  if (out.splits()) {
    reduction_ = make_scatter(*out.transport, folding_.split(out.dim, out.sizes, out_features),
                              input.options(), how, bias, batched);
  } else if (out.copies()) {
    reduction_ =
        make_all_reduce(*out.transport, folding_.box(out_features), input.options(), how, bias, batched);
  } else {
    result_ = empty(out_features);
  }

  if (!in.splits()) return;
  // The gather delivers tokens in the order in which the sum needs them.
  gather_.emplace(*in.transport, input, folding_.split(in.dim, in.sizes, whole_shape_.back()), how,
                  keep_gathered, reduction_ ? reduction_->regions() : std::vector<Box>());
}

at::Tensor Pipeline::empty(int64_t features) const {
  std::vector<int64_t> shape = whole_shape_;
  shape.back() = features;
  return allocate(shape, input_.options());
}

void Pipeline::run(const Tile& tile) {
  Streams streams(input_.device(), streams_);
  if (reduction_) {
    const auto producer = [&](size_t index, const at::Tensor& partial) {
      const Box& region = reduction_->regions()[index];
      if (gather_) {
        gather_->consume(index, [&](const Box& tokens, const at::Tensor& values) {
          const Box box = region.tokens_in(tokens);
          tile(box, values, box.of(partial, region));
        });
      } else if (region.tokens() > 0) {
        tile(region, region.tokens_of(fold(input_)), partial);
      }
    };
    reduction_->produce(producer, std::move(streams));
  } else {
    const at::Tensor result = fold(result_);
    const auto multiply = [&](const Box& tokens, const at::Tensor& values) {
      const Box box = tokens.with(kFeatureAxis, 0, result.size(kFeatureAxis));
      streams.run([&] { tile(box, values, box.of(result)); });
    };
    gather_ ? gather_->consume(0, multiply) : multiply(Box::all(result), fold(input_));
    streams.drain();
  }
  if (gather_) {
    const at::Tensor whole = gather_->finish();
    if (whole.defined()) input_ = whole.view(whole_shape_);
  }
  gather_.reset();
}

void Pipeline::advance() {
  if (reduction_) reduction_->advance();
}

at::Tensor Pipeline::finish() {
  return reduction_ ? reduction_->finish().view(result_shape_) : result_;
}

}  // namespace fusedtp
