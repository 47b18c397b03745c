// Chooses the schedule for one workload, from values that all ranks of a team share (see schedules/pieces.h).
#pragma once

#include "schedules/pieces.h"

namespace fusedtp {

// A decision to carry out, and its summary in the tuning file's terms.
struct Decided {
  Decision decision;
  Choice choice;
};

struct Options {
  Decided own;  // the schedule for the team's own transport
  // The schedule for the alternative transport, set only if that is better. The alternative is peer memory
  // for a team on NCCL, and NCCL for a team on peer memory.
  std::optional<Decided> other;
  // For a team on NCCL, the entry of Tuning::peer_forward or peer_backward that applies, if there is one.
  const Choice* verdict = nullptr;
};

struct Chooser {
  const Tuning& tuning;
  Workload work;
  const std::vector<int64_t>& own_widths;  // this rank's widths: the only field that may differ by rank
  bool exact;                              // whether the ranks agreed on the features
  // The form and the number of pieces that the user asked for, if any.
  std::optional<Form> form;
  std::optional<int64_t> pieces;

  // Chooses a schedule for each transport. `machine` has the rates of the one that these ranks use by
  // default, NCCL or peer memory, and `other` has those of the other one.
  Options options(const Machine& machine, const Machine& other) const;

 private:
  bool has_other_work() const { return work.weight_gradient || work.waiting_flops > 0; }
  bool is_free() const { return !pieces && !form && work.one_group; }
  bool fits(const Choice& choice) const;
  const Choice* fitting(const std::vector<Choice>& choices) const;
  const Choice* tuned(const Machine& machine) const;
  Workload on(const Machine& machine) const;
  Cover cover(const Machine& machine, const Pipelining& how) const;
  Decided decide(const Machine& machine, const Choice* given) const;
};

}  // namespace fusedtp
