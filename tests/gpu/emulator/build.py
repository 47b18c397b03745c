"""build.py FOLDER: builds the emulator there, and the extension that runs on it. `run` calls this, under its lock.

That extension is the real build's C++ objects, with the kernels' source compiled for the host.
"""

import filecmp
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[2]
ON_HOST = HERE.parent / "cuda_on_host"
TORCH = Path(torch.__file__).parent

sys.path.append(str(PROJECT / "fusedtp" / "native"))  # importing the package would load the extension
import builder  # noqa: E402

RULES = """\
rule compile
  command = $cxx -std=c++20 -O1 -fPIC -Wall $flags -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compiling $out
rule link
  command = $cxx -shared $in $flags -o $out.partial && mv $out.partial $out
  description = linking $out
rule alias
  command = ln -sf $in $out
  description = linking $out
"""


def find_headers() -> tuple[Path, Path]:
    """Returns the folder of CUDA's headers and the folder of NCCL's."""
    if torch.version.cuda is None:
        sys.exit(
            f"emulated-gpu: needs a CUDA build of torch, and {torch.__version__} is for CPUs alone. PyPI's is one."
        )
    if os.environ.get("FUSEDTP_CUDA") == "0":
        sys.exit("emulated-gpu: needs the extension's CUDA build, which FUSEDTP_CUDA=0 turns off.")
    toolkit = builder.find_toolkit()
    if toolkit is None:
        sys.exit("emulated-gpu: nvcc was not found. Put it on PATH or set CUDA_HOME.")
    if toolkit.version < (13, 0):
        sys.exit(f"emulated-gpu: needs CUDA 13, and torch {torch.__version__} was built with {torch.version.cuda}.")
    root = toolkit.nvcc.parents[1]
    folders = [root / "include", *root.glob("targets/*/include"), TORCH.parent / "nvidia/nccl/include"]

    def holding(header: str) -> Path:
        for folder in (*folders, Path("/usr/include")):
            if (folder / header).exists():
                return folder
        sys.exit(f"emulated-gpu: {header} is in none of {', '.join(map(str, folders))}.")

    return holding("cuda_runtime_api.h"), holding("nccl.h")


def check_declarations(kernels: Path, declarations: Path) -> None:
    """Exits if a kernel does not declare its bytes. The compiler misses one that shares another's argument type."""
    for source in kernels.glob("*.cu"):
        declared = declarations / f"{source.stem}.cpp"
        text = declared.read_text() if declared.exists() else ""
        for name in re.findall(r"__global__\s+void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)", source.read_text()):
            if not re.search(rf"\b{name}\b", text):
                sys.exit(f"emulated-gpu: declare the bytes that {name} reads and writes in {declared}.")


def objects_of(binary: Path) -> list[Path]:
    """The C++ objects that went into this very binary, or none if no build tree holds them any more."""
    for linked in binary.parent.glob("tree-*/_C.so"):
        if not filecmp.cmp(linked, binary, shallow=False):
            continue
        inputs = re.search(r"^build _C\.so: (.*)", (linked.parent / "build.ninja").read_text(), re.MULTILINE)
        objects = [linked.parent / name for name in inputs[1].split() if name.endswith(".cpp.o")] if inputs else []
        # A later build that failed leaves the old binary beside newer objects, which must not be used.
        if all(path.exists() and path.stat().st_mtime <= linked.stat().st_mtime for path in objects):
            return objects
    return []


def ninja_file(cuda: Path, nccl: Path, extension: Path, real_objects: list[Path]) -> str:
    lines = [f"cxx = {os.environ.get('CXX', 'c++')}", RULES]

    def step(
        rule: str, output: str | Path, inputs: Iterable[str | Path], *flags: str, also: Iterable[Path] = ()
    ) -> str:
        def names(paths: Iterable[str | Path]) -> str:
            return " ".join(re.sub(r"([$ :])", r"$\1", str(path)) for path in paths)

        lines.append(f"build {names([output])}: {rule} {names(inputs)} | {names(also)}")
        lines.append(f"  flags = {shlex.join(flags).replace('$', '$$')}")
        return str(output)

    def compiled(sources: Iterable[Path], *flags: str) -> list[str]:
        flags = (f"-I{HERE}", f"-I{PROJECT / 'csrc'}", *flags)
        return [step("compile", f"objects/{path.stem}.o", [path], *flags) for path in sorted(sources)]

    torch_headers = f"-isystem{TORCH}/include"
    torch_libraries = [f"-L{TORCH}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    # aten.cpp is the slowest to compile, so it starts first.
    aten = compiled([HERE / "aten.cpp"], torch_headers, f"-isystem{cuda}", "-DAT_PER_OPERATOR_HEADERS")
    aten_library = step("link", "libemulated_aten.so", aten, *torch_libraries)

    folders = [f"-I{folder}" for folder in (HERE / "kernels/include", ON_HOST)]
    as_cuda = ["-fno-strict-aliasing", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized"]
    kernels = compiled([*HERE.glob("kernels/*.cpp"), ON_HOST / "fibers.cpp"], *folders, torch_headers, *as_cuda)
    step("link", extension, [*real_objects, *kernels, aten_library], "-fopenmp", *torch_libraries, "-ltorch_python")

    runtime = compiled(HERE.glob("runtime/*.cpp"), f"-isystem{cuda}", f"-idirafter{nccl}")
    exports = HERE / "runtime/exports.map"
    # Every program of a run preloads this library, so it must not pull in a C++ runtime of its own.
    alone = ["-static-libstdc++", "-static-libgcc", f"-Wl,--version-script={exports}"]
    preloaded = step("link", "libemulated.so", runtime, *alone, also=[exports])
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        step("alias", name, [preloaded])
    return "\n".join(lines) + "\n"


def build(folder: Path) -> None:
    cuda, nccl = find_headers()
    check_declarations(PROJECT / "csrc/kernels/cuda", HERE / "kernels")
    binary = builder.find_or_build()
    if binary.parent == builder.PACKAGE:
        sys.exit(f"emulated-gpu: {binary} would be loaded in place of the emulator's extension. Remove it.")
    with builder._locked(binary.parent / f"{builder._target()}.lock"):  # no build may change the objects meanwhile
        if not objects_of(binary):
            binary = builder.compile_into(binary.parent, binary.parent)
        if not (objects := objects_of(binary)):
            sys.exit(f"emulated-gpu: found no build tree with the objects of {binary}.")
        extension = binary.relative_to(builder.cache_folder())
        (folder / "build.ninja").write_text(ninja_file(cuda, nccl, extension, [path.resolve() for path in objects]))
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        if subprocess.run([builder._tool("ninja"), "-j", jobs], cwd=folder, stdout=sys.stderr, check=False).returncode:
            sys.exit("emulated-gpu: the build failed.")


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]))
    except builder.BuildError as error:
        sys.exit(str(error))
