// A model of a cluster of identical nodes, and of what a transfer along one axis of a grid costs on it.
#pragma once

#include <initializer_list>

#include "cost/machine.h"

namespace fusedtp {

// A line is the group along one axis of a grid: `ranks` ranks whose numbers are `stride` apart.
struct Line {
  int64_t ranks = 1, stride = 1;
};

// The cost of some work on one rank: its seconds from start to end, the seconds for which it keeps the links
// `inside` a node and `between` nodes busy, and the bytes that it sends.
struct Cost {
  double seconds = 0, inside = 0, between = 0, sent_bytes = 0;

  Cost operator+(const Cost& next) const {
    return {seconds + next.seconds, inside + next.inside, between + next.between,
            sent_bytes + next.sent_bytes};
  }
  Cost operator*(double times) const {
    return {seconds * times, inside * times, between * times, sent_bytes * times};
  }
};

// The elements that one rank sends along a line. With `relayed`, data for several ranks of another node
// crosses the network only once: see Hosts.
struct Traffic {
  Line line;
  double elements;
  bool relayed = true;
};

struct Cluster {
  Machine machine;  // the rates of one rank; carrying() replaces its link rates
  Links links;
  int64_t ranks, ranks_each;  // the ranks in the job, and on each node
  int64_t element_size;

  int64_t hosts(Line line) const;
  bool two_level(Line line) const { return 1 < hosts(line) && hosts(line) < line.ranks; }
  // Returns `machine` with the link rates of these transfers, averaged over their elements. A transfer
  // between hosts has another rate than one inside a host.
  Machine carrying(std::initializer_list<Traffic> mix) const;
  // The Cost of work that takes `seconds` and sends this mix of traffic.
  Cost cost(double seconds, std::initializer_list<Traffic> mix) const;

  // An all-gather and a reduce-scatter that overlap with nothing. `elements` counts the whole tensor.
  Cost gather(Line line, double elements) const;
  Cost scatter(Line line, double elements) const;
  // `batch` products of [m, k] and [k, n].
  Cost gemm(double batch, double m, double n, double k) const;
  // The cost of running `transfers` on a stream of their own, concurrently with `work`, and on the same
  // links.
  Cost overlap(const Cost& work, const Cost& transfers) const;

 private:
  int64_t on_one_host(Line line) const;
  int64_t crossings(const Traffic& traffic) const;
};

}  // namespace fusedtp
