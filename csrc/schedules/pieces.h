// Chooses an operation's form and its number of pieces (see pipelining.h). The caller's `pieces` and
// FUSEDTP_FORM come first, then a choice that `tune` stored, and then the cost model. On GPUs, this also
// chooses between NCCL and peer memory for a 1D operation. Each choice is made once and cached.
//
// A team is all the ranks that must make the same choice: the group of a 1D operation, or the whole grid. It
// is identified by its Transport. Every rank of a team uses rank 0's tuning, so all choose alike.
#pragma once

#include "cost/tuning.h"
#include "schedules/weight_gradients.h"

namespace fusedtp {

// Replaces the team's tuning, and makes the team ignore FUSEDTP_FORM. Every rank must call this with the same
// tuning.
void use_tuning(const std::shared_ptr<Transport>& team, c10::Device device, Tuning tuning);
// The latest choice that this thread made, and the name of the transport that was chosen with it.
std::optional<Choice>& last_choice();
std::string& last_transport();

// Everything that was chosen about how to run one operation.
struct Decision {
  Pipelining how;
  Cover cover = {};
  int64_t carve_out = 0;  // see CarveOut
  // These two may differ between ranks, since they do not change what is sent.
  Joins joins = Joins::kNone;
  int64_t tile_columns = 0;
  // If set, the operation runs on this transport of the same ranks instead of on the team's own.
  std::shared_ptr<Transport> transport = {};
  // If set, run the operation with this decision first, and drop the result. It is the NCCL schedule that
  // replaces the peer-memory one during CUDA graph capture. Neither NCCL nor cuBLAS may set anything up
  // during capture, so that schedule must have run before.
  std::shared_ptr<Decision> warm_up = {};
};

// The caller's inputs to the choice of a schedule.
struct Pieces {
  static constexpr int64_t kAutomatic = -1;
  static constexpr int64_t kMost = 64;

  int64_t count = kAutomatic;  // the pieces in each shard; 0 means no pipelining
  // A typical rank's input and output features, which are the same numbers on every rank. They are 0 if the
  // ranks have not agreed on them.
  int64_t in_features = 0, out_features = 0;
  // The transport over all the ranks that must make the same choice.
  std::shared_ptr<Transport> team;

  bool automatic() const { return count == kAutomatic; }
  Pieces reversed() const { return {count, out_features, in_features, team}; }
  // Chooses the schedule for `work`, which has this rank's own features and widths, and whose fields about
  // hosts are filled in here. `first` and `second` are the transports that the operation uses, and may be the
  // same. `like` gives the device and the dtype.
  Decision choose(const Workload& work, Transport& first, Transport& second, const at::Tensor& like) const;
};

}  // namespace fusedtp
