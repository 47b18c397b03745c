// The Exchange of the peer-memory transport. It runs on one Lane (see peer_protocol.h).
#pragma once

#include "transport/peer_memory.h"

namespace fusedtp::peer {

// The caller has already called begin() on `lane`. The exchange releases the lane when it finishes.
std::unique_ptr<Exchange> exchange_on(const Transport& transport, Lane<Memory>& lane);

}  // namespace fusedtp::peer
