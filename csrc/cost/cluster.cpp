#include "cost/cluster.h"

#include <algorithm>

namespace fusedtp {

// The number of a line's ranks that share a node. If lines do not fit evenly into a node, some of them span
// two nodes. This describes those, since the other lines wait for them.
int64_t Cluster::on_one_host(Line line) const {
  if (line.ranks == 1 || ranks <= ranks_each || ranks_each % (line.stride * line.ranks) == 0)
    return line.ranks;
  return std::clamp<int64_t>(ranks_each / line.stride, 1, line.ranks - 1);
}

int64_t Cluster::hosts(Line line) const {
  return (line.ranks + on_one_host(line) - 1) / on_one_host(line);
}

int64_t Cluster::crossings(const Traffic& traffic) const {
  return traffic.relayed ? hosts(traffic.line) - 1 : traffic.line.ranks - on_one_host(traffic.line);
}

Machine Cluster::carrying(std::initializer_list<Traffic> mix) const {
  double elements = 0, to_all = 0, to_one = 0;
  for (const Traffic& traffic : mix) {
    if (traffic.line.ranks == 1) continue;
    elements += traffic.elements;
    to_all += traffic.elements / links.to_all(traffic.line.ranks, crossings(traffic));
    to_one += traffic.elements / links.to_one(traffic.line.ranks, crossings(traffic));
  }
  Machine result = machine;
  if (elements == 0) return result;
  result.bandwidth = elements / to_all;
  result.collectives = {};
  if (machine.pair_bandwidth) result.pair_bandwidth = elements / to_one;
  return result;
}

Cost Cluster::cost(double seconds, std::initializer_list<Traffic> mix) const {
  Cost result = {seconds};
  for (const Traffic& traffic : mix) {
    if (traffic.line.ranks == 1) continue;
    const double bytes = traffic.elements * element_size,
                 far = crossings(traffic) / (traffic.line.ranks - 1.0);
    result.sent_bytes += bytes;
    result.inside += bytes * (1 - far) / links.inside;
    result.between += bytes * far / links.between;
  }
  return result;
}

Cost Cluster::gather(Line line, double elements) const {
  if (line.ranks == 1) return {};
  const Traffic traffic = {line, elements * (line.ranks - 1) / line.ranks};
  Clock clock(carrying({traffic}), element_size);
  clock.handle(traffic.elements);
  clock.send(traffic.elements, line.ranks - 1);
  return cost(clock.seconds(), {traffic});
}

Cost Cluster::scatter(Line line, double elements) const {
  if (line.ranks == 1) return {};
  Clock clock(machine, element_size);
  clock.pass(elements * (line.ranks + 1) / line.ranks);
  return gather(line, elements) + Cost{clock.seconds()};
}

Cost Cluster::gemm(double batch, double m, double n, double k) const {
  Clock clock(machine, element_size);
  clock.gemm(batch, m, n, k);
  return {clock.seconds()};
}

Cost Cluster::overlap(const Cost& work, const Cost& transfers) const {
  Cost both = work + transfers;
  both.seconds = std::max({work.seconds + machine.share_of_nccl() * transfers.seconds, transfers.seconds,
                           both.inside, both.between});
  return both;
}

}  // namespace fusedtp
