"""The fused gather-GEMM: its scheduler on the host, what ptxas made of it, and its values on a Hopper GPU."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch
from torch._C._distributed_c10d import _SymmetricMemory

from fusedtp import _build

from harness import DEVICE, emulator
from harness.compiling import CSRC, NATIVE, compile_cached

BINARY = _build.find_or_build()
BUILT = BINARY.stem.endswith("-cutlass")
ORDER = CSRC / "kernels" / "fused" / "tile_order.h"
CHECKS = NATIVE / "tile_order_checks.cpp"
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
    "short-band": ("run.rows - above < run.band ? run.rows - above : run.band", "run.band", "not visited once"),
    "from-rank-0": ("(shards.rank - step + shards.ranks) % shards.ranks", "step", "not first|order of arrival"),
    "straddler-first": ("shard <= next &&", "false &&", "not first|order of arrival"),
    "first-shard-only": ("shard * shards.rows < end;", "shard * shards.rows <= begin;", "before its flags"),
    "one-piece-early": ("if (landed_ > piece)", "if (landed_ >= piece)", "before its flags"),
    "stale-reading": ("shard != shard_ || ", "", "before its flags|without a fence"),
    "no-wrap": (
        "static_cast<int32_t>(machine.acquire(flag) - shards.before[shard])",
        "std::max<int64_t>(0, int64_t{machine.acquire(flag)} - shards.before[shard])",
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
    assert len(re.findall(r"entry function '\w+gather_gemm_kernel\w+' for 'sm_90a'", report)) == 2
    assert not slowdowns(report)


@pytest.mark.cpu
@pytest.mark.background
@pytest.mark.skipif(not BUILT or _build.find_toolkit() is None, reason="needs nvcc and nvidia-cutlass")
@pytest.mark.parametrize(
    ("fault", "expected"),
    [("NOTHING", set()), ("ASSERT", {"serialised wgmma"}), ("ARRAY", {"local memory"})],
)
def test_a_planted_slowdown_is_caught(fault, expected, tmp_path):
    options = ["-gencode=arch=compute_90a,code=sm_90a", "-cubin", "-Xptxas=-v", f"-DPLANT_{fault}"]
    compile_ = [_build.find_toolkit().nvcc, *options, NATIVE / "small_wgmma.cu", "-o", tmp_path / "kernel"]
    subprocess.run(["sh", ORDER.with_name("keep_report.sh"), *compile_], check=True)
    assert slowdowns((tmp_path / "kernel.ptxas").read_text()) == expected


@pytest.mark.cpu
def test_cpu_tensors_are_refused():
    a, flags = torch.ones(8, 8, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"needs .* a Hopper GPU.* on cpu"):
        torch.ops.fusedtp.flagged_gemm(a, a, None, flags, 0, [8], [0], TIMEOUT_MS)


def operands(rows, depth, columns, dtype):
    """Small integers, whose sums are exact in float32, so that the result has one right rounding."""
    shapes = (rows, depth), (columns, depth + 8), (columns,)
    a, weight, bias = (torch.randint(-3, 4, shape, device="cuda").to(dtype) for shape in shapes)
    return a, weight[:, :depth], bias


def expected_product(a, weight, bias):
    return (a.double() @ weight.double().T + (0 if bias is None else bias.double())).to(a.dtype)


# (ranks, rank, piece ends, depth, columns)
CASES = [
    (1, 0, [1], 8, 8),
    (8, 3, [5, 37], 72, 264),
    (3, 2, [100, 100, 555, 700], 200, 520),
    (4, 0, [512, 1024], 1024, 4096),
    (2, 1, [*range(47, 3009, 47)], 128, 2056),
]
on_cases = pytest.mark.parametrize(("ranks", "rank", "ends", "depth", "columns"), CASES)
waits_on_device = emulator.lacks("kernel that waits while the host goes on")
on_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.gpu
@needs_kernel
@on_cases
@on_dtypes
def test_values_with_the_flags_set(ranks, rank, ends, depth, columns, dtype):
    a, weight, bias = operands(ranks * ends[-1], depth, columns, dtype)
    flags = torch.full((ranks, 32), len(ends), dtype=torch.int32, device="cuda")[:, 0]
    for added in (None, bias):
        out = torch.ops.fusedtp.flagged_gemm(a, weight, added, flags, rank, ends, [0] * ranks, TIMEOUT_MS)
        assert torch.equal(out, expected_product(a, weight, added))


@pytest.mark.gpu
@waits_on_device
@needs_kernel
@on_cases
@on_dtypes
def test_values_with_late_flags(ranks, rank, ends, depth, columns, dtype):
    whole, weight, bias = operands(ranks * ends[-1], depth, columns, dtype)
    # From the host: a copy within one GPU may run as a kernel, for which the GEMM leaves no room.
    source = whole.cpu().pin_memory().view(ranks, -1, depth)
    a = torch.full_like(whole, torch.nan)
    shards = a.view(ranks, -1, depth)
    shards[rank].copy_(source[rank])
    flags, before = torch.full((ranks,), -1, dtype=torch.int32, device="cuda"), 2**32 - 1  # about to wrap
    peers = torch.cuda.Stream()
    torch.cuda.synchronize()

    out = torch.ops.fusedtp.flagged_gemm(a, weight, bias, flags, rank, ends, [before] * ranks, TIMEOUT_MS)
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
    assert torch.equal(out, expected_product(whole, weight, bias))


@pytest.mark.gpu
@waits_on_device
@needs_kernel
def test_a_flag_that_never_comes_ends_in_a_message():
    script = """if True:  # in a process of its own, since a trap ends the CUDA context
        import torch, fusedtp
        a, flags = torch.ones(512, 8, device="cuda").half(), torch.zeros(2, dtype=torch.int32, device="cuda")
        torch.ops.fusedtp.flagged_gemm(a, a, None, flags, 0, [256], [0, 0], 50)
        torch.cuda.synchronize()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, cwd=CSRC.parent)
    assert done.returncode != 0
    assert "rank 0 timed out in the fused GEMM, waiting for piece 0 from rank 1" in done.stderr
