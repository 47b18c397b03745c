// Which ranks of a group share a host, and which rank relays data within a host, so that each byte crosses
// the network only once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace fusedtp {

class Hosts {
 public:
  Hosts() = default;
  // `names` has each rank's host. Hosts are numbered in the order of their first ranks.
  explicit Hosts(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      const size_t rank = host_.size(), first = std::find(names.begin(), names.end(), name) - names.begin();
      if (first == rank) members_.emplace_back();
      host_.push_back(first == rank ? members_.size() - 1 : host_[first]);
      place_.push_back(members_[host_[rank]].size());
      members_[host_[rank]].push_back(rank);
    }
  }

  // Each host's ranks, in order.
  const std::vector<std::vector<int64_t>>& members() const { return members_; }
  int64_t count() const { return std::max<int64_t>(members_.size(), 1); }
  // Whether there are several hosts, at least one of which has several ranks. Only then is data relayed.
  bool two_level() const { return members_.size() > 1 && members_.size() < host_.size(); }
  bool together(int64_t a, int64_t b) const { return count() == 1 || host_[a] == host_[b]; }

  // The rank on the host of `near` that sends to and receives from `rank` on behalf of that whole host. If
  // `near` and `rank` share a host, the result is `rank` itself.
  int64_t relay(int64_t rank, int64_t near) const {
    if (count() == 1) return rank;
    const std::vector<int64_t>& members = members_[host_[near]];
    return members[place_[rank] % members.size()];
  }

 private:
  std::vector<std::vector<int64_t>> members_;
  std::vector<size_t> host_, place_;  // for each rank: its host, and its index among that host's ranks
};

}  // namespace fusedtp
