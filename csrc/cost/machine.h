// The rates of one rank and its links, and a Clock that simulates work at those rates.
#pragma once

#include <cstdint>

#include "cost/nccl_fits.h"

namespace fusedtp {

struct Machine {
  double flops;         // FLOPs a second in a large GEMM
  double bandwidth;     // bytes a second out of one rank, to all of its peers at once; 0 if unknown
  double latency;       // seconds that a window takes, however small
  double launch;        // seconds that each kernel call costs
  double idle_rows;     // a GEMM's overhead, as extra rows; unused if `multiprocessors` is set
  double handling = 0;  // seconds that each byte sent takes away from the GEMMs
  // A GEMM's extra seconds for each byte of activations. Unused if `multiprocessors` is set.
  double streaming = 0;

  // The fields below are for GPUs. Each is 0 where it does not apply.
  double pair_bandwidth = 0;         // bytes a second to one peer, which gets only some of NCCL's channels
  double memory = 0;                 // bytes a second that a copy or a sum reads and writes
  int64_t multiprocessors = 0;       // a GEMM takes whole waves of this many tiles
  int64_t nccl_multiprocessors = 0;  // the multiprocessors that NCCL takes from a GEMM during a transfer
  double host = 0;                   // the host's seconds to issue a window, or on copy engines one copy
  // Whether the link is peer memory. A window then pays `latency` once for each peer, and a wait is a kernel.
  bool copy_engines = false;
  // The times of NCCL's collectives. One without a fit is timed by `latency` and `bandwidth`.
  Fits collectives = {};
  bool ordered_sums = false;  // sums must use our kernel, not NCCL's reduce-scatter or all-reduce
  bool guessed = false;       // the card or the link is unknown, so the search picks the whole form

  double share_of_nccl() const {
    return multiprocessors ? std::min(1.0 * nccl_multiprocessors / multiprocessors, 1.0) : 0;
  }
  // A copy of this machine whose transfers take no time.
  Machine with_instant_links() const;
};

// Bytes a second out of one rank, within its node and to other nodes.
struct Links {
  double inside, between;

  // The rate of one of `ranks` ranks to all of its peers at once, if the data for `crossings` of those peers
  // goes over its network link.
  double to_all(int64_t ranks, int64_t crossings) const;
  // The rate of such a rank to a single peer, over NCCL.
  double to_one(int64_t ranks, int64_t crossings) const;
};

// Simulates one rank. `compute`, `link` and `host` are the times at which its processor, its link and, for a
// GPU, its host thread are next free. The methods add work, and move those times forward.
class Clock {
 public:
  Clock(const Machine& machine, int64_t element_size) : machine_(machine), element_size_(element_size) {}

  // `batch` products of [m, k] and [k, n]. With `adds`, the result is read too.
  void gemm(double batch, double m, double n, double k, bool adds = false);
  // The seconds that a multiprocessor takes for one tile of a GEMM.
  double tile(double rows, double columns, double k) const;
  // Adds GEMMs of any shapes that would take `seconds` with no transfer beside them.
  void work(double seconds);
  // A kernel that reads and writes this many elements in all.
  void pass(double elements);
  // Queues a window whose elements go to `peers` ranks in equal shares. Returns the time at which it arrives.
  double send(double elements, int64_t peers);
  // Queues one of NCCL's collectives among `ranks` ranks, in which each sends `elements`. Returns the time at
  // which it ends.
  double send(Collective kind, double elements, int64_t ranks);
  // Charges the compute time that sending these elements costs: on a CPU, the cores that multiply also copy.
  void handle(double elements) { compute += elements * element_size_ * machine_.handling; }
  void wait(double until) { compute = compute < until ? until : compute; }
  void wait_kernel() { compute += machine_.copy_engines ? machine_.launch : 0; }
  // Makes the next window wait for all that has been computed so far.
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
