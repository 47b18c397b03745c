// Decides how long the weight gradients of a 1D linear layer wait, so that the transfers of earlier layers
// can travel under them.
//
// In forward, each call makes a *ticket*: an autograd node between its weights and its own node (see
// fusedtp/_core/autograd.py). In backward, the call leaves its weight gradients in a GradientQueue, and the
// next transfers compute them in parts. The ticket finishes them and hands them to autograd, so hooks and
// accumulation see what they always see.
//
// Of the nodes that are ready, autograd runs the one with the highest sequence number. A call therefore
// delays its ticket by giving it a number just below that of a call which is yet to run. Forward leaves those
// numbers unused. The caller of each function here holds the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <string>
#include <utility>

namespace fusedtp {

// Leaves the next sequence numbers of this thread unused.
void skip_sequence_numbers(int count);

// Call this from the backward of a linear on `group`. If it `has_ticket`, its node's last edge leads there.
// Its weight gradients wait for at most `lag` more linears, and never past a *barrier*: a node that reads all
// gradients so far. `barrier_names()` lists the names of those nodes.
//
// Returns the `turn` argument of the operator linear_backward, and whether the ticket will run.
std::pair<std::array<int64_t, 5>, bool> take_turn(const std::string& group, int64_t lag, bool has_ticket,
                                                  const pybind11::function& barrier_names);

// How many backward passes hold queues of weight gradients.
int64_t deferring_passes();

}  // namespace fusedtp
