"""`cp.async` without `.bulk`, and `st.async`, timed to be as harmful as the ISA allows.

Both put NaN in their place at once. A copy lands only when its thread waits for it, and a store lands late.
"""

import functools

import numpy as np

from gpu.interpreter.faults import Fault
from gpu.interpreter.instructions.barriers import find_mbarrier
from gpu.interpreter.memory import OFFSET_MASK, SHARED, locate, rank_of, read_bytes
from gpu.interpreter.statement import elements
from gpu.interpreter.values import U64, bits

SLOW_NS = 100_000  # see Gpu.slow_rank


def _shared(addresses):
    return addresses & U64(0xFFFFFFFF) | U64(SHARED)


def _commit(warp, lanes):
    warp.copy_groups += lanes


def _wait(left):
    def step(warp, lanes):
        for numbers, groups, indices, data in warp.copies:
            due = lanes[numbers] & (groups >= 0) & (groups < warp.copy_groups[numbers] - left)
            warp.block.shared[indices[due]] = data[due]
            groups[due] = -1
        warp.copies = [copy for copy in warp.copies if copy[1].max() >= 0]

    return step


def copy(statement):
    if statement.has("commit_group"):
        return _commit
    if statement.has("wait_group"):
        return _wait(int(statement.operands[0]))
    statement.require(statement.has("ca", "cg") and len(statement.operands) == 3)
    target, source = map(statement.address, statement.operands[:2])
    size = int(statement.operands[2])

    def step(warp, lanes):
        lanes = lanes.nonzero()[0]
        data = np.concatenate([memory[at] for _, memory, at in locate(warp, lanes, source(warp)[lanes], size)])
        ((_, memory, indices),) = locate(warp, lanes, _shared(target(warp)[lanes]), size, remote=False)
        memory[indices] = 0xFF
        warp.copies.append((lanes, warp.copy_groups[lanes], indices, data))

    return step


def _land(due, sender, block, place, data, barrier):
    if block.gpu.now < due:
        block.gpu.landings.append(functools.partial(_land, due, sender, block, place, data, barrier))
        return
    if not sender.warps:
        raise Fault("a block exited with its st.async in flight")
    sender.peer(block.rank)
    place[:] = data
    barrier.update(block.gpu, expected_bytes=-len(data))


def store(statement):
    statement.require(statement.has("shared::cluster") and statement.has("mbarrier::complete_tx::bytes"))
    target, signal = map(statement.address, statement.operands[::2])
    reads, word = list(map(statement.reader, elements(statement.operands[1]))), f"u{bits(statement.type) // 8}"

    def step(warp, lanes):
        if len(warp.block.cluster) == 1:
            raise Fault("st.async in a cluster of one block")
        words = np.stack([read(warp) for read in reads], 1).astype(word).view(np.uint8)
        addresses, signals = _shared(target(warp)), signal(warp)
        for lane in lanes.nonzero()[0]:
            if rank_of(addresses[lane]) != rank_of(signals[lane]):
                raise Fault("st.async's data and its mbarrier are in different blocks")
            block = warp.block.peer(rank_of(addresses[lane]))
            barrier = find_mbarrier(block, int(signals[lane]) & OFFSET_MASK)
            if block is not warp.block and warp.cluster_waits <= barrier.cluster_arrivals:
                raise Fault("an mbarrier was used with no cluster barrier since its init")
            place = read_bytes(warp, lane, addresses[lane], words.shape[1])
            place[:] = 0xFF
            due = warp.gpu.now + SLOW_NS * (block.rank == warp.gpu.slow_rank)
            warp.gpu.landings.append(functools.partial(_land, due, warp.block, block, place, words[lane], barrier))

    return step
