#include "schedules/weight_gradients.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/accumulate.h>

#include <map>
#include <mutex>
#include <numeric>

#include "kernels/allocate.h"
#include "kernels/join.h"
#include "kernels/matmul.h"
#include "kernels/views.h"

namespace fusedtp {
namespace {

constexpr int64_t kTileRows = 128, kPartsOnCpu = 16;
// A cut counts as free if the two parts of the GEMM take at most this fraction longer than the whole, not
// counting the second launch.
constexpr double kMostLostByCut = 0.03;
// A transfer counts as hidden once GEMMs cover this fraction of its time.
constexpr double kEnough = 0.85;
constexpr size_t kCallsInLayer = 4;

c10::Stream current_stream(const at::Tensor& like) {
  return c10::impl::VirtualGuardImpl(like.device().type()).getStream(like.device());
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::weak_ptr<GradientQueue>> queues;
  int64_t made = 0;
} registry;

}  // namespace

WeightGradients::WeightGradients(std::vector<at::Tensor> grads, at::Tensor x, std::vector<int64_t> widths)
    : grads_(std::move(grads)), x_(std::move(x)), widths_(std::move(widths)), stream_(current_stream(x_)) {
  for (const at::Tensor& grad : grads_) versions_.push_back(version_of(grad) + version_of(x_));
}

bool WeightGradients::on_current_stream() const {
  return done() || current_stream(x_) == stream_;
}

double WeightGradients::seconds(const Machine& machine, int64_t rows) const {
  const at::IntArrayRef shape = x_.sizes();
  Clock clock(machine, x_.element_size());
  clock.gemm(1, rows, shape.back(), c10::multiply_integers(shape.begin(), shape.end() - 1));
  return clock.compute;
}

double WeightGradients::seconds_left(const Machine& machine) const {
  double total = 0;
  for (size_t i = next_; i < grads_.size(); ++i)
    total += seconds(machine, i == next_ ? rows_left() : grads_[i].size(-1));
  return total;
}

double WeightGradients::make_part(const Machine& machine, double wanted, double least_left, bool for_free) {
  const int64_t all = rows_left(), step = machine.multiprocessors ? kTileRows : all / kPartsOnCpu + 1;
  const double whole = seconds(machine, all);
  for (int64_t rows = step; rows < all && whole > kEnough * wanted + least_left; rows += step) {
    const double first = seconds(machine, rows), rest = seconds(machine, all - rows);
    if (rest < least_left) break;
    const bool costs = first + rest > (1 + kMostLostByCut) * whole + machine.launch;
    if (first < kEnough * wanted || (for_free && costs)) continue;
    make(rows);
    return first;
  }
  make(all);
  return whole;
}

// Computes the next `rows` rows of the current gradient, and drops each operand as soon as it is not needed.
void WeightGradients::make(int64_t rows) {
  at::Tensor& grad = grads_[next_];
  overwritten_ |= version_of(grad) + version_of(x_) != versions_[next_];
  if (made_rows_ == 0) results_.push_back(allocate({grad.size(-1), x_.size(-1)}, x_.options()));
  matmul_into(narrowed(results_.back(), 0, made_rows_, rows),
              narrowed(transposed(as_matrix(grad)), 0, made_rows_, rows), as_matrix(x_));
  made_rows_ += rows;
  if (rows_left() > 0) return;
  grad.reset();
  made_rows_ = 0;
  if (++next_ == grads_.size()) x_.reset();
}

std::vector<at::Tensor> WeightGradients::finish() {
  while (!done()) make(rows_left());
  TORCH_CHECK(
      !overwritten_,
      "fusedtp: a linear layer's input or its output's gradient was changed in place during backward, "
      "before the weight's gradient was made from it. A hook or a custom Function must return a new "
      "tensor instead.");
  if (widths_.empty()) return results_;
  std::vector<at::Tensor> parts;
  for (int64_t width : widths_)
    parts.push_back(allocate({width, results_[0].size(1)}, results_[0].options()));
  Copies copies;
  copies.split(results_[0], parts, 0);
  copies.run();
  return parts;
}

std::shared_ptr<GradientQueue> GradientQueue::create() {
  const auto queue = std::make_shared<GradientQueue>();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.queues, [](const auto& entry) { return entry.second.expired(); });
  registry.queues[queue->id_ = ++registry.made] = queue;
  return queue;
}

std::shared_ptr<GradientQueue> GradientQueue::find(int64_t id) {
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.queues.find(id);
  const auto queue = found == registry.queues.end() ? nullptr : found->second.lock();
  TORCH_CHECK(queue, "fusedtp: expected the weight gradients of a running backward pass, but that has ended");
  return queue;
}

double GradientQueue::begin(const Turn& turn) {
  while (std::ssize(account_) > turn.earlier) account_.pop_front();
  account_.push_back(0);
  return std::accumulate(account_.begin(), account_.end(), 0.0);
}

void GradientQueue::push(const Turn& turn, double typical_flops, WeightGradients gradients) {
  entries_.push_back({turn.key, turn.due, std::move(gradients)});
  account_.back() = typical_flops;
  latest_flops_.push_back(typical_flops);
  if (latest_flops_.size() > kCallsInLayer) latest_flops_.pop_front();
}

// Subtracts the work that covers a transfer from the account, and returns that work's seconds. If the link's
// rate is unknown, a transfer gets the mean work of the last few calls: a transformer layer's transfers all
// have one size, so each should get an equal share of the layer's gradients.
double GradientQueue::spend(const Cover& cover) {
  const double share = std::accumulate(latest_flops_.begin(), latest_flops_.end(), 0.0) /
                       std::max<size_t>(latest_flops_.size(), 1);
  const double seconds = cover.seconds.value_or(share / cover.machine.flops);
  double flops = seconds * cover.machine.flops;
  for (double& left : account_) {
    const double spent = std::clamp(flops, 0.0, left);
    left -= spent;
    flops -= spent;
  }
  return seconds;
}

void GradientQueue::fill(const Turn& turn, const Cover& cover, const std::function<void()>& halfway) {
  const Machine& machine = cover.machine;
  const double hidden = spend(cover);
  const auto is_due = [&](const Entry& entry) { return entry.due >= turn.position; };
  double left = hidden;
  if (halfway) {
    double due = 0, all = 0;
    for (const Entry& entry : entries_) {
      const double seconds = entry.gradients.seconds_left(machine);
      all += seconds;
      due += is_due(entry) ? seconds : 0;
    }
    const double half = std::clamp(hidden, due, all) / 2;
    make(machine, half, half, /*for_free=*/false);
    halfway();
    left /= 2;
  }
  for (Entry& entry : entries_) {
    WeightGradients& gradients = entry.gradients;
    while (is_due(entry) && !gradients.done() && gradients.on_current_stream())
      left -= gradients.make_part(machine, INFINITY, 0, /*for_free=*/true);
  }
  make(machine, left, hidden, /*for_free=*/true);
}

// Computes the oldest gradients for about `seconds`. `hidden` is the seconds of work that cover the whole
// transfer, which sets how much may be left uncovered and how small a remainder of a GEMM may be.
void GradientQueue::make(const Machine& machine, double seconds, double hidden, bool for_free) {
  double made = 0;
  for (Entry& entry : entries_) {
    WeightGradients& gradients = entry.gradients;
    while (seconds - made > (1 - kEnough) * hidden && !gradients.done() && gradients.on_current_stream())
      made += gradients.make_part(machine, seconds - made, std::min(seconds, hidden) / 2, for_free);
  }
}

std::vector<at::Tensor> GradientQueue::take(int64_t key) {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  TORCH_INTERNAL_ASSERT(found != entries_.end());
  WeightGradients gradients = std::move(found->gradients);
  entries_.erase(found);
  return gradients.finish();
}

}  // namespace fusedtp
