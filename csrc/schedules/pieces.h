// Settles an operation's form and pieces: the caller's word and FUSEDTP_FORM, else a tuned choice, else the
// cost model's. On GPUs, it also settles whether a 1D operation takes NCCL or peer memory. Every rank of a
// team works from rank 0's tuning, so all choose alike. Each choice is made once.
#pragma once

#include "cost/tuning.h"
#include "schedules/weight_gradients.h"

namespace fusedtp {

// Replaces a team's tuning on this rank, and lifts FUSEDTP_FORM. All ranks call this, with the same.
void use_tuning(const std::shared_ptr<Transport>& team, c10::Device device, Tuning tuning);
// This thread's latest choice, and the name of the transport that it is for.
std::optional<Choice>& last_choice();
std::string& last_transport();

struct Decision {
  Pipelining how;
  Cover cover = {};
  int64_t carve_out = 0;  // see CarveOut
  // These two are this rank's own affair.
  Joins joins = Joins::kNone;
  int64_t tile_columns = 0;
  // Another transport of the team, to be used instead.
  std::shared_ptr<Transport> transport = {};
  // If set, carry this out first, and drop its result. It is what will stand in during graph capture, where
  // neither NCCL nor cuBLAS may set anything up.
  std::shared_ptr<Decision> warm_up = {};
};

// What the caller knows about the choice.
struct Pieces {
  static constexpr int64_t kAutomatic = -1;
  static constexpr int64_t kMost = 64;

  int64_t count = kAutomatic;  // 0 means no pipelining
  // A typical rank's input and output features, where the ranks have agreed on them; otherwise 0.
  int64_t in_features = 0, out_features = 0;
  // All the ranks that must choose alike.
  std::shared_ptr<Transport> team;

  bool automatic() const { return count == kAutomatic; }
  Pieces reversed() const { return {count, out_features, in_features, team}; }
  // `work` has this rank's own features and widths, and nothing about hosts. `first` and `second` carry its
  // transfers, and may be the same. `like` gives the device and the dtype.
  Decision choose(const Workload& work, Transport& first, Transport& second, const at::Tensor& like) const;
};

}  // namespace fusedtp
