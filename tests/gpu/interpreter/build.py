"""Takes the PTX and the kernels' host code from the tree that built the extension. No kernel is compiled again."""

import filecmp
import functools
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
FOLDERS = {"cuda_kernels": CSRC / "kernels" / "cuda", "fused_gemm": CSRC / "kernels" / "fused"}


def _tree_of(binary, cache):
    """The build tree in `cache` that produced exactly this binary, or None."""
    for linked in cache.glob("tree-*/_C.so"):
        # A later build that failed leaves the old binary beside newer parts, which must not be used.
        parts = [*linked.parent.glob("*.a"), *linked.parent.rglob("*.cu.o.ptxas")]
        if filecmp.cmp(linked, binary, False) and all(part.stat().st_mtime <= linked.stat().st_mtime for part in parts):
            return linked.parent
    return None


@functools.cache
def link(entry, target):
    """Links entries/`entry` and runtime.cpp with one of CMake's targets, or None.

    Returns the library and the target's PTX modules. Skips the test if the build lacks them.
    """
    from fusedtp.native import builder  # only here, since importing it builds the extension

    from support.compiling import compile_cached

    binary, toolkit = builder.find_or_build(), builder.find_toolkit()
    if toolkit is None or binary.stem.endswith("-cpu"):
        pytest.skip("needs nvcc and a CUDA build")
    if target == "fused_gemm" and not binary.stem.endswith("-cutlass"):
        pytest.skip("needs a build with nvidia-cutlass")
    if target == "cuda_kernels" and not any(name.startswith("90") for name in builder.architectures(toolkit)):
        pytest.skip("needs a build for architecture 9.0")

    root = toolkit.nvcc.parents[1]
    headers = [f"-isystem{folder}" for folder in (root / "include", *root.glob("targets/*/include"))]
    sources = [HERE / "runtime.cpp", HERE / "entries" / entry]
    # The process has the real runtime and the real extension too, and no symbol may bind to those.
    options = ["-shared", "-fPIC", "-Wall", "-pthread", "-Wl,--no-undefined,-Bsymbolic,--exclude-libs,ALL", f"-I{CSRC}"]
    cache = builder.cache_folder() if binary.parent == builder.PACKAGE else binary.parent
    with builder._locked(cache / f"{builder._target()}.lock"):  # no build may change the tree meanwhile
        modules = []
        if target:
            tree = _tree_of(binary, cache) or _tree_of(builder.compile_into(cache, cache), cache)
            kept = tree / "CMakeFiles" / f"{target}.dir" / FOLDERS[target].relative_to(CSRC.parent)
            modules = [(kept / f"{source.name}.o.ptx").read_text() for source in sorted(FOLDERS[target].glob("*.cu"))]
            sources.append(tree / f"lib{target}.a")
        depends_on = [*sources, *CSRC.glob("kernels/*/*.h")]
        return compile_cached(f"ptx-{Path(entry).stem}", [*options, *headers, *sources], depends_on), modules
