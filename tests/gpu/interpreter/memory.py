"""The generic address space. Global addresses are the host's own, and the other spaces have a window each."""

import numpy as np

from gpu.interpreter.faults import Fault
from gpu.interpreter.values import I64, U64

GLOBAL, SHARED, PARAM, LOCAL = 0, 0x7A << 56, 0x7B << 56, 0x7C << 56
# A shared address has the block's rank in its cluster in the high bits, and an offset in the low bits.
# The first KiB is reserved. Both are as on Hopper.
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
RESERVED_SHARED = 1024


def window_of(address):
    return int(address) >> 56 << 56


def rank_of(address):
    return int(address) >> RANK_SHIFT & 0xFF


def _region(warp, address, remote):
    """The name, the first address and the bytes of the memory that `address` points into."""
    window = window_of(address)
    if window == SHARED:
        block = warp.block.peer(rank_of(address)) if remote else warp.block
        return "shared", SHARED | block.rank << RANK_SHIFT, block.shared
    if window == PARAM:
        return "parameter", PARAM, warp.gpu.parameters
    if window == LOCAL:
        return "local", LOCAL, warp.local
    return "global", *warp.gpu.buffer_at(address)


def locate(warp, lanes, addresses, size, remote=True):
    """Checks an access of `size` bytes by each of `lanes`, which are numbers. `remote` allows other blocks' memory.

    Returns a list of (a slice of the lanes, the bytes of a memory, the indices into them as [lanes, size]).
    """
    if np.count_nonzero(addresses & U64(size - 1)):
        raise Fault("a misaligned access")
    listed = addresses.tolist()
    lowest, highest = min(listed), max(listed)
    name, base, memory = _region(warp, lowest, remote)
    start, end = RESERVED_SHARED if name == "shared" else 0, len(memory) // 32 if name == "local" else len(memory)
    if base + start <= lowest and highest + size <= base + end:
        offsets = addresses.view(I64) - base
        if name == "local":
            offsets += lanes * end
        return [(slice(None), memory, offsets[:, None] + np.arange(size))]
    if lowest == highest:
        raise Fault(f"a {name} access out of bounds")
    parts = [slice(at, at + 1) for at in range(len(lanes))]  # the lanes may point into different memories
    return [(part, *locate(warp, lanes[part], addresses[part], size, remote)[0][1:]) for part in parts]


def read_bytes(warp, lane, address, size):
    """A view of `size` aligned bytes at a generic address."""
    ((_, memory, indices),) = locate(warp, np.array([lane]), np.array([address], U64), size)
    return memory[indices[0, 0] :][:size]


def swizzled(offsets, width):
    """Where the bytes at these offsets of shared memory lie under a swizzle of `width` bytes, or 0."""
    return offsets ^ (offsets >> 7 & width // 16 - 1) << 4 if width else offsets
