"""Blocks and warps. A warp runs one group of its lanes at a time, chosen at random, for a random number of steps."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu.interpreter.faults import Fault
from gpu.interpreter.values import LANES, U64, lane_mask

# A step is a function of (warp, lanes), a Branch, a Collective or EXIT. A function may end the warp's turn:
YIELD = "go on after this step"
RETRY = "take this step again"
EXIT = object()


class Branch(NamedTuple):
    target: int


class Collective(NamedTuple):
    """A step that waits for the lanes that `members` reads as a mask, or for all that have not exited."""

    run: Callable
    members: Callable | None = None


class Barrier:
    """Counts the warps that have arrived, and starts a new phase once enough of them have."""

    def __init__(self):
        self.arrived = self.phase = 0

    def release_at(self, warps):
        if self.arrived >= warps:
            self.arrived, self.phase = 0, self.phase + 1


class Block:
    def __init__(self, gpu, index, cluster, shared_bytes):
        """The new block adds itself to `cluster`, a list of blocks."""
        self.gpu, self.index, self.cluster, self.rank = gpu, index, cluster, len(cluster)
        cluster.append(self)
        self.shared = np.full(-(-shared_bytes // 16) * 16, 0xFF, np.uint8)  # NaN in every type
        self.warps = []  # the warps that have not exited
        self.barriers, self.mbarriers, self.bulk_stores = collections.defaultdict(Barrier), {}, []

    def peer(self, rank):
        """Returns the cluster's block of this rank, for an access to its shared memory. Faults if it has exited."""
        if rank >= len(self.cluster):
            raise Fault(f"a cluster of {len(self.cluster)} has no block {rank}")
        if not self.cluster[rank].warps:
            raise Fault("a block's shared memory was touched after it had exited")
        return self.cluster[rank]


class Warp:
    def __init__(self, block, kernel, threads, special):
        """The new warp adds itself to `block`. `threads` is the number of threads of the whole block."""
        self.gpu, self.block, self.index, self.special = block.gpu, block, len(block.warps), special
        block.warps.append(self)
        self.register_file = np.full((len(kernel.registers), 32), 0xDEADBEEF, U64)
        self.registers = list(self.register_file)
        self.local = np.full(32 * kernel.local.size, 0xFF, np.uint8)
        self.alive = LANES + 32 * self.index < threads
        self.groups = {0: self.alive}  # maps a step's index to the lanes that will take it next
        self.ticket = None  # the phase of the barrier that the warp waits at
        self.cluster_arrivals = self.cluster_waits = 0
        self.copies, self.copy_groups = [], np.zeros(32, int)  # cp.async copies in flight, and commits by lane
        self.mma_groups = [[]]  # here and in store_groups, the last group is not yet committed
        self.store_groups = collections.defaultdict(lambda: [[]])  # by lane
        # By address, the value that each lane has acquired. The second has only those acquired before a proxy fence.
        self.acquired, self.acquired_for_bulk = {}, {}
        self.fenced = np.zeros(32, bool)  # see Write.fenced

    def passes(self, name, warps):
        """Arrives at one of the block's barriers on the first call, and says whether `warps` warps have arrived."""
        barrier = self.block.barriers[name]
        if self.ticket is None:
            self.ticket = barrier.phase
            barrier.arrived += 1
        if barrier.phase == self.ticket:
            barrier.release_at(warps)
        if barrier.phase == self.ticket:
            return False
        self.ticket = None
        return True

    def _park(self, at, lanes):
        if np.count_nonzero(lanes):
            self.groups[at] = self.groups[at] | lanes if at in self.groups else lanes

    def _exit(self, lanes):
        self.alive = self.alive & ~lanes
        self.gpu.progress += 1
        if not self.alive.any():
            self.block.warps.remove(self)
            if not self.block.warps and any(store.data is None for store in self.block.bulk_stores):
                raise Fault("a block exited before a bulk store had read its shared memory")

    def _gathered(self, step, lanes, active):
        wanted = self.alive
        if step.members:
            wanted = wanted & lane_mask(np.bitwise_or.reduce(step.members(self)[active]))
        return not np.count_nonzero(wanted & ~lanes)

    def take_turn(self, kernel, random):
        groups, steps, registers, count = self.groups, kernel.steps, self.registers, np.count_nonzero
        at = min(groups) if random.random() < 0.8 else random.choice(list(groups))
        lanes = groups.pop(at)
        try:
            for _ in range(random.choice((20, 400))):
                if at in groups:
                    lanes = lanes | groups.pop(at)
                guard, step = steps[at]
                active = lanes
                if guard:
                    holds = registers[guard[0]].astype(bool)
                    active = lanes & (~holds if guard[1] else holds)
                    if not count(active):
                        at += 1
                        continue
                kind, outcome = type(step), None
                if kind is Branch:
                    if active is lanes or count(active) == count(lanes):
                        at = step.target
                        continue
                    self._park(step.target, active)
                    lanes, outcome = lanes & ~active, YIELD
                elif kind is Collective:
                    outcome = step.run(self, active) if self._gathered(step, lanes, active) else RETRY
                elif step is EXIT:
                    self._exit(active)
                    lanes, outcome = lanes & ~active, YIELD
                else:
                    outcome = step(self, active)
                at += outcome is not RETRY
                if outcome:
                    break
        except Exception as error:
            error.add_note(f"block {self.block.index}, warp {self.index}: {kernel.texts[at][:200]}")
            raise
        self._park(at, lanes)
