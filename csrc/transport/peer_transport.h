// Windows over memory that the ranks share. See peer_protocol.h.
#pragma once

#include "transport/transport.h"

namespace fusedtp {

// Thrown on every rank alike, with nothing in flight.
struct PeerMemoryUnavailable : c10::Error {
  using Error::Error;
};

// Collective. `c10d` is the same group's ordinary transport, which sets the memory up.
std::shared_ptr<Transport> make_peer_transport(std::shared_ptr<Transport> c10d, const std::string& group,
                                               c10::Device device);

// See Transport::peer_on_demand. The result must not outlive `c10d`.
std::function<std::shared_ptr<Transport>(int64_t)> peer_on_demand(Transport& c10d, const std::string& group,
                                                                  c10::Device device);

}  // namespace fusedtp
