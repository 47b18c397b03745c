"""The fused GEMM's PTX on the interpreter. A gather's peers are as late as they can be, and a scatter's copy engine
is as early. Small integers make every sum exact, so each result has one right rounding."""

import dataclasses
import itertools
import re
import time

import numpy as np
import pytest

from gpu.interpreter import Fault, Gpu, Host, HostError, Trap, to_bf16

pytestmark = pytest.mark.cpu
NAN, BEFORE = 0x7FFF, 2**32 - 1  # flags and counters wrap at their first step
TIMEOUT_NS = 5 * 10**9


@dataclasses.dataclass(frozen=True)
class Case:
    ranks: int
    rank: int
    samples: int
    ends: tuple  # where each piece ends, in tokens
    width: int  # the features of the tensor that is gathered or scattered
    features: tuple  # each weight's size along its other dimension
    clusters: int = 66
    columns: int = 256
    n_major: bool = False
    float16: bool = False
    bias: bool = True
    keep: bool = True

    @property
    def rows(self):
        return self.ends[-1] // self.samples

    def tokens(self, piece):
        return slice((0, *self.ends)[piece], self.ends[piece])

    def bits(self, values):
        return values.astype(np.float16).view(np.uint16) if self.float16 else to_bf16(values)

    def numbers(self):
        kernel = [self.float16, self.n_major, self.columns, self.clusters]
        shards = [self.rank, self.ranks, self.samples, self.rows, self.width, len(self.ends)]
        return [*kernel, *shards, len(self.features)], list(self.ends)

    def by_sample(self, by_rank):
        return by_rank.reshape(self.ranks, self.samples, self.rows, -1).swapaxes(0, 1)

    def weight(self, gpu, values):
        """`values` is [k, n]. Its rows are padded with NaN, which no load may reach."""
        stored = np.pad(self.bits(values if self.n_major else values.T), ((0, 0), (0, 8)), constant_values=NAN)
        return [gpu.array(stored), stored.shape[1]]


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def unwritten(gpu, *shape):
    return gpu.array(np.full(shape, NAN, np.uint16))


@pytest.fixture
def host():
    return Host("gemm.cpp", "fused_gemm")


def gathers_exactly(host, case, dead=None, check_fences=True, gpu=None):
    gpu = gpu or Gpu(seed=case.width)
    shards = integers(case.ranks, case.ends[-1], case.width)
    landed, own = unwritten(gpu, *shards.shape), gpu.array(case.bits(shards[case.rank]))
    flags = gpu.array(np.full((case.ranks, 64), BEFORE, np.uint32))
    sources = [(case.rank - step) % case.ranks for step in range(1, case.ranks)]
    pending = [(shard, piece) for shard in sources if shard != dead for piece in range(len(case.ends))]

    def deliver():
        if not pending:
            gpu.now += 10**9
            return False
        shard, piece = pending.pop(0)
        landed[shard, case.tokens(piece)] = case.bits(shards[shard, case.tokens(piece)])
        flags[shard, 0] = (BEFORE + piece + 1) % 2**32
        return True

    def check(load):
        if load.base == landed.ctypes.data:
            shard, sample = divmod(load.corner[2], case.samples)
            end = sample * case.rows + min(load.corner[1] + load.shape[1], case.rows)
            seen = (load.acquired.get(flags[shard].ctypes.data, BEFORE) - BEFORE) % 2**32
            if end > (0, *case.ends)[seen]:
                raise Fault(f"rank {shard}'s tokens were loaded without an acquire and a proxy fence")

    gpu.on_idle, gpu.on_bulk_load = deliver, check if check_fences else None
    whole = case.by_sample(shards)
    kept = unwritten(gpu, *whole.shape) if case.keep else None
    results, weights = [(kept, whole)] * case.keep, []
    for index, features in enumerate(case.features):
        weight, out = integers(case.width, features) + index, unwritten(gpu, *whole.shape[:3], features)
        bias = integers(features) if case.bias and index != 1 else None
        weights += [*case.weight(gpu, weight), None if bias is None else gpu.array(case.bits(bias)), out, features]
        results.append((out, whole @ weight + (0 if bias is None else bias)))
    host.call(gpu, "gather", *case.numbers(), weights, landed, own, kept, flags, 64, BEFORE, TIMEOUT_NS)
    return all(np.array_equal(actual, case.bits(expected)) for actual, expected in results)


def scatters_exactly(host, case):
    """Whether the partial sums are right, and each piece was already right when its counter became complete."""
    gpu, pieces = Gpu(seed=case.width), len(case.ends)
    terms, growth = unwritten(gpu, case.ranks, case.ends[-1], case.width), gpu.array(np.zeros(pieces, np.int64))
    counters = gpu.array(np.full((case.ranks, pieces), BEFORE, np.uint32))
    expected, weights = 0, []
    for index, features in enumerate(case.features):
        x, weight = integers(case.ranks, case.ends[-1], features), integers(features, case.width) + index
        weights += [*case.weight(gpu, weight), None, gpu.array(case.bits(case.by_sample(x))), features]
        expected += x @ weight
    sent = np.full_like(terms, NAN)

    def copy_engine(write):
        step, piece = divmod((write.address - counters.ctypes.data) // 4, pieces)
        if (write.semantics, write.scope) != ("release", "sys"):
            raise Fault("a counter was raised without a release to the system")
        if write.value == (BEFORE + int(growth[piece])) % 2**32:
            place = (case.rank + 1 + step) % case.ranks, case.tokens(piece)
            sent[place] = terms[place]

    gpu.on_write = copy_engine
    host.call(gpu, "scatter", *case.numbers(), weights, terms, counters, growth)
    assert (counters[:-1] == (BEFORE + growth) % 2**32).all() and (counters[-1] == BEFORE).all()
    sent[case.rank] = terms[case.rank]
    return np.array_equal(sent, case.bits(expected)) and np.array_equal(terms, sent)


DEEP = Case(2, 0, 1, (128,), 584, (584,), clusters=1, columns=128)  # deeper than the stages
CASES = {
    "one token": Case(1, 0, 1, (1,), 8, (8,), clusters=2),
    "pieces inside tiles": Case(2, 1, 1, (100, 300), 136, (264,), clusters=2),
    "8 ranks": Case(8, 3, 1, (5, 37), 72, (136,), clusters=5, columns=128, keep=False),
    "q, k and v": Case(3, 2, 1, (30,), 72, (136, 8, 72), clusters=4, columns=128),
    "a batch": Case(2, 0, 3, (100, 140, 390), 16, (24,), clusters=3, columns=128, bias=False),
    "rows past a warp's reach": Case(2, 1, 2, (6,), 1048, (8,), clusters=2, columns=128, n_major=True),
    "deep": DEEP,
}
# Each of the eight kernels, with an odd number of tiles in a column.
for float16, n_major, columns in itertools.product((False, True), (False, True), (128, 256)):
    name = f"{'float16' if float16 else 'bfloat16'}, {'n' if n_major else 'k'}-major, {columns}"
    CASES[name] = Case(3, 1, 1, (70,), 136, (72, 136), 2, columns, n_major, float16)
on_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@on_cases
def test_a_gather_is_exact(host, case):
    assert gathers_exactly(host, case)


@on_cases
def test_a_scatter_is_exact(host, case):
    assert scatters_exactly(host, case)


def test_a_dead_peer_is_named(host, capfd):
    """This must run before the other tests that trap, since a process reports only its first timeout."""
    with pytest.raises(Trap):
        gathers_exactly(host, Case(2, 0, 1, (8,), 8, (8,), clusters=1), dead=1)
    printed, deadline = "", time.monotonic() + 10
    while "rank 0 timed out" not in printed and time.monotonic() < deadline:  # a thread of the host code prints it
        time.sleep(0.05)
        printed += capfd.readouterr().err
    assert "rank 0 timed out in the fused GEMM, waiting for piece 0 from rank 1" in printed


def without_trap(text, index):
    """Removes the timeout from one of the two waits of each kernel in the PTX."""
    count = itertools.count()
    assert text.count("trap;") % 2 == 0
    return re.sub(r"trap;", lambda trap: "STUCK: bra STUCK;" if next(count) % 2 == index else trap[0], text)


@pytest.mark.parametrize("other_wait", [0, 1])
@pytest.mark.parametrize("dead", [0, 2])
def test_each_wait_for_a_dead_peer_traps_by_its_timeout(host, other_wait, dead):
    """The warp that loads has one wait for peers, and the warps that copy have another."""
    host.edit(lambda text: without_trap(text, other_wait))
    gpu = Gpu()
    with pytest.raises(Trap):
        gathers_exactly(host, Case(3, 1, 1, (4,), 8, (8,), clusters=2, columns=128), dead=dead, gpu=gpu)
    assert (
        TIMEOUT_NS < gpu.now < TIMEOUT_NS + 3 * 10**9
    )  # the kernel waits a second more, for its message to be printed


@pytest.mark.parametrize("run", [gathers_exactly, scatters_exactly])
@pytest.mark.parametrize("failure", ["refuse_tensor_maps", "hide_driver"])
def test_a_descriptor_that_cannot_be_encoded_is_an_error_before_the_launch(host, run, failure):
    setattr(host, failure, True)
    with pytest.raises(HostError, match="refuses a TMA descriptor"):
        run(host, DEEP)


# name: (the operation, a pattern in the PTX, what replaces it, and the rule that breaks or None for wrong values)
FAULTS = {
    "no proxy fence": (gathers_exactly, "fence.proxy.async.global;", "", "without an acquire and a proxy fence"),
    "a relaxed flag": (gathers_exactly, "ld.acquire.sys", "ld.relaxed.sys", "without an acquire and a proxy fence"),
    "no wait for stores": (gathers_exactly, r"cp.async.bulk.wait_group.read \d+;", "", "before a bulk store had read"),
    "a stage released early": (
        gathers_exactly,
        "wgmma.wait_group.sync.aligned 1;",
        "wgmma.wait_group.sync.aligned 3;",
        None,
    ),
    "counted once shared memory is read": (
        scatters_exactly,
        "async.bulk.wait_group 0",
        "async.bulk.wait_group.read 0",
        None,
    ),
    "a relaxed count": (scatters_exactly, "red.release.sys", "red.relaxed.sys", "without a release to the system"),
    "a count for this GPU alone": (scatters_exactly, "red.release.sys", "red.release.gpu", "without a release to the"),
}


@pytest.mark.parametrize(("run", "pattern", "replacement", "rule"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(host, run, pattern, replacement, rule):
    host.edit(lambda text: re.sub(pattern, replacement, text))
    if rule is None:
        assert not run(host, DEEP)
        return
    with pytest.raises(Fault, match=rule):
        run(host, DEEP)


@pytest.mark.parametrize("wait", [0, 1])
def test_a_flag_that_is_always_ready_spoils_the_product_or_the_copy(host, wait):
    def edit(text):
        pattern, count = r"ld.acquire.sys.global.u32 (%r\d+), [^;]*;", itertools.count()
        copies = len(re.findall(pattern, text)) // max(text.count("trap;"), 1)  # nvcc peels each wait's first load

        def ready(load):
            return f"mov.u32 {load[1]}, 1000;" if next(count) // copies % 2 == wait else load[0]

        return re.sub(pattern, ready, text)

    host.edit(edit)
    assert not gathers_exactly(host, DEEP, check_fences=False)
