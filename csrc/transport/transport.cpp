// Finds or makes the transport of a process group.
#include "transport/transport.h"

#include <unistd.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <fstream>
#include <map>
#include <mutex>

#include "kernels/allocate.h"
#include "transport/c10d_transport.h"
#include "transport/peer_transport.h"

namespace fusedtp {
namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

std::string digest(const std::string& text) {
  const size_t hash = std::hash<std::string>()(text);
  return {reinterpret_cast<const char*>(&hash), sizeof(hash)};
}

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value && *value ? value : otherwise;
}

std::string host_identity(int64_t rank) {
  // FUSEDTP_MULTI_HOST=n treats every n consecutive ranks as a separate host.
  const int64_t ranks_each = std::atoi(setting("FUSEDTP_MULTI_HOST", "0").c_str());
  if (ranks_each > 0) return c10::str(rank / ranks_each);
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return c10::str(name, "/", boot);
}

// Checks `device` against the device that the group is bound to, since NCCL serves a group on one device
// only. A device without an index is taken to mean the bound one.
c10::Device device_for(const Group& group, c10::Device device) {
  const std::optional<c10::Device> bound = group->getBoundDeviceId();
  if (!bound || bound->type() != device.type()) return device;
  TORCH_CHECK_VALUE(!device.has_index() || device == *bound,
                    "fusedtp: expected tensors on the group's device ", *bound, ", got ", device);
  return *bound;
}

std::shared_ptr<Transport> make_transport(const std::string& name, const Group& group, c10::Device device) {
  auto c10d = make_c10d_transport(group, device);
  // The first transfer on a group must be a collective, since it may have to create the NCCL communicator,
  // which needs every rank.
  c10d->facts().hosts = Hosts(c10d->share(digest(host_identity(group->getRank())), device));
  const bool one_host = c10d->hosts().count() == 1;

  const std::vector<std::string> choices = {"auto", "c10d", "peer"};
  const std::string& choice = choices[c10d->agree_on_setting("FUSEDTP_TRANSPORT", choices, device)];
  if (choice == "peer") {
    TORCH_CHECK_VALUE(one_host,
                      "fusedtp: FUSEDTP_TRANSPORT=peer needs ranks that can share memory, but this group "
                      "spans more than one host");
    return make_peer_transport(c10d, name, device);
  }
  if (choice == "c10d" || !one_host) return c10d;
  // GPUs stay on NCCL, except for operations that `tune` found faster on peer memory.
  if (!device.is_cpu()) {
    c10d->peer_on_demand = peer_on_demand(*c10d, name, device);
    return c10d;
  }
  try {
    return make_peer_transport(c10d, name, device);
  } catch (const PeerMemoryUnavailable& error) {
    TORCH_WARN(error.what_without_backtrace(), " Using ", c10d->facts().name, ", which is slower.");
    return c10d;
  }
}

}  // namespace

at::Tensor Exchange::receive_buffer(int64_t, at::IntArrayRef shape, const at::TensorOptions& options) {
  return allocate(shape, options);
}

std::unique_ptr<Exchange> Transport::open(int64_t pair_bytes) {
  TORCH_CHECK_WITH(DistError, failures_ == failures_before_,
                   "fusedtp: an earlier operation failed with transfers in flight, so the "
                   "ranks are out of step. Restart the job from a checkpoint.");
  return open_exchange(pair_bytes);
}

std::vector<std::string> Transport::share(const std::string& record, c10::Device device) {
  std::vector<std::string> records(size(), record);
  if (size() == 1) return records;
  const c10::DeviceGuard guard(device);
  const int64_t length = std::ssize(record);
  const at::Tensor mine = at::from_blob(const_cast<char*>(record.data()), {length}, at::kByte).to(device);
  const at::Tensor all = at::empty({size(), length}, mine.options());
  const auto exchange = open(length);
  exchange->post(all_gather_window(*this, mine, all));
  exchange->finish();

  const at::Tensor on_host = all.cpu();
  for (int64_t step = 1; step < size(); ++step) {
    records[neighbour(step)].assign(
        static_cast<const char*>(on_host.const_data_ptr()) + neighbour(step) * length, length);
  }
  return records;
}

size_t Transport::agree_on_setting(const char* name, const std::vector<std::string>& values,
                                   c10::Device device) {
  std::string mine = setting(name, values[0].c_str());
  mine.resize(32);
  const std::vector<std::string> all = share(mine, device);
  const auto other = std::find_if(all.begin(), all.end(), [&](const auto& value) { return value != all[0]; });
  TORCH_CHECK_VALUE(other == all.end(), "fusedtp: ranks disagree on ", name, ": ", all[0].c_str(),
                    " on rank 0; ", other->c_str(), " on rank ", other - all.begin());
  const auto found = std::find(values.begin(), values.end(), mine.c_str());
  TORCH_CHECK_VALUE(found != values.end(), "fusedtp: expected ", name, " to be ",
                    c10::Join(", ", std::vector(values.begin(), values.end() - 1)), " or ", values.back(),
                    ", got '", mine.c_str(), "'");
  return found - values.begin();
}

std::shared_ptr<Transport> transport_for(const std::string& name, c10::Device device) {
  struct Entry {
    // The weak pointer keeps the address in this entry's key from being reused by another group.
    c10::weak_intrusive_ptr<c10d::ProcessGroup> group;
    std::shared_ptr<Transport> transport;
  };
  // Never destroyed: at exit the backends and the CUDA runtime may be gone before it.
  static auto& entries = *new std::map<std::pair<const void*, c10::DeviceType>, Entry>;
  static std::mutex mutex;

  // Names are reused after a group is destroyed, so they are resolved on every call.
  const Group group = c10d::resolve_process_group(name);
  device = device_for(group, device);
  const std::pair<const void*, c10::DeviceType> key = {group.get(), device.type()};
  {
    const std::lock_guard lock(mutex);
    if (const auto found = entries.find(key); found != entries.end()) return found->second.transport;
    std::erase_if(entries, [](const auto& entry) { return entry.second.group.expired(); });
  }
  auto transport = make_transport(name, group, device);  // collective, so outside the lock
  const std::lock_guard lock(mutex);
  entries.emplace(key, Entry{c10::weak_intrusive_ptr<c10d::ProcessGroup>(group), transport});
  return transport;
}

bool travels_in_runs(const at::Tensor& data) {
  constexpr int64_t kMinRunBytes = 128 << 10, kMaxRuns = 16;
  const int64_t count = data.dim() == 3 ? data.size(0) : 1;
  return count > 1 && count <= kMaxRuns && static_cast<int64_t>(data.nbytes()) / count >= kMinRunBytes;
}

Window all_gather_window(const Transport& transport, const at::Tensor& own, const at::Tensor& whole) {
  Window window = {{}, {}, Window::Pattern::kAllGather, whole};
  for (int64_t step = 1; step < transport.size(); ++step) {
    const int64_t from = transport.neighbour(-step);
    window.sends.push_back({transport.neighbour(step), own});
    // A backend's own all-gather needs only `whole`, and making a view for each peer costs host time.
    if (!transport.facts().collectives) window.receives.push_back({from, whole.select(0, from)});
  }
  return window;
}

void pack(std::vector<Message>& sends) {
  at::Tensor source, packed;
  for (Message& message : sends) {
    if (!message.data.is_same(source)) packed = (source = message.data).contiguous();
    message.data = packed;
  }
}

std::atomic<int64_t>& bytes_sent() {
  static std::atomic<int64_t> count = 0;
  return count;
}

}  // namespace fusedtp
