"""The fused GEMM alone: its scheduler on the host, what ptxas made of it, and its values on a Hopper GPU."""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch._C._distributed_c10d import _SymmetricMemory

from fusedtp.native import builder

from support import DEVICE, emulator
from support.compiling import CSRC, compile_cached

BINARY = builder.find_or_build()
BUILT = BINARY.stem.endswith("-cutlass")
ORDER = CSRC / "kernels" / "fused" / "tile_order.h"
CHECKS = Path(__file__).with_name("tile_order_checks.cpp")
TIMEOUT_MS = 10_000

needs_kernel = pytest.mark.skipif(
    not (BUILT and DEVICE == "cuda" and torch.cuda.get_device_capability()[0] == 9),
    reason="needs a Hopper GPU and nvidia-cutlass",
)


@pytest.mark.cpu
@pytest.mark.background
def test_the_scheduler_keeps_its_promises():
    options = ["-O1", "-Wall", "-Wextra", "-fsanitize=undefined", "-fno-sanitize-recover=all", f"-I{CSRC}", CHECKS]
    done = subprocess.run([compile_cached("tile_order", options, [ORDER, CHECKS])], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


# name: (the text in tile_order.h, what replaces it, the complaint)
FAULTS = {
    "short-band": ("height_ - above < band_ ? height_ - above : band_", "band_", "not visited once|order of the ring"),
    "from-rank-0": ("rank + ranks - step", "step", "order of the ring"),
    "own-shard-first": ("rank + 1 + step", "rank + step", "order of the ring"),
    "filler-with-rows": ("0, shards.tiles_in_sample(), column", "0, 0, column", "a filler tile has rows"),
    "first-piece-only": ("piece <= last;", "piece <= shards.piece_of(tile.begin);", "counted for a wrong piece"),
    "one-tile-short": ("piece_ends[piece - 1] : 0) + 1;", "piece_ends[piece - 1] : 0);", "a counter ends elsewhere"),
    "piece-end-included": ("piece_ends[piece] <= token", "piece_ends[piece] < token", "wrong piece|before its flags"),
    "one-piece-early": ("if (landed_ > piece) break", "if (landed_ >= piece) break", "before its flags"),
    "stale-reading": ("shard == shard_ && ", "", "before its flags|without a fence"),
    "no-wrap": (
        "static_cast<int32_t>(machine.acquire(flag) - arrivals.before[shard])",
        "std::max<int64_t>(0, int64_t{machine.acquire(flag)} - arrivals.before[shard])",
        "live peer|more than the tile needs",
    ),
    "no-fence": ("machine.fence_loads();", "", "without a fence"),
    "no-timeout": ("if (late)", "if (false)", "for ever"),
}


@pytest.mark.cpu
@pytest.mark.background
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_in_the_scheduler_is_caught(fault, tmp_path):
    old, new, complaint = FAULTS[fault]
    assert ORDER.read_text().count(old) == 1
    edited = tmp_path / ORDER.relative_to(CSRC)
    edited.parent.mkdir(parents=True)
    edited.write_text(ORDER.read_text().replace(old, new))
    program = tmp_path / "checks"
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++20", f"-I{tmp_path}", CHECKS, "-o", program], check=True)
    assert re.search(complaint, subprocess.run([program], capture_output=True, text=True).stdout)


def slowdowns(report):
    sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert len(sizes) >= 3 * report.count("Compiling entry function") > 0
    found = {
        "local memory": any(map(int, sizes)),
        "serialised wgmma": "instructions are serialized" in report,
        "ignored setmaxnreg": re.search("setmaxnreg'? ignored", report),
    }
    return {name for name, present in found.items() if present}


@pytest.mark.cpu
@pytest.mark.skipif(not BUILT, reason="needs nvcc and nvidia-cutlass")
def test_the_built_kernels_neither_spill_nor_serialise():
    report = BINARY.with_suffix(".ptxas").read_text()
    assert len(re.findall(r"entry function '\w+fused_gemm_kernel\w+' for 'sm_90a'", report)) == 8
    assert not slowdowns(report)


@pytest.mark.cpu
@pytest.mark.background
@pytest.mark.skipif(not BUILT or builder.find_toolkit() is None, reason="needs nvcc and nvidia-cutlass")
@pytest.mark.parametrize(
    ("fault", "expected"),
    [("NOTHING", set()), ("ASSERT", {"serialised wgmma"}), ("ARRAY", {"local memory"})],
)
def test_a_planted_slowdown_is_caught(fault, expected, tmp_path):
    options = ["-gencode=arch=compute_90a,code=sm_90a", "-cubin", "-Xptxas=-v", f"-DPLANT_{fault}"]
    compile_ = [
        builder.find_toolkit().nvcc,
        *options,
        Path(__file__).with_name("small_wgmma.cu"),
        "-o",
        tmp_path / "kernel",
    ]
    subprocess.run(["sh", ORDER.with_name("keep_report.sh"), *compile_], check=True)
    assert slowdowns((tmp_path / "kernel.ptxas").read_text()) == expected


@pytest.mark.cpu
def test_cpu_tensors_are_refused():
    a, flags = torch.ones(1, 1, 8, 8, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"needs .* a Hopper GPU.* on cpu"):
        torch.ops.fusedtp.flagged_gemm(a, [a[0, 0]], [None], flags, 0, [8], [0], TIMEOUT_MS)


def integers(*shape, dtype):
    """Small random integers. Their sums are exact in float32, so a result has one right rounding."""
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


def weight_of(k, n, n_major, dtype):
    """A [k, n] weight that is a view of a padded tensor."""
    return integers(k, n + 8, dtype=dtype)[:, :n] if n_major else integers(n, k + 8, dtype=dtype)[:, :k].T


def gathered(shards, weights, biases):
    whole = shards.transpose(0, 1)
    products = [whole.double() @ w.double() + (0 if b is None else b.double()) for w, b in zip(weights, biases)]
    return [product.to(whole.dtype) for product in products] + [whole]


def all_equal(actual, expected):
    return all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


# (ranks, rank, samples, piece ends, the width of the gathered or scattered tensor, each weight's other size)
CASES = [
    (1, 0, 1, [1], 8, [8]),
    (8, 3, 1, [5, 37], 72, [264]),
    (3, 2, 5, [100, 555, 700], 200, [520, 8, 136]),
    (4, 0, 2, [512, 1024], 1024, [2048, 1024]),
    (2, 1, 1, [*range(47, 3009, 47)], 128, [2056]),
]
on_cases = pytest.mark.parametrize(("ranks", "rank", "samples", "ends", "width", "features"), CASES)
waits_on_device = emulator.lacks("kernel that waits while the host goes on")
on_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
LAYOUTS_AND_TILES = list(itertools.product((False, True), (128, 256)))


@pytest.mark.gpu
@needs_kernel
@on_cases
@on_dtypes
def test_a_gather_with_the_flags_set(ranks, rank, samples, ends, width, features, dtype):
    shards = integers(ranks, samples, ends[-1] // samples, width, dtype=dtype)
    flags = torch.full((ranks, 32), len(ends), dtype=torch.int32, device="cuda")[:, 0]
    for n_major, tile in LAYOUTS_AND_TILES:
        weights = [weight_of(width, n, n_major, dtype) for n in features * (1 + n_major)]  # more than one launch takes
        biases = [None if (i + n_major) % 2 else integers(w.size(1), dtype=dtype) for i, w in enumerate(weights)]
        outs = torch.ops.fusedtp.flagged_gemm(
            shards, weights, biases, flags, rank, ends, [0] * ranks, TIMEOUT_MS, tile, True
        )
        assert all_equal(outs, gathered(shards, weights, biases))


@pytest.mark.gpu
@needs_kernel
@on_cases
@on_dtypes
def test_a_scatter_counts_as_far_as_it_says(ranks, rank, samples, ends, width, features, dtype):
    ins = [integers(samples, ranks, ends[-1] // samples, k, dtype=dtype) for k in features]
    for n_major, tile in LAYOUTS_AND_TILES:
        weights = [weight_of(k, width, n_major, dtype) for k in features]
        counters = torch.full(((ranks - 1) * len(ends),), -1, dtype=torch.int32, device="cuda")
        terms, growth = torch.ops.fusedtp.counted_gemm(ins, weights, counters, rank, ends, tile)
        assert torch.equal(terms.transpose(0, 1), sum(x.double() @ w.double() for x, w in zip(ins, weights)).to(dtype))
        assert (counters + 1).tolist() == growth and all(growth)


@pytest.mark.gpu
@waits_on_device
@needs_kernel
@on_cases
@on_dtypes
def test_a_gather_with_late_flags(ranks, rank, samples, ends, width, features, dtype):
    whole = integers(ranks, samples, ends[-1] // samples, width, dtype=dtype)
    weights, biases = (
        [weight_of(width, n, False, dtype) for n in features],
        [integers(n, dtype=dtype) for n in features],
    )
    # From the host: a copy within one GPU may run as a kernel, for which the GEMM leaves no room.
    source = whole.cpu().pin_memory().view(ranks, -1, width)
    a = torch.full_like(whole, torch.nan)
    shards = a.view(ranks, -1, width)
    shards[rank].copy_(source[rank])
    flags, before = torch.full((ranks,), -1, dtype=torch.int32, device="cuda"), 2**32 - 1  # about to wrap
    peers = torch.cuda.Stream()
    torch.cuda.synchronize()

    outs = torch.ops.fusedtp.flagged_gemm(
        a, weights, biases, flags, rank, ends, [before] * ranks, TIMEOUT_MS, keep=True
    )
    time.sleep(0.02)
    finished_early = torch.cuda.current_stream().query()
    with torch.cuda.stream(peers):
        for shard in [(rank - step) % ranks for step in range(1, ranks)]:
            for piece, (begin, end) in enumerate(zip([0, *ends], ends)):
                shards[shard, begin:end].copy_(source[shard, begin:end], non_blocking=True)
                _SymmetricMemory.stream_write_value32(flags.view(torch.uint32), shard, (before + piece + 1) % 2**32)
                time.sleep(0.001)
    torch.cuda.synchronize()
    assert ranks == 1 or not finished_early
    assert all_equal(outs, gathered(whole, weights, biases))


@pytest.mark.gpu
@waits_on_device
@needs_kernel
def test_a_flag_that_never_comes_ends_in_a_message():
    script = """if True:  # in a process of its own, since a trap ends the CUDA context
        import torch, fusedtp
        a, flags = torch.ones(2, 1, 256, 8, device="cuda").half(), torch.zeros(2, dtype=torch.int32, device="cuda")
        torch.ops.fusedtp.flagged_gemm(a, [a[0, 0].T], [None], flags, 0, [256], [0, 0], 50)
        torch.cuda.synchronize()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, cwd=CSRC.parent)
    assert done.returncode != 0
    assert "rank 0 timed out in the fused GEMM, waiting for piece 0 from rank 1" in done.stderr
