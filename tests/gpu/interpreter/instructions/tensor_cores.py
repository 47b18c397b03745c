"""wgmma and stmatrix. A wgmma reads shared memory and writes its accumulators only when it is waited for."""

import functools
import re

import numpy as np

from gpu.interpreter.faults import Fault
from gpu.interpreter.instructions.barriers import meet_warpgroup
from gpu.interpreter.memory import OFFSET_MASK, RESERVED_SHARED, swizzled
from gpu.interpreter.statement import elements
from gpu.interpreter.threads import Collective
from gpu.interpreter.values import I64, LANES, decoder

DEPTH = np.arange(16)


@functools.lru_cache(1024)
def _places(descriptor, first_row, rows, transposed):
    """Where [rows, 16] elements of a descriptor's matrix lie, as indices of 16-bit words of shared memory."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    width = (0, 128, 64, 32)[descriptor >> 62]
    if not width or descriptor >> 49 & 7:
        raise NotImplementedError("a matrix descriptor with no swizzle, or with a base offset")
    row = first_row + np.arange(rows)[:, None]
    if transposed:
        offsets = row % (width // 2) * 2 + row // (width // 2) * leading + DEPTH % 8 * width + DEPTH // 8 * stride
    else:
        offsets = row // 8 * stride + row % 8 * width + 2 * DEPTH
    return swizzled(start + offsets, width) // 2


def _multiply(statement):
    shape = re.search(r"m64n(\d+)k16\.f32", statement.text)
    statement.require(shape and statement.operands[4:6] == ["1", "1"] and len(statement.operands) == 8)
    columns, decode = int(shape[1]), decoder(statement.type)
    accumulators = np.array(list(map(statement.register, elements(statement.operands[0]))))
    reads = list(map(statement.reader, statement.operands[1:4]))
    transposed_a, transposed_b = map(int, statement.operands[6:])
    # Where each lane's accumulators lie in its warp's 16 rows of the product.
    at = np.arange(columns // 2)[:, None]
    owned = (LANES // 4 + 8 * (at // 2 % 2)) * columns + 8 * (at // 4) + 2 * (LANES % 4) + at % 2

    def finish(warp, descriptor_a, descriptor_b, accumulate):
        words = warp.block.shared.view(np.uint16)
        a = decode(words.take(_places(descriptor_a, warp.index % 4 * 16, 16, transposed_a)))
        b = decode(words.take(_places(descriptor_b, 0, columns, transposed_b)))
        product = (a @ b.T).take(owned)
        if accumulate:
            product += warp.register_file[accumulators].astype(np.uint32).view(np.float32)
        warp.register_file[accumulators] = product.view(np.uint32)

    def issue(warp, lanes):
        warp.mma_groups[-1].append(functools.partial(finish, warp, *(int(read(warp)[0]) for read in reads)))

    return issue


def _wait(statement):
    left = int(statement.operands[0]) + 1

    def step(warp, lanes):
        while len(warp.mma_groups) > left:
            for finish in warp.mma_groups.pop(0):
                finish()
        return meet_warpgroup(warp, "wgmma")  # a wgmma is done only when all four warps have read

    return step


def wgmma(statement):
    if statement.has("fence"):
        return Collective(lambda warp, lanes: None)
    if statement.has("commit_group"):
        return Collective(lambda warp, lanes: warp.mma_groups.append([]))
    return Collective(_wait(statement) if statement.has("wait_group") else _multiply(statement))


def store_matrices(statement):
    statement.require(statement.has("m8n8"))
    address = statement.address(statement.operands[0])
    reads = list(map(statement.reader, elements(statement.operands[1])))
    rows, columns = np.broadcast_arrays(LANES[:, None] // 4, LANES[:, None] % 4 * 2 + np.arange(2))
    if statement.has("trans"):
        rows, columns = columns, rows

    def step(warp, lanes):
        starts, shared = address(warp).view(I64)[: 8 * len(reads)] & OFFSET_MASK, warp.block.shared
        if np.count_nonzero(starts % 16):
            raise Fault("a misaligned access")
        if starts.min() < RESERVED_SHARED or starts.max() >= len(shared):
            raise Fault("a shared access out of bounds")
        for at, read in enumerate(reads):
            halves = read(warp).astype(np.uint32).view(np.uint16).reshape(32, 2)
            shared.view(np.uint16)[starts[8 * at + rows] // 2 + columns] = halves

    return Collective(step)


OPCODES = {"wgmma": wgmma, "stmatrix": store_matrices}
