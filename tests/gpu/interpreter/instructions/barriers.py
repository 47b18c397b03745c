"""The barriers of warps, warpgroups, blocks and clusters, and those in shared memory."""

import numpy as np

from gpu.interpreter.faults import Fault
from gpu.interpreter.memory import OFFSET_MASK, rank_of
from gpu.interpreter.threads import RETRY, YIELD, Collective


class Mbarrier:
    def __init__(self, expected, cluster_arrivals):
        self.cluster_arrivals = cluster_arrivals  # cluster barriers that its warp had arrived at by the init
        self.expected = self.pending = expected
        self.bytes = self.phase = 0

    def update(self, gpu, arrivals=0, expected_bytes=0):
        self.pending -= arrivals
        self.bytes += expected_bytes
        if self.pending < 0:
            raise Fault("too many arrivals at an mbarrier")
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.expected, self.phase + 1
        gpu.progress += 1


def find_mbarrier(block, offset):
    if offset not in block.mbarriers:
        raise Fault("an mbarrier was used before its init")
    return block.mbarriers[offset]


def mbarrier(statement):
    action = statement.has("init", "inval", "arrive", "test_wait", "try_wait") or statement.has("expect_tx")
    statement.require(action)
    returns = not statement.operands[0].startswith("[")
    result = statement.register(statement.operands[0]) if returns else None
    address, *rest = statement.operands[returns:]
    address, operand = statement.address(address), statement.reader(rest[0] if rest else "1")
    with_bytes, by_parity = statement.has("expect_tx"), statement.has("parity")

    def wait(warp, lanes):
        addresses, operands = address(warp), operand(warp)
        cases = set(zip(addresses[lanes].tolist(), operands[lanes].tolist()))
        outcome = None
        for at, value in cases:
            if rank_of(at) != warp.block.rank:
                raise Fault("a wait at another block's mbarrier")
            phase = find_mbarrier(warp.block, at & OFFSET_MASK).phase
            done = (phase ^ value) & 1 == 1 if by_parity else phase > value
            same = lanes if len(cases) == 1 else lanes & (addresses == at) & (operands == value)
            np.copyto(warp.registers[result], done, where=same)
            outcome = outcome if done else YIELD
        return outcome

    def change(warp, lanes):
        for lane, at, value in zip(lanes.nonzero()[0], address(warp)[lanes].tolist(), operand(warp)[lanes].tolist()):
            block, offset, value = warp.block.peer(rank_of(at)), at & OFFSET_MASK, value & 0xFFFFFFFF
            if action == "init":
                block.mbarriers[offset] = Mbarrier(value, warp.cluster_arrivals)
                continue
            barrier = find_mbarrier(block, offset)
            if returns:
                warp.registers[result][lane] = barrier.phase
            if action == "inval":
                del block.mbarriers[offset]
            elif with_bytes:
                barrier.update(warp.gpu, action == "arrive", value)
            else:
                barrier.update(warp.gpu, value)

    return wait if action.endswith("wait") else change


def _cluster_barrier(statement):
    def arrive(warp, lanes):
        warp.cluster_arrivals += 1
        warp.gpu.progress += 1

    def wait(warp, lanes):
        others = (other for block in warp.block.cluster for other in block.warps)
        if any(other.cluster_arrivals < warp.cluster_arrivals for other in others):
            return RETRY
        warp.cluster_waits = warp.cluster_arrivals
        return None

    return Collective(arrive) if statement.has("arrive") else wait


def barrier(statement):
    if statement.has("cluster"):
        return _cluster_barrier(statement)
    if statement.has("warp"):
        return Collective(lambda warp, lanes: None, statement.reader(statement.operands[0]))
    statement.require(statement.has("sync", "arrive"))
    reads = [statement.numbers(operand, "u32") for operand in statement.operands]

    def name_and_warps(warp, lanes):
        name, *threads = (int(read(warp)[lanes.argmax()]) for read in reads)
        if name > 15 or (threads and threads[0] % 32):
            raise Fault("a barrier needs a number below 16 and whole warps")
        return name, threads[0] // 32 if threads else len(warp.block.warps)

    def arrive(warp, lanes):
        name, warps = name_and_warps(warp, lanes)
        warp.block.barriers[name].arrived += 1
        warp.block.barriers[name].release_at(warps)
        warp.gpu.progress += 1

    def sync(warp, lanes):
        if not warp.passes(*name_and_warps(warp, lanes)):
            return RETRY
        warp.gpu.progress += 1
        return None

    return Collective(arrive if statement.has("arrive") else sync)


def meet_warpgroup(warp, name):
    return None if warp.passes((name, warp.index // 4), 4) else RETRY


OPCODES = {
    **dict.fromkeys(("bar", "barrier"), barrier),
    "mbarrier": mbarrier,
    "setmaxnreg": lambda statement: Collective(lambda warp, lanes: meet_warpgroup(warp, "setmaxnreg")),
}
