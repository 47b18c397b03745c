// Moves arbitrary blocks of a tensor between ranks, in one window. It serves to change an activation's
// layout, to reshard a weight and to sum small gradients.
#pragma once

#include "transport/transport.h"

namespace fusedtp {

// Returns a tensor of `shape` that is built from the received blocks. `sends` and `receives` are flat lists
// of (peer, starts..., lengths...), which index x and the result respectively. A peer may be this rank. With
// `summed`, the received blocks are added onto zeros in the order given; without it, they must cover the
// result. `pair_numel` bounds the elements that any rank sends to any other. A null transport means one rank.
at::Tensor route(Transport* transport, const at::Tensor& x, at::IntArrayRef shape, at::IntArrayRef sends,
                 at::IntArrayRef receives, bool summed, int64_t pair_numel);

}  // namespace fusedtp
