"""Runs the CUDA kernels' own source on the host, under sanitizers. The harness is tests/gpu/cuda_on_host."""

import functools
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import soak
from support.compiling import CSRC, compile_cached, workers

pytestmark = [pytest.mark.cpu, pytest.mark.background]

HARNESS, KERNELS = Path(__file__).with_name("cuda_on_host"), CSRC / "kernels" / "cuda"
SOURCES = [
    *sorted(set(KERNELS.glob("norm_*.cu")) - {KERNELS / "norm_cluster.cu"}),
    HARNESS / "no_clusters.cpp",
    KERNELS / "sum_pieces.cu",
    KERNELS / "copy_blocks.cu",
    KERNELS / "softmax.cu",
    HARNESS / "checks.cpp",
]
# A misaligned 16-byte load works on a CPU and faults on a GPU.
SANITIZERS = {"address": "-fsanitize=address,alignment", "thread": "-fsanitize=thread"}
DTYPES = ["float64", "float32", "bfloat16", "float16"]
CHECKS = ["widths", "ranks", "options", "many_rows", "same_bits", "huge", "pieces", "copies", "softmax"]


def flags(sanitizer, root):
    options = ["-O1", "-g1", "-fno-strict-aliasing", SANITIZERS[sanitizer], "-fno-sanitize-recover=all"]
    return [*options, f"-I{root}", f"-I{HARNESS}"]


@functools.cache
def objects(sanitizer):
    headers = [*HARNESS.glob("*.h"), *KERNELS.glob("*.h"), *KERNELS.glob("*.cuh")]
    options = dict.fromkeys(SOURCES, flags(sanitizer, CSRC))
    options[KERNELS / "softmax.cu"] = [*flags(sanitizer, CSRC), "-O0"]  # optimising would take longer than it saves
    options[HARNESS / "fibers.cpp"] = ["-O2", *(["-DREPORT_RACES"] if sanitizer == "thread" else [])]

    def build(source):
        return compile_cached(source.stem, [*options[source], "-c", "-x", "c++", source], [source, *headers])

    with workers() as pool:
        return dict(zip([source.name for source in options], pool.map(build, options)))


@functools.cache
def program(sanitizer):
    return compile_cached("cuda_on_host", [SANITIZERS[sanitizer], *objects(sanitizer).values()], [])


def run(binary, check, dtype):
    settings = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run([binary, check, dtype], capture_output=True, text=True, env=os.environ | settings)


def cases():
    """Blocks of 1024 threads are slow under ThreadSanitizer, and the barriers are the same for every dtype, so one
    dtype is enough for CI."""
    for check, dtype in itertools.product(CHECKS, DTYPES):
        yield ("thread", check, dtype) if dtype == "bfloat16" else soak("thread", check, dtype)
        yield "address", check, dtype
    yield from [("address", "large_mean", dtype) for dtype in ("float64", "float32")]
    yield from [soak("address", "softmax_sweep", dtype) for dtype in DTYPES]


@pytest.mark.parametrize(("sanitizer", "check", "dtype"), list(cases()))
def test_kernels_match_float64_with_no_overrun_and_no_race(sanitizer, check, dtype):
    done = run(program(sanitizer), check, dtype)
    assert done.returncode == 0, done.stderr


def link_edited(folder, sanitizer, source, file, old, new):
    """The program, with `source` compiled again after an edit of `file`."""
    copy = shutil.copytree(KERNELS, folder / "kernels" / "cuda")
    text = (copy / file).read_text()
    assert text.count(old) == 1
    (copy / file).write_text(text.replace(old, new))
    # The edited source comes first, so the linker keeps its copy of each inline function.
    others = [path for name, path in objects(sanitizer).items() if name != source]
    inputs = ["-x", "c++", copy / source, "-x", "none", *others]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", *flags(sanitizer, folder), *inputs, "-o", folder / "bad"], check=True)
    return folder / "bad"


@pytest.mark.parametrize(
    ("sanitizer", "old", "new", "report"),
    [
        ("thread", "__syncthreads();", "", "ThreadSanitizer: data race"),
        ("address", "< columns - ", "<= columns - ", "AddressSanitizer: heap-buffer-overflow"),
    ],
    ids=["missing barrier", "overrun"],
)
def test_a_planted_bug_is_caught(tmp_path, sanitizer, old, new, report):
    done = run(link_edited(tmp_path, sanitizer, "norm_forward.cu", "rows.cuh", old, new), "widths", "bfloat16")
    assert done.returncode != 0
    assert report in done.stderr


@pytest.mark.soak
@pytest.mark.parametrize(
    ("sanitizer", "old", "new", "report"),
    [
        ("thread", "__syncthreads();", "", "ThreadSanitizer: data race"),
        ("address", "index < classes - ", "index <= classes - ", "AddressSanitizer: heap-buffer-overflow"),
        ("address", "packs && classes > head", "classes > head", "misaligned address"),
        ("address", "column + N <= target", "column + N <= target + 1", "is_top"),
        ("address", "std::fmax(below, W{kVanishing})", "below", "entropy"),
    ],
    ids=["missing barrier", "overrun", "misaligned store", "target ahead of itself", "0 times -inf"],
)
def test_a_planted_bug_in_the_softmax_is_caught(tmp_path, sanitizer, old, new, report):
    done = run(link_edited(tmp_path, sanitizer, "softmax.cu", "softmax.cu", old, new), "softmax", "bfloat16")
    assert done.returncode != 0
    assert report in done.stderr
