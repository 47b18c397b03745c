// Nodes of like ranks, and what a transfer along one axis of their numbering costs.
#pragma once

#include <initializer_list>

#include "cost/machine.h"

namespace fusedtp {

// Ranks that are `stride` apart.
struct Line {
  int64_t ranks = 1, stride = 1;
};

// Some work's seconds from start to end, those for which it keeps each kind of link busy, and its traffic.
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

// The elements that a rank sends along a line. With `relayed`, each crosses the network once: see Hosts.
struct Traffic {
  Line line;
  double elements;
  bool relayed = true;
};

struct Cluster {
  Machine machine;  // its links are replaced for each line
  Links links;
  int64_t ranks, ranks_each;  // in the job, and on a node
  int64_t element_size;

  int64_t hosts(Line line) const;
  bool two_level(Line line) const { return 1 < hosts(line) && hosts(line) < line.ranks; }
  // The machine whose one link is as fast as this mix.
  Machine carrying(std::initializer_list<Traffic> mix) const;
  // Of work that takes `seconds` and sends this.
  Cost cost(double seconds, std::initializer_list<Traffic> mix) const;

  // Collectives with nothing to hide under, on a tensor of this many elements in all.
  Cost gather(Line line, double elements) const;
  Cost scatter(Line line, double elements) const;
  // `batch` products of [m, k] and [k, n].
  Cost gemm(double batch, double m, double n, double k) const;
  // Transfers that run on a stream of their own beside other work, and share its links.
  Cost overlap(const Cost& work, const Cost& transfers) const;

 private:
  int64_t on_one_host(Line line) const;
  int64_t crossings(const Traffic& traffic) const;
};

}  // namespace fusedtp
