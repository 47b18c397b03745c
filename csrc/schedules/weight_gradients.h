// Weight gradients that wait to be made while a transfer is under way. Nothing in a backward pass needs them,
// so they can hide the transfers of the layers before their own.
#pragma once

#include <ATen/ATen.h>

#include <deque>
#include <memory>

#include "cost/machine.h"

namespace fusedtp {

// The other work that a transfer leaves time for. Equal on all ranks.
struct Cover {
  Machine machine = {1, 0, 0, 0, 0};
  std::optional<double> seconds = 0;  // of GEMMs on their own; none if the link's rate is unknown
};

// grad^T @ x for each weight of one linear call, made part by part.
class WeightGradients {
 public:
  // With `widths`, `grads` is one tensor that joins the gradients of outputs so wide.
  WeightGradients(std::vector<at::Tensor> grads, at::Tensor x, std::vector<int64_t> widths = {});

  bool done() const { return next_ == grads_.size(); }
  // Whether the current stream is the one that made the operands.
  bool on_current_stream() const;
  double seconds_left(const Machine& machine) const;
  // Makes a part that lasts about `wanted`, and returns its seconds. A GEMM is cut only if `least_left`
  // seconds of it remain, and with `for_free` only where that adds no wave.
  double make_part(const Machine& machine, double wanted, double least_left, bool for_free);
  // Makes the rest, and returns a gradient for each weight.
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

// A linear call's place in its backward pass. The default is that of a call on its own.
struct Turn {
  int64_t key = 0;       // no other call in the pass has it
  int64_t position = 0;  // it falls as the pass goes on
  int64_t due = 0;       // the weight gradients are taken right after the call at this position
  int64_t earlier = 0;   // the gradients of at most this many of the queue's earlier calls are still waiting

  bool defers() const { return due != position; }
};

// The waiting gradients of one group in one backward pass, oldest first.
//
// Ranks may have weights of different sizes, and autograd may take a gradient early on one of them. So the
// queue also keeps an account that is equal on all ranks, in the FLOPs of a typical one. Only that account
// may steer a schedule.
class GradientQueue {
 public:
  // A queue that the operators can find by its id, for as long as the caller keeps it.
  static std::shared_ptr<GradientQueue> create();
  static std::shared_ptr<GradientQueue> find(int64_t id);
  int64_t id() const { return id_; }

  // Opens a call's account. Returns the FLOPs of the earlier calls that are still waiting.
  double begin(const Turn& turn);
  void push(const Turn& turn, double typical_flops, WeightGradients gradients);
  // Makes gradients under a transfer of the call: those that are due, and more if the transfer lasts.
  // `halfway` starts its second round, if it has one.
  void fill(const Turn& turn, const Cover& cover, const std::function<void()>& halfway = {});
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
  std::deque<double> account_;       // the FLOPs that are left of each recent call
  std::deque<double> latest_flops_;  // those that the last few calls had in all
};

}  // namespace fusedtp
