"""Reads what nvcc makes of the kernels, for two slowdowns that no result would show: spills and narrow loads."""

import itertools
import re
import shutil
import subprocess

import pytest

from fusedtp.native import builder

from support import soak
from support.compiling import CSRC

TOOLKIT = builder.find_toolkit()
pytestmark = [pytest.mark.cpu, pytest.mark.background, pytest.mark.skipif(TOOLKIT is None, reason="needs nvcc")]

KERNELS = CSRC / "kernels" / "cuda"
LANES = {"d": 2, "f": 4, "13__nv_bfloat16": 8, "6__half": 8}  # the values in 16 bytes, by the type's mangled name
# The 16-byte loads that each kernel's source spells out, for (float64 and float32, half types). Asking for just one
# would let the weight's load stand in for the input's. A half type's parameter takes three: one, or two as float32.
WIDE_LOADS = {
    "norm_statistics_kernel": (4, 4),
    "norm_forward_kernel": (12 + 8, 12 + 8 * 3),
    "norm_sums_kernel": (8 + 4, 8 + 2 * 3),
    "norm_cluster_kernel": (3 * 8 + 4, 3 * 4 + 2 * 3),
    "norm_gradient_kernel": (8 + 4, 8 + 4 * 3),
    "sum_pieces_kernel": (2, 2),
}
WIDE_LOAD = r"\bld\.global[\w.:]*\.(?:v4\.[bfsu]32|v2\.[bfsu]64)\b|\bcp\.async\.cg\.shared\.global [^;]*, 16;"
WIDE_STORE = r"\bst\.global[\w.:]*\.(?:v4\.[bfsu]32|v2\.[bfsu]64)\b"
WITH_AND_WITHOUT_BIAS = {"norm_sums_kernel", "norm_cluster_kernel"}


def architectures():
    """The architectures that a build compiles for, the oldest first."""
    return [name.removesuffix("-real") for name in builder.architectures(TOOLKIT)] if TOOLKIT else []


def cases():
    """CI takes Hopper, the oldest architecture and the newest, which covers both of nvcc's code generators."""
    usual = {"90", *architectures()[:1], *architectures()[-1:]}
    return [name if name in usual else soak(name) for name in architectures()]


def compile_for(architecture, sources, folder):
    """Returns ptxas's report and the PTX."""
    options = ["-std=c++20", "-O3", "-DNDEBUG", f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v", "--keep"]
    command = [TOOLKIT.nvcc, *options, f"-I{sources[0].parents[2]}", *sources]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr, "".join(path.read_text() for path in folder.glob("*.ptx"))


def spilling(report):
    """The kernels that spill or have a stack frame, which is an array that did not fit into registers. The wait kernel
    may have 8 bytes, since printf takes the argument of its timeout message on the stack."""
    found = re.findall(r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", report)
    assert len(found) >= report.count("Compiling entry function") > 0
    return [name for name, *sizes in found if sizes != ["8" if "await_flag" in name else "0", "0", "0"]]


def entries(ptx, name):
    return [entry for entry in ptx.split(".entry ") if re.match(rf"\w+{name}", entry)]


def narrowed(ptx, kernel):
    """The dtypes for which a 16-byte variant of `kernel` lacks some of its 16-byte loads."""
    counts = {}
    for dtype, lanes in LANES.items():
        bodies = entries(ptx, f"{kernel}I{dtype}Li{lanes}E")
        assert len(bodies) == 1 + (kernel in WITH_AND_WITHOUT_BIAS)
        counts[dtype] = min(len(re.findall(WIDE_LOAD, body)) for body in bodies)
    return {dtype: count for dtype, count in counts.items() if count < WIDE_LOADS[kernel][LANES[dtype] == 8]}


def softmax_faults(ptx):
    """The softmax kernels with a wrong count of 16-byte loads or stores, or with no `mul.rn`. Without that, ptxas may
    fuse the scaling of a logit with a sum. Writing a row of zeros takes one more store, and no load.
    From sm_100 on, nvcc has two copies of the code after four loads."""
    faults, copying = [], int(re.search(r"\.target sm_(\d+)", ptx)[1]) >= 100
    for dtype, capped in itertools.product(LANES, (0, 1)):
        packs = 1 if dtype == "d" else 2 if capped else 4
        copies = 2 if copying and packs == 4 else 1
        for kernel, variants, stores in ("sum_rows_kernel", 2, 0), ("logit_gradient_kernel", 1, copies * packs + 1):
            bodies = entries(ptx, name := f"{kernel}I{dtype}Lb{capped}E")
            found = [(len(re.findall(WIDE_LOAD, b)), len(re.findall(WIDE_STORE, b)), "mul.rn.f" in b) for b in bodies]
            if found != [(packs, stores, True)] * variants:
                faults.append((name, found))
    return faults


@pytest.mark.parametrize("architecture", cases())
def test_no_kernel_spills_and_wide_ones_load_16_bytes_at_a_time(architecture, tmp_path):
    report, ptx = compile_for(architecture, sorted(KERNELS.glob("*.cu")), tmp_path)
    assert not spilling(report)
    hopper = architecture in ("90", "90a")
    for kernel in WIDE_LOADS:
        if hopper or kernel != "norm_cluster_kernel":
            assert not narrowed(ptx, kernel), kernel
    assert not softmax_faults(ptx)
    assert {"st.async" in body for body in entries(ptx, "norm_cluster_kernel")} == {hopper}
    (copies,) = entries(ptx, r"copy_blocks_kernelI\w+Pack")
    assert re.search(r"ld\.global[\w.:]*\.v4", copies) and re.search(r"st\.global[\w.:]*\.v4", copies)


def compile_edited(folder, file, old, new, source="norm_forward.cu"):
    copy = shutil.copytree(KERNELS, folder / "kernels" / "cuda")
    text = (copy / file).read_text()
    assert old in text
    (copy / file).write_text(text.replace(old, new))
    return compile_for(architectures()[-1], [copy / source], folder)


def test_a_planted_spill_is_caught(tmp_path):
    report, _ = compile_edited(tmp_path, "norm_forward.cu", "kPacks = N > 1 ? 4", "kPacks = N == 2 ? 16 : N > 1 ? 4")
    assert spilling(report)


def test_planted_narrow_loads_are_caught(tmp_path):
    _, ptx = compile_edited(tmp_path, "common.cuh", "alignas(N == 1 ? sizeof(T) : kLoadBytes) ", "")
    assert narrowed(ptx, "norm_forward_kernel").keys() == LANES.keys()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("common.cuh", "alignas(N == 1 ? sizeof(T) : kLoadBytes) ", ""),
        ("softmax.cu", "rounded_product(scale, logit)", "scale * logit"),
    ],
    ids=["narrow loads", "a product that may be fused"],
)
def test_a_planted_fault_in_the_softmax_is_caught(tmp_path, file, old, new):
    assert softmax_faults(compile_edited(tmp_path, file, old, new, "softmax.cu")[1])
