"""The norms' backward pass in thread-block clusters: its PTX on the interpreter, and the host code that chooses it."""

import itertools
import re

import numpy as np
import pytest

from gpu.interpreter import Fault, Gpu, Host, HostError, from_bf16, to_bf16
from support import soak

pytestmark = pytest.mark.cpu
# name: (cuda::Dtype, conversion to its bits, conversion back)
DTYPES = {
    "float64": (0, np.float64, np.asarray),
    "float32": (1, np.float32, np.asarray),
    "bfloat16": (2, to_bf16, from_bf16),
    "float16": (3, np.float16, np.asarray),
}
DEVICES = itertools.count(1)


@pytest.fixture
def host():
    """Each test gets a new device index, since the host code caches which clusters fit on each device."""
    host = Host("norm_cluster.cpp", "cuda_kernels")
    host.device = next(DEVICES)
    return host


def fit(host, blocks, clusters):
    """Makes the device report room for `clusters` clusters of `blocks` blocks, and for none of another size."""
    host.clusters_that_fit = lambda size, threads: clusters if size == blocks else 0


def plan(host, width, dtype="bfloat16", rows=1000, x=16, one_pass=True):
    """Returns the blocks of a cluster and the rows of partials. No tensor is read."""
    result = np.zeros(2, np.int64)
    host.call(Gpu(), "plan", [rows, width, width, True, DTYPES[dtype][0], False, one_pass, x, *[16] * 6], result)
    return tuple(result)


class Case:
    """Small integers and powers of two, with a power of two in place of the width in the means. No step but the last
    rounds, so the results have one right value in any order of summing. `exact=False` takes normal values."""

    def __init__(self, rows, width, dtype, *, centred=True, weight=True, bias=True, wide=False, exact=True):
        random, summing = np.random.default_rng(width), "float64" if dtype == "float64" else "float32"

        def draw(kind, *shape):
            _, narrow, widen = DTYPES[kind]
            values = random.integers(-2, 3, shape) if exact else random.normal(1, 1, shape)
            return widen(narrow(values.astype(np.float64))).astype(np.float64)

        parameters, divisor = summing if wide else dtype, 4096 if exact else width
        x, dy, gain = draw(dtype, rows, width), draw(dtype, rows, width), draw(parameters, width) if weight else 1
        mean, scale = centred * draw(summing, rows, 1), 2.0 ** random.integers(-1, 2, (rows, 1))
        normed, scaled = (x - mean) * scale, dy * gain
        shift, slope = (values.sum(1, keepdims=True) / divisor for values in (centred * scaled, scaled * normed))

        self.sizes = [rows, width, divisor, centred, DTYPES[dtype][0], wide, True]
        self.inputs = [(dtype, x), (parameters, gain) if weight else None, (dtype, dy)]
        self.inputs.append((summing, np.hstack([mean, scale])))
        self.outputs = [(dtype, (scaled - shift - normed * slope) * scale)]
        self.outputs.append((parameters, (dy * normed).sum(0)) if weight else None)
        self.outputs.append((parameters, dy.sum(0)) if bias else None)
        self.partial_row = (weight or bias) and DTYPES[summing][1](np.full((1 + bias, width), np.nan))

    def run(self, host, seed=0, slow_rank=None, misalign_dx=False):
        """Returns (the dtype, ours, the truth) for each gradient."""
        gpu = Gpu(seed)
        gpu.slow_rank = slow_rank
        inputs = [pair and gpu.array(DTYPES[pair[0]][1](pair[1])) for pair in self.inputs]
        outputs = [pair and gpu.array(DTYPES[pair[0]][1](pair[1] * np.nan)) for pair in self.outputs]
        if misalign_dx:
            outputs[0] = gpu.array(np.resize(outputs[0], outputs[0].size + 1))[1:].reshape(outputs[0].shape)
        words, planned = [*self.sizes, *inputs, *outputs], np.zeros(2, np.int64)
        host.call(gpu, "plan", words, planned)
        partials = None if self.partial_row is False else gpu.array([self.partial_row] * planned[1])
        host.call(gpu, "backward", words, partials)
        return [(pair[0], DTYPES[pair[0]][2](ours), pair[1]) for pair, ours in zip(self.outputs, outputs) if pair]

    def is_exact(self, host, **options):
        results = self.run(host, **options)
        return all(np.array_equal(ours, DTYPES[kind][2](DTYPES[kind][1](truth))) for kind, ours, truth in results)


def launched(host):
    return [(re.search(r"norm_[a-z]+_kernel", name)[0], grid[0], cluster[0]) for name, grid, cluster in host.launches]


RMS = {"centred": False, "bias": False}
FROZEN = {"weight": False, "bias": False}
EVERY_KERNEL = itertools.product(DTYPES, [{}, RMS])


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "blocks", "clusters", "options"),
    [
        (3, 8200, "bfloat16", 2, 1, {}),
        (3, 8264, "float16", 3, 2, RMS | {"wide": True}),
        (1, 8196, "float32", 8, 4, {"centred": False}),  # the last two blocks have no columns
        (2, 4098, "float64", 5, 1, {"bias": False}),
        (1, 16904, "bfloat16", 3, 1, FROZEN),  # over 32 warps
        (0, 8200, "float16", 2, 3, {}),
        *[soak(7, 8192 + 520, dtype, 4, 2, options) for dtype, options in EVERY_KERNEL],
        *[soak(3, 7000 * n + 8, "bfloat16", n, 1, {"wide": True}) for n in range(2, 8)],
        soak(3, 65536, "bfloat16", 8, 1, RMS),
        soak(2, 65536, "float32", 8, 1, {"weight": False}),
        soak(2, 32768, "float64", 8, 1, {}),
    ],
)
def test_the_gradients_are_exact(host, rows, width, dtype, blocks, clusters, options):
    fit(host, blocks, clusters)
    assert Case(rows, width, dtype, **options).is_exact(host)
    first, *others = launched(host)
    assert first == ("norm_cluster_kernel", blocks * min(clusters, max(rows, 1)), blocks)
    assert [name for name, *_ in others] == ["norm_parameters_kernel"] * (options != FROZEN)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        ("float32", 1e-6),
        *[soak(*case) for case in [("float64", 1e-14), ("bfloat16", 2**-8), ("float16", 2**-11)]],
    ],
)
def test_normal_values_are_right_within_rounding(host, dtype, tolerance):
    fit(host, 3, 1)
    results = Case(2, 8216, dtype, exact=False).run(host)
    for _, ours, truth in results:
        assert np.abs(ours - truth).max() <= tolerance * np.abs(truth).max()


def test_the_order_in_which_the_sums_land_changes_no_bit(host):
    fit(host, 2, 1)
    case = Case(1, 8216, "float32", exact=False, **FROZEN)
    ((_, first, _),), ((_, second, _),) = case.run(host), case.run(host, seed=1, slow_rank=0)
    assert np.array_equal(first, second)


@pytest.mark.parametrize(("blocks", "seed"), [(2, 0), *[soak(2 + n % 3, n) for n in range(1, 9)]])
def test_the_others_do_not_overwrite_the_sums_of_a_slow_block(host, blocks, seed):
    """Five rows are enough to reuse both buffers of sums, in both phases of their barriers."""
    fit(host, blocks, 1)
    assert Case(5, 8200, "bfloat16", **FROZEN).is_exact(host, seed=seed, slow_rank=1)


@pytest.mark.soak
def test_a_misaligned_result_takes_two_passes_with_the_rows_planned_for_clusters(host):
    fit(host, 2, 3)
    assert Case(4, 8200, "bfloat16").is_exact(host, misalign_dx=True)
    assert launched(host)[0] == ("norm_sums_kernel", 3, 0)


OPENING = r"barrier.cluster.arrive.release;[^;]*barrier.cluster.wait.acquire;"
CLOSING = r"barrier.cluster.arrive.relaxed;[^;]*barrier.cluster.wait.acquire;"
WAIT = r"mbarrier.try_wait[^;]*;"


def plant(host, pattern, replacement):
    host.edit(lambda text: re.sub(pattern, replacement, text))
    fit(host, 2, 1)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (OPENING, "", "since its init|before its init"),
        (CLOSING, "", "exited with its st.async in flight"),
        (WAIT, "ret;", "exited|in flight"),
        (r"mbarrier.arrive.expect_tx[^;]*;", "", "at .*(try_wait|selp)"),
    ],
    ids=["no cluster barrier at the start", "none at the end", "an early exit", "no arrival"],
)
def test_a_planted_fault_breaks_a_rule(host, pattern, replacement, message):
    plant(host, pattern, replacement)
    with pytest.raises(Fault, match=message):
        Case(1, 8200, "bfloat16", **FROZEN).run(host, slow_rank=1)


def spoils(host, rows):
    try:
        return not Case(rows, 8200, "bfloat16", **FROZEN).is_exact(host, slow_rank=1)
    except Fault:
        return True


@pytest.mark.parametrize(
    ("pattern", "replacement", "rows"),
    [
        (WAIT, "setp.eq.u32 p, 0, 0;", 1),
        (r"(mbarrier.try_wait[^;]*), %r\d+;", r"\1, 0;", 3),
        ("cp.async.wait_group 1;", "cp.async.wait_group 2;", 1),
        (r"mapa.shared::cluster.u32 (%r\d+, %r\d+), %r\d+;", r"mov.u32 \1;", 1),
    ],
    ids=["no wait for the sums", "a phase that never turns", "no wait for the row", "sums that stay in their block"],
)
def test_a_planted_fault_spoils_the_gradient(host, pattern, replacement, rows):
    plant(host, pattern, replacement)
    assert spoils(host, rows)


@pytest.mark.parametrize("dtype", DTYPES)
def test_clusters_take_the_aligned_rows_that_one_block_cannot_hold_and_eight_can(host, dtype):
    block = 4096 if dtype == "float64" else 8192
    assert [plan(host, width, dtype) for width in (block + 8, 2 * block, 8 * block)] == [(2, 66), (2, 66), (8, 16)]
    assert plan(host, 2 * block, dtype, rows=5) == (2, 5)
    for width in (block, block + 1, 8 * block + 8):
        assert plan(host, width, dtype) == (0, 2)
    assert plan(host, 2 * block, dtype, x=8) == plan(host, 2 * block, dtype, one_pass=False) == (0, 2)


def test_the_size_is_the_smallest_of_which_the_most_fit_and_is_found_once(host):
    asked = []

    def by_registers(blocks, threads):
        asked.append(blocks)
        return 132 * (512 // threads) // blocks

    host.clusters_that_fit = by_registers
    for _ in range(2):
        assert [plan(host, width) for width in (16384, 12288, 40960)] == [(2, 66), (3, 88), (5, 26)]
    assert asked == [*range(2, 9), *range(2, 9), *range(5, 9)]


@pytest.mark.parametrize(
    "settings",
    [{"major": 8}, {"major": 10}, {"ptx_version": 80}, {"clusters_that_fit": lambda *_: 0}],
    ids=["Ampere", "Blackwell on Hopper's PTX", "Hopper on Ampere's PTX", "no cluster fits"],
)
def test_no_clusters_where_they_cannot_run(host, settings):
    vars(host).update(settings)
    assert plan(host, 16384) == (0, 2)


def test_a_failed_query_is_reported_and_not_remembered(host):
    host.clusters_that_fit = lambda *_: -1
    with pytest.raises(HostError):
        plan(host, 16384)
    fit(host, 4, 7)
    assert plan(host, 16384) == (4, 7)


def test_a_failed_launch_is_not_followed_by_another(host):
    host.edit(lambda text: re.sub(r"\.maxntid 512", ".maxntid 32", text))
    with pytest.raises(Fault, match="launch refused"):
        Case(1, 8200, "bfloat16").run(host)
    assert [name for name, *_ in launched(host)] == ["norm_cluster_kernel"]
