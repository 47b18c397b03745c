// A chunk is the same slice of every rank's tokens, so it takes one all-gather, three plain GEMMs and one
// all-to-all. With gradients, a step has three phases. The lower row shows the transfer that starts with each
// phase, and i is the chunk's index:
//
//   multiprocessors   logits and sums of i + 1 | gradient and dx of i       | dweight of i
//   link, from then   tokens of i + 2          | sums of i + 1              | dx of i
//
// Each transfer is awaited a whole step after it starts, so only the first gather is not hidden by GEMMs.
#include "schedules/head.h"

#include <ATen/OpMathType.h>
#include <c10/util/accumulate.h>

#include "kernels/allocate.h"
#include "kernels/cuda/softmax.h"
#include "kernels/matmul.h"
#include "schedules/softmax.h"

namespace fusedtp {
namespace {

// A CPU converts half-precision operands to float32 in temporary memory. Working on this many classes at a
// time keeps that memory small.
constexpr int64_t kWidenedClasses = 2048;

int64_t divide_up(int64_t count, int64_t by) {
  return (count + by - 1) / by;
}

// On a GPU, pads the classes so that a row of logits is a multiple of 16 bytes, which cuBLAS's fastest
// kernels need. The added classes have weights of 0 and so logits of 0, and the softmax neither reads nor
// writes them.
Head padded(Head head) {
  const int64_t lanes = 16 / head.x.element_size(), missing = (lanes - head.weight.size(0) % lanes) % lanes;
  if (head.x.is_cpu() || missing == 0) return head;
  head.weight = at::constant_pad_nd(head.weight, {0, 0, 0, missing});
  if (head.bias.defined()) head.bias = at::constant_pad_nd(head.bias, {0, missing});
  return head;
}

// Where each chunk lies in the ranks' shards. Replicated tokens count as a single shard.
class Chunks {
 public:
  explicit Chunks(const Head& head)
      : sizes_(head.tokens.splits() ? head.tokens.sizes : std::vector{head.x.size(0)}),
        rank_(head.tokens.splits() ? head.tokens.transport->rank() : 0) {
    const int64_t widest = std::ranges::max(sizes_), shards = std::ssize(sizes_);
    const int64_t wanted = head.chunk_tokens
                               ? head.chunk_tokens
                               : tokens_in_a_chunk(widest * shards, head.x.size(1), head.x.is_cpu());
    count_ = divide_up(widest, std::max<int64_t>(wanted / shards, 1));
    step_ = divide_up(widest, std::max<int64_t>(count_, 1));
  }

  int64_t count() const { return count_; }

  std::vector<int64_t> sizes(int64_t chunk) const {
    std::vector<int64_t> sizes;
    for (int64_t size : sizes_) sizes.push_back(std::clamp<int64_t>(size - chunk * step_, 0, step_));
    return sizes;
  }
  int64_t tokens(int64_t chunk) const { return c10::sum_integers(sizes(chunk)); }
  Split split(int64_t chunk, int64_t features) const {
    return {{{}, {1, tokens(chunk), features}}, 1, sizes(chunk)};
  }
  at::Tensor own(const at::Tensor& shard, int64_t chunk) const {
    return shard.slice(0, chunk * step_, (chunk + 1) * step_);
  }

  // Takes a row for each token, in rank order, and returns the rows of each chunk. One concatenation reorders
  // them all.
  std::vector<at::Tensor> deal(const at::Tensor& rows) const {
    if (count_ == 0 || !rows.defined()) return {};
    const std::vector<at::Tensor> shards = rows.split_with_sizes(sizes_);
    std::vector<at::Tensor> parts;
    std::vector<int64_t> lengths;
    for (int64_t chunk = 0; chunk < count_; ++chunk) {
      for (const at::Tensor& shard : shards) parts.push_back(own(shard, chunk));
      lengths.push_back(tokens(chunk));
    }
    return at::cat(parts).split_with_sizes(lengths);
  }

  // The inverse of deal(). There must be at least one chunk.
  at::Tensor collect(const std::vector<at::Tensor>& chunks) const {
    std::vector<at::Tensor> parts(sizes_.size() * count_);
    for (int64_t chunk = 0; chunk < count_; ++chunk) {
      int64_t shard = 0;
      for (const at::Tensor& part : chunks[chunk].split_with_sizes(sizes(chunk)))
        parts[shard++ * count_ + chunk] = part;
    }
    return at::cat(parts);
  }

  int64_t own_tokens() const { return sizes_[rank_]; }
  int64_t all_tokens() const { return c10::sum_integers(sizes_); }

 private:
  std::vector<int64_t> sizes_;
  int64_t rank_, count_, step_;
};

// Computes each chunk's logits in turn, while the next chunk's tokens are gathered. The logits of the last
// `depth` chunks stay valid.
class Projection {
 public:
  struct Result {
    at::Tensor x, logits;
  };

  Projection(const Head& head, const Chunks& chunks, int64_t depth) : head_(head), chunks_(chunks) {
    for (int64_t i = 0; i < std::min(depth, chunks.count()); ++i)
      buffers_.push_back(allocate({chunks.tokens(0), head.weight.size(0)}, head.x.options()));
    gather();
  }

  Result next() {
    const at::Tensor x = gather_ ? gather_->finish()[0] : chunks_.own(head_.x, chunk_);
    const at::Tensor logits = buffers_[chunk_++ % buffers_.size()].narrow(0, 0, x.size(0));
    gather();
    matmul_into(logits, x, head_.weight.t(), head_.bias);
    return {x, logits};
  }

 private:
  void gather() {
    if (!head_.tokens.splits() || chunk_ == chunks_.count()) return;
    gather_.emplace(*head_.tokens.transport, chunks_.own(head_.x, chunk_),
                    chunks_.split(chunk_, head_.x.size(1)));
  }

  const Head& head_;
  const Chunks& chunks_;
  std::vector<at::Tensor> buffers_;
  std::optional<Gather> gather_;
  int64_t chunk_ = 0;
};

// Builds the gradients of x, the weight and the bias from the gradient of each chunk's logits, in turn.
class Gradients {
 public:
  Gradients(const Head& head, const Chunks& chunks, at::IntArrayRef needs) : head_(head), chunks_(chunks) {
    const at::TensorOptions wide = head.x.options().dtype(at::toOpMathType(head.x.scalar_type()));
    if (needs[0]) dx_ = allocate(head.x.sizes(), head.x.options());
    if (needs[1]) dweight_ = allocate(head.weight.sizes(), wide);
    if (needs[1] && chunks.count() == 0) dweight_.zero_();
    if (needs[2]) dbias_ = at::zeros({head.weight.size(0)}, wide);
  }

  void add(const at::Tensor& x, const at::Tensor& dlogits) {
    if (dx_.defined()) start_dx(dlogits);
    const int64_t classes = dlogits.size(1);
    const int64_t step = x.is_cpu() && x.element_size() == 2 ? kWidenedClasses : classes;
    for (int64_t first = 0; first < classes; first += step) {
      const at::Tensor block = dlogits.slice(1, first, first + step);
      if (dweight_.defined()) matmul_wide(dweight_.slice(0, first, first + step), block.t(), x, chunk_ > 0);
      if (dbias_.defined())
        dbias_.slice(0, first, first + step).add_(block.sum(0, false, dbias_.scalar_type()));
    }
    ++chunk_;
  }

  // Starts the second round of the sum of dx, if it has one. The first round has overlapped with the GEMM for
  // the weight's gradient.
  void advance() {
    if (sum_) sum_->advance();
  }

  std::vector<at::Tensor> finish(int64_t classes) {
    finish_dx();
    std::vector<at::Tensor> results;
    if (dx_.defined()) results.push_back(dx_);
    for (const at::Tensor& gradient : {dweight_, dbias_}) {
      if (gradient.defined()) results.push_back(gradient.narrow(0, 0, classes));
    }
    return results;
  }

 private:
  void start_dx(const at::Tensor& dlogits) {
    const Partition& tokens = head_.tokens;
    if (!tokens.transport) return matmul_into(chunks_.own(dx_, chunk_), dlogits, head_.weight);
    const Split split = chunks_.split(chunk_, dx_.size(1));
    finish_dx();
    sum_ = tokens.splits()
               ? make_scatter(*tokens.transport, split, dx_.options(), {}, {}, /*batched=*/false)
               : make_all_reduce(*tokens.transport, split.whole(), dx_.options(), {}, {}, /*batched=*/false);
    sum_->produce([&](size_t, const at::Tensor& partial) { matmul_into(partial[0], dlogits, head_.weight); });
  }

  void finish_dx() {
    if (sum_) chunks_.own(dx_, chunk_ - 1).copy_(std::exchange(sum_, nullptr)->finish()[0]);
  }

  const Head& head_;
  const Chunks& chunks_;
  at::Tensor dx_, dweight_, dbias_;
  std::unique_ptr<Reduction> sum_;
  int64_t chunk_ = 0;
};

void check(const Head& head, const Chunks& chunks, const at::Tensor& upstream, at::IntArrayRef needs) {
  const at::Tensor &x = head.x, &weight = head.weight, &bias = head.bias;
  const int64_t tokens = chunks.all_tokens();
  const bool differentiates = needs.size() == 3 && std::ranges::any_of(needs, std::identity());
  TORCH_CHECK_VALUE(x.dim() == 2 && weight.dim() == 2 && x.size(0) == chunks.own_tokens() &&
                        weight.size(1) == x.size(1) && weight.dtype() == x.dtype() &&
                        (!bias.defined() || (bias.numel() == weight.size(0) && bias.dtype() == x.dtype())) &&
                        head.targets.numel() == tokens && head.chunk_tokens >= 0 && needs.size() == 3 &&
                        (!differentiates || (upstream.defined() && upstream.size(0) == tokens)),
                    "fusedtp::head: expected operands that fit ", tokens, " tokens, got x ", x.sizes(),
                    ", weight ", weight.sizes(), " and targets ", head.targets.sizes());
}

LocalLogits unpadded(const Head& given, const at::Tensor& logits, const at::Tensor& targets) {
  return {logits.narrow(1, 0, given.weight.size(0)), targets, {}, given.transform};
}

}  // namespace

// Each chunk reads and writes the weight's whole float32 gradient, which favours large chunks. Once a chunk
// has as many tokens as there are features, that traffic is less than the traffic of its logits, and the
// half-precision logits of two chunks take as much memory as that gradient. Smaller chunks shorten the first
// gather, which nothing hides. But on a GPU, under 2048 tokens the GEMM for that gradient is bound by memory.
int64_t tokens_in_a_chunk(int64_t tokens, int64_t features, bool on_cpu) {
  constexpr int64_t kFewest = 256, kMost = 4096, kChunksWanted = 4;
  const int64_t efficient = on_cpu ? kFewest : 2048;
  return std::min(std::clamp(features, kFewest, kMost), std::max(tokens / kChunksWanted, efficient));
}

std::vector<at::Tensor> head_forward(const Head& given, bool detailed, const at::Tensor& upstream,
                                     at::IntArrayRef needs) {
  const Chunks chunks(given);
  check(given, chunks, upstream, needs);
  const Head head = padded(given);
  const bool differentiates = std::ranges::any_of(needs, std::identity());
  const std::vector<at::Tensor> targets = chunks.deal(head.targets), above = chunks.deal(upstream);
  Gradients gradients(head, chunks, needs);
  // The projection is constructed last, since its constructor starts a transfer.
  Projection projection(head, chunks, differentiates ? 2 : 1);

  std::vector<at::Tensor> statistics;
  std::optional<SharedSums> shared;
  Projection::Result last;
  for (int64_t chunk = 0; chunk <= chunks.count(); ++chunk) {
    const bool more = chunk < chunks.count();
    gradients.advance();
    const Projection::Result next = more ? projection.next() : Projection::Result{};
    const at::Tensor sums = more ? unpadded(given, next.logits, targets[chunk]).sums(detailed) : at::Tensor();
    if (shared) statistics.push_back(shared->finish());
    if (more) shared.emplace(head.tokens.transport.get(), sums);
    if (chunk > 0 && differentiates) {
      unpadded(given, last.logits, targets[chunk - 1])
          .gradient_into(last.logits, statistics.back(), above[chunk - 1]);
      gradients.add(last.x, last.logits);
    }
    last = next;
  }

  const at::Tensor all =
      statistics.empty()
          ? at::empty({0, cuda::kRowValues}, head.x.options().dtype(at::toOpMathType(head.x.scalar_type())))
          : chunks.collect(statistics);
  std::vector<at::Tensor> results = gradients.finish(given.weight.size(0));
  results.insert(results.begin(), all);
  return results;
}

std::vector<at::Tensor> head_backward(const Head& given, const at::Tensor& statistics,
                                      const at::Tensor& upstream, at::IntArrayRef needs) {
  const Chunks chunks(given);
  check(given, chunks, upstream, needs);
  const Head head = padded(given);
  const std::vector<at::Tensor> targets = chunks.deal(head.targets), above = chunks.deal(upstream),
                                rows = chunks.deal(statistics);
  Gradients gradients(head, chunks, needs);
  Projection projection(head, chunks, 1);
  for (int64_t chunk = 0; chunk < chunks.count(); ++chunk) {
    gradients.advance();
    const auto [x, logits] = projection.next();
    unpadded(given, logits, targets[chunk]).gradient_into(logits, rows[chunk], above[chunk]);
    gradients.add(x, logits);
  }
  return gradients.finish(given.weight.size(0));
}

at::Tensor scaled(const at::Tensor& gradient, const at::Tensor& factor, at::ScalarType dtype) {
  const at::Tensor result = allocate(gradient.sizes(), gradient.options().dtype(dtype));
  const at::Tensor wide = factor.to(at::toOpMathType(gradient.scalar_type())).reshape({1});
  const int64_t rows = gradient.size(0), step = gradient.is_cpu() ? kWidenedClasses : rows;
  for (int64_t first = 0; first < rows; first += step) {
    at::Tensor block = result.slice(0, first, first + step);
    at::mul_out(block, gradient.slice(0, first, first + step), wide);
  }
  return result;
}

}  // namespace fusedtp
