"""The softmax kernels' PTX on the interpreter, against torch's autograd in float64."""

import itertools
import re

import numpy as np
import pytest
import torch

from gpu.interpreter import Gpu, Host, from_bf16, to_bf16
from support import soak

pytestmark = pytest.mark.cpu
# name: (cuda::Dtype, conversion to its bits, conversion back, one rounding's relative error, values in 16 bytes)
DTYPES = {
    "float64": (0, np.float64, np.asarray, 2**-53, 2),
    "float32": (1, np.float32, np.asarray, 2**-24, 4),
    "bfloat16": (2, to_bf16, from_bf16, 2**-8, 8),
    "float16": (3, np.float16, np.asarray, 2**-11, 8),
}
STATISTICS = ["log_prob", "mean_log_prob", "entropy", "log_sum_squares", "is_top", "top", "log_total", "weight"]
SCALE, CAP, FILLER = 0.7, 6.0, 77
KINDS = ["tied before", "masked", "tied after", "ignored", "nan"]


def rows_of(kinds, classes, detailed, random):
    """Logits, targets from the last class to the first, and the gradients of the first three statistics."""
    logits, upstream = random.uniform(-4, 4, (len(kinds), classes)), random.uniform(-2, 2, (len(kinds), 3))
    targets = np.linspace(classes - 1, 0, len(kinds)).astype(np.int64)
    upstream[:, 1:] *= detailed
    for row, target, above, kind in zip(logits, targets, upstream, kinds):
        if kind == "masked":
            row[(np.arange(classes) < classes // 3) & (np.arange(classes) != target)] = -np.inf
        elif kind in ("ignored", "nan"):
            row[classes // 2] = np.nan
            above *= kind == "nan"
        else:
            row[target] = row[np.clip(target + (1 if kind == "tied after" else -1), 0, classes - 1)] = 5
    return logits, targets, upstream


def reference(logits, targets, upstream, weights, cap):
    """Returns the statistics, the gradient, and the sizes of the gradient's terms, which bound its rounding error."""
    logits, targets, upstream, weights = map(torch.tensor, (logits, targets, upstream, weights))
    logits.requires_grad_()
    z = cap * torch.tanh(SCALE * logits / cap) if cap else SCALE * logits
    log_p, (top, first) = z.log_softmax(1), z.max(1)
    p, finite, share = log_p.exp(), log_p.masked_fill(log_p.isinf(), 0), weights / weights.sum()
    hit = torch.arange(len(weights)) == targets[:, None]
    columns = [log_p[hit], (log_p * share).sum(1), -(p * finite).sum(1), p.square().sum(1).log()]
    columns += [(first == targets).double(), top, z.logsumexp(1) - top, weights.sum().expand(len(z))]
    statistics = torch.stack(columns, 1)
    statistics[:, :3].backward(upstream)
    gradient = logits.grad.masked_fill((upstream == 0).all(1, keepdim=True), 0)
    size = 1 + top.abs()[:, None] + finite.abs()  # bounds the relative error of p
    factors = torch.stack([hit + p * size, share + p * size, p * size * (1 + finite.abs() + columns[2][:, None])], 1)
    terms = SCALE * (upstream.abs()[..., None] * factors).sum(1).nan_to_num()
    return [each.detach().numpy() for each in (statistics, gradient, terms)]


def assert_within(name, values, expected, allowed):
    with np.errstate(invalid="ignore"):
        close = np.isfinite(expected) & (np.abs(values - expected) <= allowed)
    right = close | (values == expected) | (np.isnan(values) & np.isnan(expected))
    assert right.all(), f"{name} at {np.argwhere(~right)[0]} is {values[~right][0]}, not {expected[~right][0]}"


def check(dtype, classes, capped, detailed, weighted, in_place, kinds=KINDS, host=None):
    """`classes` has a number for each rank. Rows start at every distance from a 16-byte boundary."""
    code, narrow, widen, roundoff, _ = DTYPES[dtype]
    wide, wide_roundoff = (np.float64, 2**-53) if dtype == "float64" else (np.float32, 2**-24)
    host, gpu, random = host or Host("softmax.cpp", "cuda_kernels"), Gpu(), np.random.default_rng(0)
    rows, transform = len(kinds), np.array([SCALE, CAP * capped])
    logits, targets, upstream = rows_of(kinds, sum(classes), detailed, random)
    logits, upstream = narrow(logits), gpu.array(wide(upstream))
    weights = wide(random.uniform(0.25, 2, sum(classes)) if weighted else np.ones(sum(classes)))
    exact = widen(logits).astype(np.float64), targets, np.float64(upstream), np.float64(weights)
    expected, expected_gradient, terms = reference(*exact, transform[1])

    def padded(count, pitch):
        return gpu.array(narrow(np.full((rows, pitch), FILLER))), slice(1, count + 1)

    sums, shards = gpu.array(np.full((len(classes), rows, 8), np.nan, wide)), []
    for first, count, own_sums in zip(np.cumsum([0, *classes]), classes, sums):
        memory, used = padded(count, (count + 2) | 1)
        memory[:, used] = logits[:, first : first + count]
        own = gpu.array(targets - first), gpu.array(weights[first : first + count]) if weighted and count else None
        shard = [rows, count, memory.shape[1], code, memory[:, 1:], *own, transform]
        host.call(gpu, "sum", shard, detailed, own_sums)
        shards.append((shard, memory, used, count))
    statistics = gpu.array(np.full((rows, 8), np.nan, wide))
    host.call(gpu, "merge", rows, len(classes), int(dtype != "float64"), sums, statistics)

    size = 1 + np.abs(expected[:, 5]) + expected[:, 6]
    for column, name in enumerate(STATISTICS):
        if detailed or name in ("log_prob", "top", "log_total"):
            known = ~np.isnan(size) if name in ("is_top", "top", "weight") else slice(None)
            allowed = 8 * wide_roundoff * (size + np.abs(expected[:, column]))
            assert_within(name, statistics[known, column], expected[known, column], allowed[known])

    parts = []
    for shard, memory, used, count in shards:
        out = memory if in_place else padded(count, memory.shape[1] + 1)[0]  # later rows are aligned differently
        host.call(gpu, "gradient", shard, statistics, upstream, out[:, 1:], out.shape[1])
        assert (np.delete(widen(out), used, 1) == FILLER).all(), "a value between rows was written"
        parts.append(widen(out)[:, used])
    allowed = roundoff * np.abs(expected_gradient) + 8 * wide_roundoff * terms + 2**-25 * (dtype == "float16")
    assert_within("gradient", np.hstack(parts), expected_gradient, allowed)


def variants():
    """CI takes each dtype with and without a cap, and each option both ways."""
    usual = {
        "float64": [(0, 1, 1, 1), (1, 0, 0, 0)],
        "float32": [(0, 0, 0, 0), (1, 1, 0, 1)],
        "bfloat16": [(0, 0, 0, 1), (1, 1, 1, 0)],
        "float16": [(0, 1, 0, 0), (1, 0, 0, 1)],
    }
    for dtype, options in itertools.product(DTYPES, itertools.product((False, True), repeat=4)):
        yield (dtype, *options) if options in usual[dtype] else soak(dtype, *options)


@pytest.mark.parametrize(("dtype", "capped", "detailed", "weighted", "in_place"), list(variants()))
def test_statistics_and_gradient_are_right_within_rounding(dtype, capped, detailed, weighted, in_place):
    check(dtype, [1, 3 * DTYPES[dtype][-1] + 2], capped, detailed, weighted, in_place)


def test_ranks_without_classes_and_a_single_class():
    check("bfloat16", [0, 1, 0], False, True, True, True)


@pytest.mark.parametrize("capped", [False, soak(True)])
@pytest.mark.parametrize("dtype", [name if name == "bfloat16" else soak(name) for name in DTYPES])
def test_several_warps_and_rounds_of_loads(dtype, capped):
    check(dtype, [549 * DTYPES[dtype][-1] + 3], capped, True, capped, True, KINDS[:3])


@pytest.mark.parametrize(
    ("old", "new"),
    [(r"bar\.sync\s+0;", ""), ("0f3FB8AA3B", "0f3FB8AB3B"), ("0fC47A0000", "0fFF800000")],
    ids=["missing barrier", "log2(e) to 5 digits", "0 times -inf"],
)
def test_a_planted_fault_is_caught(old, new):
    host = Host("softmax.cpp", "cuda_kernels")
    host.edit(lambda module: re.sub(old, new, module) if "sum_rows_kernel" in module else module)
    with pytest.raises(AssertionError, match=r" is .*, not "):
        check("float32", [1100], False, True, False, True, KINDS[:2], host)
