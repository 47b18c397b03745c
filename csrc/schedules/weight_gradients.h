// Deferred weight gradients. Nothing in a backward pass depends on a weight gradient, so its GEMM can wait in
// a queue, and run during a transfer of an earlier layer, which backward reaches later. See
// deferral.h for the autograd side.
#pragma once

#include <ATen/ATen.h>

#include <deque>
#include <memory>

#include "cost/machine.h"

namespace fusedtp {

// How much GEMM work would cover a transfer, that is, run for as long as it does. Equal on all ranks.
struct Cover {
  Machine machine = {1, 0, 0, 0, 0};
  // The time that those GEMMs would take with no transfer beside them, or nullopt if the link's rate is
  // unknown.
  std::optional<double> seconds = 0;
};

// The weight gradients of one linear call: grad^T @ x for each weight, computed a block of rows at a time.
class WeightGradients {
 public:
  // If `widths` is given, `grads` is a single tensor: the gradients of outputs of those widths, concatenated
  // along the features.
  WeightGradients(std::vector<at::Tensor> grads, at::Tensor x, std::vector<int64_t> widths = {});

  bool done() const { return next_ == grads_.size(); }
  // Whether the current stream is the one that made the operands.
  bool on_current_stream() const;
  double seconds_left(const Machine& machine) const;
  // Computes the next rows of one gradient for about `wanted` seconds, and returns their predicted time. The
  // GEMM is cut short only if at least `least_left` seconds of it would remain, and with `for_free` only at a
  // row where the cut adds no wave.
  double make_part(const Machine& machine, double wanted, double least_left, bool for_free);
  // Computes what is left, and returns a gradient for each weight.
  std::vector<at::Tensor> finish();

 private:
  double seconds(const Machine& machine, int64_t rows) const;
  int64_t rows_left() const { return grads_[next_].size(-1) - made_rows_; }
  void make(int64_t rows);

  std::vector<at::Tensor> grads_, results_;
  at::Tensor x_;
  std::vector<int64_t> widths_, versions_;
  c10::Stream stream_;
  size_t next_ = 0;
  int64_t made_rows_ = 0;
  bool overwritten_ = false;
};

// Where a linear call stands in its backward pass. The defaults describe a call that defers nothing.
struct Turn {
  int64_t key = 0;       // identifies the call within the pass
  int64_t position = 0;  // the call's autograd sequence number, which falls as the pass goes on
  int64_t due = 0;       // autograd takes the weight gradients right after the call at this position
  int64_t earlier = 0;   // at most this many earlier calls still have gradients in the queue

  bool defers() const { return due != position; }
};

// The deferred weight gradients of one process group in one backward pass, oldest first.
//
// The queue's contents can differ between ranks, since ranks may have weights of different sizes, and
// autograd may take a gradient early on one rank. So the queue also keeps an account of the waiting work, in
// the FLOPs of a typical rank, which is equal on all ranks. Only that account may affect the choice of a
// schedule.
class GradientQueue {
 public:
  // Makes a queue that operators can find by its id, for as long as the caller keeps the pointer.
  static std::shared_ptr<GradientQueue> create();
  static std::shared_ptr<GradientQueue> find(int64_t id);
  int64_t id() const { return id_; }

  // Adds a call to the account. Returns the FLOPs that are still waiting from earlier calls.
  double begin(const Turn& turn);
  void push(const Turn& turn, double typical_flops, WeightGradients gradients);
  // Computes gradients while a transfer of this call runs: all that are due, and then more for as long as
  // `cover` says that the transfer lasts. If the transfer has a second round, `halfway` starts it, and is
  // called in the middle of that work.
  void fill(const Turn& turn, const Cover& cover, const std::function<void()>& halfway = {});
  // Finishes the gradients of the call with this key, removes them from the queue and returns them.
  std::vector<at::Tensor> take(int64_t key);

 private:
  struct Entry {
    int64_t key, due;
    WeightGradients gradients;
  };

  double spend(const Cover& cover);
  void make(const Machine& machine, double seconds, double hidden, bool for_free);

  int64_t id_ = 0;
  std::deque<Entry> entries_;
  std::deque<double> account_;       // for each recent call, the FLOPs that are still waiting
  std::deque<double> latest_flops_;  // the total FLOPs of each of the last few calls
};

}  // namespace fusedtp
