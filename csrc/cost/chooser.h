// Makes the choices for one workload, from values that all ranks of a team share.
#pragma once

#include "schedules/pieces.h"

namespace fusedtp {

struct Decided {
  Decision decision;
  Choice choice;
};

struct Options {
  Decided own;                      // on the team's transport
  std::optional<Decided> other;     // on its other one, if that is better
  const Choice* verdict = nullptr;  // that says so, for a team on NCCL
};

struct Chooser {
  const Tuning& tuning;
  Workload work;
  const std::vector<int64_t>& own_widths;  // these alone may differ between ranks
  bool exact;                              // the ranks have agreed on the features
  std::optional<Form> form;
  std::optional<int64_t> pieces;

  // `other` has the rates of the team's other transport.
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
