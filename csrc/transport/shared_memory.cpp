// Peer memory on CPUs. Each rank's buffer is a file in /dev/shm that never has a name, so it vanishes with
// the last process that maps it, however that process ends. Peers open the file through /proc, which only
// processes of the same user may do.
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "transport/peer_memory.h"
#include "transport/shared_flag.h"

namespace fusedtp::peer {
namespace {

class Descriptor {
 public:
  explicit Descriptor(int value) : value_(value) {}
  Descriptor(Descriptor&& other) noexcept : value_(std::exchange(other.value_, -1)) {}
  ~Descriptor() {
    if (value_ >= 0) close(value_);
  }
  int get() const { return value_; }

 private:
  int value_;
};

struct Address {
  int64_t process, descriptor;
  // These identify the file, since in another PID namespace the two numbers above would lead to some other
  // file.
  uint64_t device, inode;
};

// Maps the file as a tensor of bytes. On failure, returns an undefined tensor and leaves errno set.
at::Tensor map(const Descriptor& file, int64_t bytes) {
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (base == MAP_FAILED) return {};
  madvise(base, bytes, MADV_DONTFORK);  // so that a data loader's forked worker does not keep the file alive
  return at::from_blob(base, {bytes}, [bytes](void* mapped) { munmap(mapped, bytes); }, at::kByte);
}

class SharedMemory final : public Memory {
 public:
  SharedMemory(Transport& setup, int64_t bytes) : rank_(setup.rank()) {
    const Descriptor own(open("/dev/shm", O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
    // Reserving the pages now turns a full /dev/shm into an error here, instead of a SIGBUS later.
    int error = own.get() < 0 ? errno : EINTR;
    while (error == EINTR) error = posix_fallocate(own.get(), 0, bytes);
    agree_on_success(setup,
                     error
                         ? c10::str("too little shared memory: ", (bytes >> 20) + 1, " MiB more for each of ",
                                    setup.size(), " ranks could not be had in /dev/shm (",
                                    std::strerror(error), "). Enlarge it (Docker: --shm-size)")
                         : "",
                     at::kCPU);

    struct stat status = {};
    fstat(own.get(), &status);
    const Address mine = {getpid(), own.get(), status.st_dev, status.st_ino};
    std::string problem;
    for (const std::string& record : setup.share({reinterpret_cast<const char*>(&mine), sizeof(mine)})) {
      Address theirs;
      std::memcpy(&theirs, record.data(), sizeof(theirs));
      const std::string path = c10::str("/proc/", theirs.process, "/fd/", theirs.descriptor);
      errno = ENOENT;
      const bool found =
          stat(path.c_str(), &status) == 0 && status.st_dev == theirs.device && status.st_ino == theirs.inode;
      segments_.push_back(found ? map(Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC)), bytes)
                                : at::Tensor());
      if (!segments_.back().defined()) {
        problem = c10::str("cannot map a peer's shared memory (", std::strerror(errno),
                           "). Ranks need one user and one PID namespace");
      }
      processes_.emplace_back(static_cast<int>(syscall(SYS_pidfd_open, theirs.process, 0)));
    }
    // This is a barrier too, so no rank closes its file before all ranks have opened it.
    agree_on_success(setup, problem, at::kCPU);
  }

  const at::Tensor& bytes(int64_t rank) const override { return segments_[rank]; }

  Join beside(int64_t, const std::function<void()>& work) override {
    work();
    return {};
  }

  void raise(Flag flag, const std::vector<Signal>& signals) override {
    for (const auto& [peer, value] : signals) flag_in(peer, flag, rank_).raise(value);
  }

  void await(Flag kind, const std::vector<Signal>& signals) override {
    for (const auto& [peer, value] : signals) await(peer, kind, value);
  }

 private:
  void await(int64_t peer, Flag kind, uint32_t value) {
    SharedFlag& flag = flag_in(rank_, kind, peer);
    flag.await(value, [&](auto waited) {
      pollfd process = {processes_[peer].get(), POLLIN,
                        0};  // without pidfd, only the timeout notices a dead peer
      const bool exited = poll(&process, 1, 0) > 0;
      TORCH_CHECK_WITH(DistError, !exited || flag.has(value), "fusedtp: rank ", peer,
                       " of the group has exited");
      TORCH_CHECK_WITH(DistError, waited < timeout, "fusedtp: timed out after ", timeout.count(),
                       " ms waiting for rank ", peer, " of the group");
    });
  }

  SharedFlag& flag_in(int64_t owner, Flag flag, int64_t writer) const {
    return *reinterpret_cast<SharedFlag*>(static_cast<char*>(segments_[owner].mutable_data_ptr()) +
                                          flag_offset(flag, writer));
  }

  int64_t rank_;
  std::vector<at::Tensor> segments_;
  std::vector<Descriptor> processes_;
};

}  // namespace

std::unique_ptr<Memory> make_shared_memory(Transport& setup, int64_t bytes) {
  return std::make_unique<SharedMemory>(setup, bytes);
}

}  // namespace fusedtp::peer
