"""The PTX of the wait, the sum and the copy on the interpreter."""

import numpy as np
import pytest

from gpu.interpreter import Gpu, Host, Trap, from_bf16, to_bf16

pytestmark = pytest.mark.cpu


@pytest.fixture
def host():
    return Host("kernels.cpp", "cuda_kernels")


@pytest.mark.parametrize(
    ("start", "wanted", "steps"),
    [(0, 2, [1, 2]), (2**32 - 2, 1, [2**32 - 1, 0, 1]), (2**32 - 3, 2**32 - 1, [2**32 - 2, 4])],
    ids=["late", "across the wrap", "overtaken across the wrap"],
)
def test_the_wait_ends_with_the_step_that_reaches_its_value(host, start, wanted, steps):
    gpu, pending = Gpu(), [*steps, "one too many"]
    flag = gpu.array(np.array([start], np.uint32))

    def raise_flag():
        flag[0] = pending.pop(0)
        return True

    gpu.on_idle = raise_flag
    host.call(gpu, "await_flags", flag, [wanted], 1, 1000)
    assert pending == ["one too many"]
    assert gpu.printed == ""


@pytest.mark.parametrize("order", [range(32), range(31, -1, -1)], ids=["first to last", "last to first"])
def test_one_wait_ends_with_the_last_of_its_flags(host, order):
    gpu, pending = Gpu(), [*order, "one too many"]
    flags = gpu.array(np.arange(32, dtype=np.uint32))

    def raise_flag():
        flags[pending.pop(0)] += 1
        return True

    gpu.on_idle = raise_flag
    host.call(gpu, "await_flags", flags, list(range(1, 33)), 32, 1000)
    assert pending == ["one too many"]


@pytest.mark.parametrize(("count", "dead"), [(1, 0), (7, 0), (7, 6)])
def test_the_wait_traps_at_its_timeout_and_names_the_peer(host, count, dead):
    gpu = Gpu()

    def pass_time():
        gpu.now += 10**8

    gpu.on_idle = pass_time
    with pytest.raises(Trap):
        host.call(gpu, "await_flags", gpu.array(np.uint32(np.arange(count) != dead)), [1] * count, count, 450)
    assert gpu.now // 10**8 == 5
    assert gpu.printed == f"fusedtp: timed out waiting for rank {3 + dead} of the group\n"


@pytest.mark.parametrize("width", [264, 77])
def test_the_sum_adds_in_order_and_rounds_once(host, width):
    gpu, random = Gpu(), np.random.default_rng(0)
    terms = [gpu.array(to_bf16(random.normal(size=(9, width)))) for _ in range(5)]
    terms[0][0], terms[2][0] = to_bf16(2.0**30), to_bf16(-(2.0**30))  # these swallow the term between them
    bias, out = gpu.array(to_bf16(random.normal(size=width))), gpu.array(np.zeros_like(terms[0]))
    host.call(gpu, "sum_bfloat16", out, terms, len(terms), bias, out.size, width)
    np.testing.assert_array_equal(out, to_bf16(sum(map(from_bf16, [*terms, bias]))))


@pytest.mark.parametrize("width", [40, 13])
def test_the_copy_moves_its_blocks_and_nothing_else(host, width):
    gpu = Gpu()
    source = gpu.array(np.random.default_rng(0).integers(1, 2**16, (3, 20, 64), np.uint16))
    target, expected = gpu.array(np.zeros((3, 24, 96), np.uint16)), np.zeros((3, 24, 96), np.uint16)
    copies = [(np.s_[:, 2:22, :width], np.s_[:, :, 8 : 8 + width]), (np.s_[1:, :3, 48:56], np.s_[:2, 5:8, :8])]
    fields = []
    for to, origin in copies:
        expected[to] = source[origin]
        samples, rows, columns = target[to].shape
        fields += [target[to], source[origin], *target.strides[:2], *source.strides[:2], 2 * columns, samples, rows]
    host.call(gpu, "copy_blocks", fields, len(copies))
    np.testing.assert_array_equal(target, expected)
