// One exchange on a lane of peer memory.
#pragma once

#include "transport/peer_memory.h"

namespace fusedtp::peer {

// The lane has begun, and is released when the exchange finishes.
std::unique_ptr<Exchange> exchange_on(const Transport& transport, Lane<Memory>& lane);

}  // namespace fusedtp::peer
