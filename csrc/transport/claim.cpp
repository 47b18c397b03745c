#include "transport/claim.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <mutex>
#include <thread>

#include "transport/transport.h"

namespace fusedtp {
namespace {

constexpr const char* kRule =
    " Every rank must make a group's calls in one order, so the ranks may now be out of step: restart the "
    "job. Let the threads take turns in the same order on all ranks, or give each a group of its own. Grids "
    "on one mesh share their groups.";

struct Holder {
  std::string group;
  std::thread::id thread;
  // Whether another thread tried to claim the group while this one held it.
  bool disturbed = false;
};

struct Claims {
  std::mutex mutex;
  std::vector<Holder> holders;
  // The groups in which a thread was refused. They are not kept by name, since a later group may reuse a
  // name.
  std::vector<c10::weak_intrusive_ptr<c10d::ProcessGroup>> spoiled;

  auto holder_of(const std::string& group) { return std::ranges::find(holders, group, &Holder::group); }

  bool is_spoiled(const std::string& group) const {
    return std::ranges::any_of(
        spoiled, [&](const auto& each) { return each.lock() == c10d::resolve_process_group(group); });
  }
};

Claims& claims = *new Claims;  // never destroyed: a thread may still be in a call at exit

}  // namespace

Claim::Claim(c10::ArrayRef<std::string> groups) {
  const std::thread::id self = std::this_thread::get_id();
  const std::lock_guard lock(claims.mutex);
  for (const std::string& group : groups) {
    const auto holder = claims.holder_of(group);
    const bool held = holder != claims.holders.end();
    if (group.empty() || (held && holder->thread == self)) continue;
    TORCH_CHECK_WITH(DistError, !claims.is_spoiled(group), "fusedtp: two threads were in process group '",
                     group, "' at once, in an earlier call.", kRule);
    if (!held) continue;
    holder->disturbed = true;
    claims.spoiled.emplace_back(c10d::resolve_process_group(group));
    TORCH_CHECK_WITH(DistError, false, "fusedtp: expected one thread at a time in process group '", group,
                     "', got two threads: another is in a call on it.", kRule);
  }
  for (const std::string& group : groups) {
    if (group.empty() || claims.holder_of(group) != claims.holders.end()) continue;
    claims.holders.push_back({group, self});
    groups_.push_back(group);
  }
}

void Claim::finish() {
  TORCH_CHECK_WITH(DistError, release(),
                   "fusedtp: two threads were in a process group at once, so this call may have met another "
                   "call's data, and its result is dropped.",
                   kRule);
}

// Releases the groups. Returns false if another thread tried to claim one of them meanwhile.
bool Claim::release() {
  if (groups_.empty()) return true;
  const std::lock_guard lock(claims.mutex);
  bool alone = true;
  for (const std::string& group : groups_) {
    const auto holder = claims.holder_of(group);
    alone &= !holder->disturbed;
    claims.holders.erase(holder);
  }
  groups_.clear();
  if (!alone) Transport::mark_broken();
  return alone;
}

}  // namespace fusedtp
