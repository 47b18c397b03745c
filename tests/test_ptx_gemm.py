"""The fused GEMM's PTX on the interpreter, with each peer's rows landing as late as they can."""

import re
import time

import numpy as np
import pytest

from ptx import Fault, Gpu, Host, Trap, to_bf16

pytestmark = pytest.mark.cpu
NAN, BEFORE = 0x7FFF, 2**32 - 1  # the flags wrap at their first step
DEEP = {"ranks": 2, "rank": 0, "ends": [256], "depth": 584, "columns": 256, "clusters": 1}


@pytest.fixture
def host():
    return Host("gemm.cpp", "fused_gemm")


def is_exact(host, ranks, rank, ends, depth, columns, clusters, bias=True, peers="late", check_fences=True):
    """Small integers make every sum exact. `peers` are "early", "late" or "dead"."""
    gpu, random, rows = Gpu(seed=depth), np.random.default_rng(0), ends[-1]
    shapes = (ranks * rows, depth), (columns, depth + 8), columns
    whole, weight, offsets = (random.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
    a, out = (gpu.array(np.full((ranks * rows, width), NAN, np.uint16)) for width in (depth, columns + 8))
    flags = gpu.array(np.full((ranks, 64), BEFORE, np.uint32))
    a[rank * rows :][:rows] = to_bf16(whole[rank * rows :][:rows])
    pending = [((rank - step) % ranks, piece) for step in range(1, ranks) for piece in range(len(ends))]

    def deliver():
        if peers == "dead":
            gpu.now += 10**9
        if peers == "dead" or not pending:
            return False
        shard, piece = pending.pop(0)
        landed = slice(shard * rows + [0, *ends][piece], shard * rows + ends[piece])
        a[landed], flags[shard, 0] = to_bf16(whole[landed]), (BEFORE + piece + 1) % 2**32
        return True

    def check(load):
        if load.base == a.ctypes.data:
            for row in range(load.corner[1], min(load.corner[1] + load.shape[1], len(a))):
                landed = (load.acquired.get(flags[row // rows].ctypes.data, BEFORE) - BEFORE) % 2**32
                if row // rows != rank and row % rows >= [0, *ends][landed]:
                    raise Fault(f"row {row} was loaded without an acquire and a proxy fence")

    gpu.on_idle, gpu.on_bulk_load = deliver, check if check_fences else None
    while peers == "early" and deliver():
        pass
    matrices = out, a, gpu.array(to_bf16(weight)), gpu.array(to_bf16(offsets)) if bias else None
    sizes = [columns + 8, depth, depth + 8, columns, depth]
    host.call(gpu, "gemm", *matrices, sizes, flags, 64, BEFORE, rank, ranks, ends, len(ends), clusters)
    expected = to_bf16(whole @ weight[:, :depth].T + bias * offsets)
    return np.array_equal(out[:, :columns], expected) and (out[:, columns:] == NAN).all()


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ((1, 0, [1], 8, 8, 66), {}),
        ((2, 1, [100, 300], 136, 264, 2), {}),
        ((8, 3, [5, 37], 72, 264, 66), {}),
        ((3, 2, [100, 100, 555, 700], 200, 520, 4), {"bias": False}),
        (DEEP.values(), {"peers": "early"}),
        (DEEP.values(), {}),
        ((4, 0, [128, 256], 64, 8, 3), {}),
    ],
)
def test_the_product_is_exact(host, case, options):
    assert is_exact(host, *case, **options)


def test_a_peer_that_never_sends_is_named_and_ends_in_a_trap(host, capfd):
    with pytest.raises(Trap):
        is_exact(host, 2, 0, [256], 8, 8, 66, peers="dead")
    printed, deadline = "", time.monotonic() + 10
    while not printed and time.monotonic() < deadline:  # a thread of the host code prints it
        time.sleep(0.05)
        printed = capfd.readouterr().err
    assert "waiting for piece 0 from rank 1" in printed


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("fence.proxy.async.global;", "", "without an acquire and a proxy fence"),
        ("ld.acquire.sys", "ld.relaxed.sys", "without an acquire and a proxy fence"),
        (r"cp.async.bulk.wait_group.read \d+;", "", "before a bulk store had read"),
    ],
    ids=["no proxy fence", "a relaxed flag", "no wait for stores"],
)
def test_a_planted_fault_breaks_a_rule(host, pattern, replacement, message):
    host.edit(lambda text: re.sub(pattern, replacement, text))
    with pytest.raises(Fault, match=message):
        is_exact(host, **DEEP)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"ld.acquire.sys.global.u32 (%r\d+), [^;]*;", r"mov.u32 \1, 1000;"),
        ("wgmma.wait_group.sync.aligned 1;", "wgmma.wait_group.sync.aligned 3;"),
    ],
    ids=["a flag that is always ready", "a stage released early"],
)
def test_a_planted_fault_spoils_the_product(host, pattern, replacement):
    host.edit(lambda text: re.sub(pattern, replacement, text))
    assert not is_exact(host, **DEEP, check_fences=False)
