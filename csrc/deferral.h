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

#include <ATen/ATen.h>
#include <pybind11/pybind11.h>

namespace fusedtp {

// Leaves the next sequence numbers of this thread unused.
void skip_sequence_numbers(int count);

struct Deferral {
  std::vector<int64_t> turn;  // the last argument of the operator linear_backward
  bool ticket_runs = false;   // it does not in autograd.grad(loss, x), which needs no weight gradient
  at::Tensor signal;          // the gradient that tells the ticket to look in the queue, if the call defers
};

// Call this from the backward of a linear on `group`. If it `has_ticket`, its node's last edge leads there.
// Its weight gradients wait for at most `lag` more linears, and never past a *barrier*: a node that reads all
// gradients so far. `barrier_names()` lists the names of those nodes.
Deferral take_turn(const std::string& group, int64_t lag, bool has_ticket,
                   const pybind11::function& barrier_names);

// Call this from the backward of a ticket that has got its signal. Returns the id of the queue that holds its
// gradients, and their key.
std::pair<int64_t, int64_t> entry_of_running_ticket();

// The id of the queue that the running backward pass has for `group`, or 0 if it has none yet. A transfer
// that is no linear's passes it to its operator, and then travels under the weight gradients that wait there.
int64_t waiting_gradients(const std::string& group);

// How many backward passes hold queues of weight gradients.
int64_t deferring_passes();

}  // namespace fusedtp
