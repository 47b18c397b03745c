"""Bulk tensor copies (TMA), timed to be as harmful as the ISA allows.

A load reads global memory at once and lands late, with NaN in its place meanwhile. A store reads shared memory only
when its thread waits for it, and writes global memory only at a wait without `.read`, or at the kernel's end.
"""

import functools
from typing import NamedTuple

import numpy as np

from gpu.interpreter.faults import Fault
from gpu.interpreter.instructions import async_access
from gpu.interpreter.instructions.barriers import find_mbarrier
from gpu.interpreter.memory import OFFSET_MASK, rank_of, read_bytes
from gpu.interpreter.statement import elements, split
from gpu.interpreter.tensor_maps import Box


class Load(NamedTuple):
    """What `Gpu.on_bulk_load` is told. `corner` and `shape` have the innermost axis first."""

    base: int
    corner: list[int]
    shape: list[int]
    acquired: dict[int, int]  # by address, the last value that this thread acquired before a proxy fence


class Store:
    def __init__(self, block, box):
        self.block, self.box, self.data, self.written = block, box, None, False
        block.bulk_stores.append(self)
        block.gpu.bulk_stores.append(self)

    def read(self):
        if self.data is None:
            self.data = self.box.shared_of(self.block)[self.box.places]

    def write(self):
        self.read()
        if not self.written:
            self.box.write_global(self.data)
            self.written = True


def _land(block, box, data, barrier):
    box.shared_of(block.peer(block.rank))[box.places] = data
    find_mbarrier(block, barrier).update(block.gpu, expected_bytes=-data.nbytes)


def _box_reader(statement, tensor, shared):
    """Returns two functions: one gives each active lane with its operands, and one makes a lane's Box of them."""
    descriptor, corner = split(tensor[1:-1])
    reads = [statement.reader(descriptor), statement.address(shared)]
    reads += [statement.numbers(coordinate, "s32") for coordinate in elements(corner)]

    def box(warp, lane, descriptor, shared, *corner):
        if descriptor % 64 or shared % 128:
            raise Fault("a bulk copy's tensor map or shared memory is misaligned")
        fields = np.concatenate([read_bytes(warp, lane, descriptor + half, 64) for half in (0, 64)])
        return Box(warp.gpu, fields, list(corner), shared & OFFSET_MASK)

    def operands(warp, lanes):
        return zip(lanes.nonzero()[0].tolist(), zip(*(read(warp)[lanes].tolist() for read in reads)))

    return operands, box


def _load(statement):
    operands, make_box = _box_reader(statement, statement.operands[1], statement.operands[0])
    barrier = statement.address(statement.operands[2])
    multicast = statement.has("multicast::cluster") and statement.reader(statement.operands[3])

    def step(warp, lanes):
        gpu = warp.gpu
        for lane, values in operands(warp, lanes):
            box = make_box(warp, lane, *values)
            if gpu.on_bulk_load:
                seen = {address: int(each[lane]) for address, each in warp.acquired_for_bulk.items() if each[lane] >= 0}
                gpu.on_bulk_load(Load(box.base, box.corner, box.shape, seen))
            data, offset = box.read_global(), int(barrier(warp)[lane]) & OFFSET_MASK
            mask = int(multicast(warp)[lane]) if multicast else 1 << rank_of(values[1])
            for block in (warp.block.peer(rank) for rank in range(16) if mask >> rank & 1):
                box.shared_of(block)[box.places] = np.iinfo(box.dtype).max
                gpu.landings.append(functools.partial(_land, block, box, data, offset))

    return step


def _store(statement):
    operands, make_box = _box_reader(statement, *statement.operands[:2])

    def step(warp, lanes):
        stores = {}  # CUTLASS has all lanes of a warp issue the same store
        for lane, values in operands(warp, lanes):
            if values not in stores:
                stores[values] = Store(warp.block, make_box(warp, lane, *values))
            warp.store_groups[lane][-1].append(stores[values])

    return step


def _commit(warp, lanes):
    for lane in lanes.nonzero()[0].tolist():
        warp.store_groups[lane].append([])


def _wait(statement):
    left, only_read = int(statement.operands[0]) + 1, statement.has("read")

    def step(warp, lanes):
        for lane in lanes.nonzero()[0].tolist():
            groups = warp.store_groups[lane]
            stores = [store for group in groups[:-left] for store in group]
            for store in stores:
                store.read() if only_read else store.write()
            if stores and not only_read:
                warp.fenced[lane] = False
                warp.gpu.progress += 1
                del groups[:-left]

    return step


def copy(statement):
    if not statement.has("bulk"):
        return async_access.copy(statement)
    statement.require(not statement.has("reduce", "im2col", "im2col_no_offs"))
    if statement.has("commit_group"):
        return _commit
    if statement.has("wait_group"):
        return _wait(statement)
    if statement.has("prefetch"):
        return lambda warp, lanes: None
    statement.require(statement.has("tensor"))
    return _store(statement) if statement.has("bulk_group") else _load(statement)


OPCODES = {"cp": copy}
