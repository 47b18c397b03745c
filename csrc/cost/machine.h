// The rates of a rank and of its links, and a clock that runs at them.
#pragma once

#include <cstdint>

#include "cost/nccl_fits.h"

namespace fusedtp {

struct Machine {
  double flops;         // a second, in a large GEMM
  double bandwidth;     // bytes a second out of one rank, to all of its peers at once; 0 if unknown
  double latency;       // seconds that a window takes, however small
  double launch;        // seconds that each kernel call costs
  double idle_rows;     // the rows' worth of work that a GEMM loses, unless it is counted in waves
  double handling = 0;  // seconds that each byte sent takes away from the GEMMs
  double streaming =
      0;  // seconds that a GEMM takes for each byte of activations, unless it is counted in waves

  // For GPUs. Each is 0 where it does not apply.
  double pair_bandwidth = 0;         // to one peer alone, to which NCCL gives a part of its channels
  double memory = 0;                 // bytes a second that a copy or a sum reads and writes
  int64_t multiprocessors = 0;       // a GEMM takes whole waves of this many tiles
  int64_t nccl_multiprocessors = 0;  // those that a GEMM goes without while a transfer runs
  double host = 0;            // seconds that the host takes for a window, or on copy engines for a copy
  bool copy_engines = false;  // a window has the latency for each peer, and a wait for it is a kernel
  Fits collectives = {};      // NCCL's; one that is unknown takes `latency` and `bandwidth`
  bool ordered_sums = false;  // NCCL, if it is the link, may not add up a sum itself
  bool guessed = false;       // the card or the link is unknown, so nothing is cut into pieces

  double share_of_nccl() const {
    return multiprocessors ? std::min(1.0 * nccl_multiprocessors / multiprocessors, 1.0) : 0;
  }
  // The same on links that take no time.
  Machine with_instant_links() const;
};

// Bytes a second out of one rank, within its node and to other nodes.
struct Links {
  double inside, between;

  // For one of `ranks`, when this many of the others' shards come over its own network link.
  double to_all(int64_t ranks, int64_t crossings) const;
  // The same to one peer, over NCCL.
  double to_one(int64_t ranks, int64_t crossings) const;
};

// The resources of a rank, and when each is next free: its compute, its link, and on a GPU its host.
class Clock {
 public:
  Clock(const Machine& machine, int64_t element_size) : machine_(machine), element_size_(element_size) {}

  // `batch` products of [m, k] and [k, n]. With `adds`, the result is read too.
  void gemm(double batch, double m, double n, double k, bool adds = false);
  // The seconds that a multiprocessor takes for one tile of a GEMM.
  double tile(double rows, double columns, double k) const;
  // GEMMs of any shapes, which take so long on their own.
  void work(double seconds);
  // A kernel that reads and writes this many elements in all.
  void pass(double elements);
  // Queues a window whose elements go to `peers` ranks in equal shares. Returns when it lands.
  double send(double elements, int64_t peers);
  // The same for one of NCCL's collectives among `ranks`, in which a rank sends these elements.
  double send(Collective kind, double elements, int64_t ranks);
  // On a CPU, the cores that multiply also copy.
  void handle(double elements) { compute += elements * element_size_ * machine_.handling; }
  void wait(double until) { compute = compute < until ? until : compute; }
  void wait_kernel() { compute += machine_.copy_engines ? machine_.launch : 0; }
  // The next window needs what has been computed so far.
  void hand_over() { link = link < compute ? compute : link; }
  double seconds() const { return std::max({compute, link, host}); }

  const Machine& machine() const { return machine_; }

  double compute = 0, link = 0, host = 0;

 private:
  void launch();

  Machine machine_;
  double element_size_;
};

}  // namespace fusedtp
