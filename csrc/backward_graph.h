// What the running backward pass has yet to do. Autograd runs the ready node with the highest sequence number
// first, so these numbers are its order. fusedtp/_core/deferral.py places the weight gradients by them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fusedtp {

// In rising order, of the nodes with these names that the pass runs.
std::vector<std::vector<uint64_t>> sequence_numbers(const std::vector<std::string>& names);

// Leaves the next numbers of this thread unused.
void skip_sequence_numbers(int count);

}  // namespace fusedtp
