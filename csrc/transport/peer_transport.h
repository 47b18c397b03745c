// The Transport that writes straight into the other ranks' memory. See peer_protocol.h.
#pragma once

#include "transport/transport.h"

namespace fusedtp {

// Says that peer memory could not be set up. Every rank throws it at the same point, with no transfer in
// flight, so the caller may fall back to c10d.
struct PeerMemoryUnavailable : c10::Error {
  using Error::Error;
};

// Collective. `c10d` is the same group's c10d transport, over which the ranks set up the memory.
std::shared_ptr<Transport> make_peer_transport(std::shared_ptr<Transport> c10d, const std::string& group,
                                               c10::Device device);

// Makes the function that is stored in Transport::peer_on_demand. That function must not outlive `c10d`.
std::function<std::shared_ptr<Transport>(int64_t)> peer_on_demand(Transport& c10d, const std::string& group,
                                                                  c10::Device device);

}  // namespace fusedtp
