"""The device: its memory, its clock, the launch, and the hooks by which a test acts as a peer or a copy engine."""

import itertools
import math
import random

import numpy as np

from gpu.interpreter.faults import Fault, Hang
from gpu.interpreter.threads import Block, Warp
from gpu.interpreter.values import LANES

MAX_CLUSTER = 8
ROUND_NS = 1000  # in a round, each warp has one turn
IDLE_ROUNDS, HANG_ROUNDS = 60, 600


def _three(shape):
    return (*np.atleast_1d(shape).tolist(), 1, 1)[:3]


def _points(shape):
    """Every index of a grid of this shape, with x changing fastest."""
    return [np.array(point[::-1]) for point in itertools.product(*map(range, shape[::-1]))]


def _axes(**vectors):
    return {f"%{name}.{axis}": value for name, vector in vectors.items() for axis, value in zip("xyz", vector)}


def _pack(layout, arguments):
    packed = np.zeros(layout.size, np.uint8)
    for (name, size), argument in zip(layout.sizes.items(), arguments, strict=True):
        if isinstance(argument, np.ndarray):
            argument = argument.ctypes.data
        if isinstance(argument, int):
            argument = argument.to_bytes(size, "little", signed=argument < 0)
        packed[layout.offsets[name] :][:size] = np.frombuffer(argument, np.uint8)
    return packed


class Gpu:
    """All blocks of a launch run at once, in an order drawn from `seed`. A test may set three hooks:

    on_idle()           All warps wait. It may change memory or `now`, and returns whether to put off calling it a hang.
    on_write(Write)     One thread's `st`, `atom` or `red` has just changed global memory.
    on_bulk_load(Load)  A bulk copy is about to read global memory.
    """

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.on_idle = self.on_write = self.on_bulk_load = None
        self.slow_rank = None  # every st.async into the blocks of this rank takes far longer than the others
        self.now = 0  # %globaltimer
        self.printed = ""
        self.progress = 0  # counts the events that may end another warp's wait
        self._buffers, self._variables = {}, {}

    def array(self, values):
        """Copies an array into global memory, which the test may read and write at any time."""
        values = np.ascontiguousarray(values)
        padded = np.zeros(values.nbytes + 256, np.uint8)
        memory = padded[-padded.ctypes.data % 256 :][: values.nbytes]
        memory[:] = values.reshape(-1).view(np.uint8)
        self.map(memory)
        return memory.view(values.dtype).reshape(values.shape)

    def map(self, memory):
        """Lets kernels use this range of host memory."""
        self._buffers[memory.ctypes.data] = memory

    def buffer_at(self, address):
        for start, memory in self._buffers.items():
            if start <= address < start + len(memory):
                return start, memory
        raise Fault("a global access out of bounds")

    def variable(self, name, initial):
        """The address of a module's variable."""
        key = name, initial.tobytes()  # each module has a $str of its own
        if key not in self._variables:
            self._variables[key] = self.array(initial).ctypes.data
        return self._variables[key]

    def launch(self, kernel, *arguments, grid=1, block=1, cluster=None, shared_bytes=0):
        """Runs a kernel to its end. An argument is an array of this GPU's, an integer or bytes."""
        cluster = cluster or kernel.cluster
        grid, block, shape = _three(grid), _three(block), _three(cluster or 1)
        if not 0 < math.prod(block) <= kernel.max_threads or not all(grid):
            raise Fault(f"launch refused: a grid of {grid} with blocks of {block}")
        if math.prod(shape) > MAX_CLUSTER or np.remainder(grid, shape).any():
            raise Fault(f"launch refused: a grid of {grid} in clusters of {shape}")
        self.parameters = _pack(kernel.parameters, arguments)
        self.landings, self.bulk_stores = [], []  # the loads in flight, and all bulk stores
        warps = list(self._start(kernel, grid, block, shape, kernel.shared.size + shared_bytes, bool(cluster)))
        with np.errstate(all="ignore"):
            self._run(kernel, warps)
        if self.landings:
            raise Fault("the kernel ended with bulk loads in flight")
        for store in self.bulk_stores:
            store.write()

    def _start(self, kernel, grid, block, cluster, shared_bytes, explicit):
        threads, clusters = math.prod(block), tuple(np.floor_divide(grid, cluster))
        for cluster_id in _points(clusters):
            members = []
            for inside in _points(cluster):
                block_id = cluster_id * cluster + inside
                index = int(np.ravel_multi_index(block_id, grid, order="F"))
                member = Block(self, index, members, shared_bytes)
                special = _axes(ntid=block, ctaid=block_id, nctaid=grid, clusterid=cluster_id, nclusterid=clusters)
                special |= _axes(cluster_ctaid=inside, cluster_nctaid=cluster)
                special |= {"%cluster_ctarank": member.rank, "%cluster_nctarank": math.prod(cluster)}
                special |= {"%is_explicit_cluster": explicit, "%smid": index, "%laneid": LANES}
                for first in range(0, threads, 32):
                    thread = first + LANES
                    ids = _axes(tid=(thread % block[0], thread // block[0] % block[1], thread // block[0] // block[1]))
                    yield Warp(member, kernel, threads, special | ids | {"%warpid": first // 32})

    def _run(self, kernel, warps):
        quiet = 0
        while warps:
            before = self.progress
            self.now += ROUND_NS
            self.random.shuffle(warps)
            for warp in warps:
                warp.take_turn(kernel, self.random)
                if self.landings and self.random.random() < 0.1:
                    self.landings.pop(self.random.randrange(len(self.landings)))()
            warps = [warp for warp in warps if warp.groups]
            quiet = 0 if self.progress != before or self.landings else quiet + 1
            if quiet and quiet % IDLE_ROUNDS == 0 and self.on_idle and self.on_idle():
                quiet = 0
            if quiet > HANG_ROUNDS:
                raise Hang(f"at {sorted({kernel.texts[at][:60] for warp in warps for at in warp.groups})}")
