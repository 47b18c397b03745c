"""Compiles the native extension against the installed torch.

setup.py loads this file before the package is installed, so the file imports nothing from the package.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parents[1]
# An installed package has the C++ sources in its `_sources` folder. A checkout has them beside the package.
SOURCES = PACKAGE / "_sources" if (PACKAGE / "_sources").is_dir() else PACKAGE.parent
OLDEST_TORCH = (2, 11)
OLDEST_CUTLASS = (4, 2)


class BuildError(ImportError):
    """The extension cannot be built here. The message says what to install or set."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, int]


@dataclass(frozen=True)
class Cutlass:
    include: Path
    version: str


def _say(message: str) -> None:
    print(f"fusedtp: {message}", file=sys.stderr, flush=True)


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def _version(text: str) -> tuple[int, int]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _find_nvcc() -> Path | None:
    if torch.version.cuda is None or os.environ.get("FUSEDTP_CUDA") == "0":
        return None
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        candidates: list[str | Path] = [Path(home, "bin", "nvcc")]
    else:
        wheel = Path(torch.__file__).parents[1] / "nvidia" / f"cu{_version(torch.version.cuda)[0]}"
        candidates = ["nvcc", "/usr/local/cuda/bin/nvcc", wheel / "bin" / "nvcc"]
    return next((Path(found) for name in candidates if (found := shutil.which(name))), None)


def find_toolkit() -> Toolkit | None:
    """The CUDA toolkit to build with, or None for a CPU-only build."""
    nvcc = _find_nvcc()
    if nvcc is None:
        return None
    # The nvcc on PATH may be a wrapper script. A dry run prints where the real one lives.
    if top := re.search(r"#\$ TOP=(.+)", _output(nvcc, "--dryrun", "-x", "cu", "-c", os.devnull)):
        real = Path(top[1].strip()).resolve() / "bin" / "nvcc"
        nvcc = real if real.exists() else nvcc
    version = _version(_output(nvcc, "--version").partition("release")[2])
    wanted = _version(torch.version.cuda or "")
    if version[0] != wanted[0]:
        raise BuildError(
            f"fusedtp: torch {torch.__version__} was built with CUDA {torch.version.cuda}, but {nvcc} is CUDA "
            f"{version[0]}.{version[1]}. Set CUDA_HOME to a CUDA {wanted[0]}.x toolkit, install a torch built for "
            f"CUDA {version[0]}, or set FUSEDTP_CUDA=0 to build for CPUs alone."
        )
    return Toolkit(nvcc, version)


def _chosen_architectures() -> list[str]:
    if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        found = [re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", name) for name in re.split(r"[;\s]+", wanted.strip("; "))]
        if not all(found):
            raise BuildError(f"fusedtp: expected TORCH_CUDA_ARCH_LIST like '8.0;9.0+PTX', got {wanted!r}")
        return [f"{match[1]}{match[2]}{'' if match[3] else '-real'}" for match in found if match]
    return []


def architectures(toolkit: Toolkit) -> list[str]:
    """The GPU architectures to compile for, in CMake's spelling. The default ignores which GPUs are visible.

    Machine code also runs on the later GPUs of its major version (8.9, 10.3, 12.1). The newest architecture is
    compiled to PTX too, for future GPUs.
    """
    numbers = [75, 80, 90]
    if toolkit.version >= (12, 8):
        # The Thor GPU of Arm hosts runs neither 10.0's machine code nor 12.0's PTX. CUDA 13 changed its number.
        thor = [110 if toolkit.version >= (13, 0) else 101] if platform.machine() == "aarch64" else []
        numbers += [100, *thor, 120]
    return _chosen_architectures() or [*(f"{number}-real" for number in numbers[:-1]), str(numbers[-1])]


def find_cutlass() -> Cutlass | None:
    """CUTLASS's headers, which the fused GEMM needs. None means that the build leaves the fused GEMM out."""
    chosen = _chosen_architectures()
    if os.environ.get("FUSEDTP_CUTLASS") == "0" or (chosen and not any(name.startswith("90") for name in chosen)):
        return None
    spec = importlib.util.find_spec("cutlass_library")  # an import would be slow, and needs other packages
    for folder in (spec and spec.submodule_search_locations) or ():
        include = Path(folder, "source", "include")
        if (header := include / "cutlass" / "version.h").exists():
            version = ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text()))
            return Cutlass(include, version) if _version(version) >= OLDEST_CUTLASS else None
    return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _target() -> str:
    """A hash of the torch build, the Python version and the processor type, all of which a binary depends on."""
    interpreter = (sysconfig.get_config_var("SOABI"), platform.machine())
    return _digest(torch.__version__, torch.version.git_version, torch.version.cuda, interpreter)


def binary_name(kind: str) -> str:
    """The binary's file name. It holds hashes of the sources and of torch, so an outdated binary is never loaded.

    `kind` is "cpu", "cuda", or "cutlass" for CUDA with the fused GEMM.
    """
    files = [SOURCES / "CMakeLists.txt", *sorted((SOURCES / "csrc").rglob("*.*"))]
    sources = _digest(*(hashlib.sha256(file.read_bytes()).digest() for file in files))
    return f"_C-{_target()}-{sources}-{kind}.so"


def _usable_kinds() -> list[str]:
    """The kinds of binary that have all that a build here would have. So a node without nvcc accepts a CUDA binary."""
    if os.environ.get("FUSEDTP_CUDA") == "0":
        return ["cpu"]
    fused = [] if os.environ.get("FUSEDTP_CUTLASS") == "0" else ["cutlass"]
    if _find_nvcc() is None:
        return [*fused, "cuda", "cpu"]
    return fused if find_cutlass() else ["cuda", *fused]


def _tool(name: str) -> str:
    """Finds cmake or ninja. The copy from PyPI is preferred, and is found even if its environment is not activated."""
    spec = importlib.util.find_spec(name)
    folders = [str(Path(spec.origin).parent / "data" / "bin")] if spec and spec.origin else []
    folders += [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise BuildError(f"fusedtp: {name} was not found. Install it with: pip install cmake ninja")


def _configuration(toolkit: Toolkit | None, cutlass: Cutlass | None) -> list[str]:
    if _version(torch.__version__) < OLDEST_TORCH:
        raise BuildError(f"fusedtp: expected torch 2.11 or newer, got {torch.__version__}. Run: pip install -U torch")
    wanted = os.environ.get("CXX", "c++")
    compiler = shutil.which(wanted)
    if compiler is None:
        raise BuildError(
            f"fusedtp: the C++ compiler {wanted!r} was not found. Install g++ 11 or newer "
            "(Debian and Ubuntu: apt install g++), or set CXX to one."
        )
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise BuildError(f"fusedtp: Python.h is not in {headers}. Debian and Ubuntu: apt install python3-dev")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": _tool("ninja"),
        "CMAKE_CXX_COMPILER": compiler,
        "TORCH_ROOT": Path(torch.__file__).parent,
        "PYTHON_INCLUDE": headers,
        "FUSEDTP_CUDA": "ON" if toolkit else "OFF",
    }
    if toolkit:
        settings["CMAKE_CUDA_COMPILER"] = toolkit.nvcc
        settings["CMAKE_CUDA_HOST_COMPILER"] = compiler
        settings["CMAKE_CUDA_ARCHITECTURES"] = ";".join(architectures(toolkit))
        # NVIDIA's wheels keep the runtime in lib, while their nvcc looks in lib64.
        if (runtime := toolkit.nvcc.parents[1] / "lib" / "libcudart_static.a").exists():
            settings["CMAKE_CUDA_FLAGS"] = f'-L"{runtime.parent}" {os.environ.get("CUDAFLAGS", "")}'
        if ccache := shutil.which("ccache"):
            settings["CMAKE_CUDA_COMPILER_LAUNCHER"] = ccache
    if cutlass:
        settings["CUTLASS_INCLUDE"] = cutlass.include
        settings["CUTLASS_VERSION"] = cutlass.version
    return [f"-D{name}={value}" for name, value in settings.items()]


def _run(command: list[str]) -> None:
    lines, reported = [], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if "warning" in line.lower() or "Performance Loss" in line:
                _say(line.rstrip())
            elif (step := re.match(r"\[(\d+)/(\d+)\]", line)) and time.monotonic() - reported > 10:
                _say(f"compiled {step[1]} of {step[2]}")
                reported = time.monotonic()
    if process.returncode:
        raise BuildError(
            f"fusedtp: the build failed.\n{''.join(lines[-80:])}\nIt needs g++ 11 or newer (set CXX) and CMake 3.26 "
            "or newer (pip install -U cmake). FUSEDTP_CUTLASS=0 leaves out the fused GEMM, and FUSEDTP_CUDA=0 "
            "builds for CPUs alone."
        )


def compile_into(folder: Path, work: Path) -> Path:
    """Compiles in a build tree under `work`, and then moves the binary into `folder` atomically."""
    toolkit = find_toolkit()
    cutlass = find_cutlass() if toolkit else None
    configuration = _configuration(toolkit, cutlass)
    binary = folder / binary_name("cutlass" if cutlass else "cuda" if toolkit else "cpu")
    kernels = f"with CUDA {toolkit.version[0]}.{toolkit.version[1]}" if toolkit else "for CPUs alone"
    if cutlass:
        kernels += f" and CUTLASS {cutlass.version}"
    if toolkit is None and torch.version.cuda and os.environ.get("FUSEDTP_CUDA") != "0":
        kernels += " (nvcc was not found: put it on PATH or set CUDA_HOME to use GPUs)"
    _say(f"compiling for torch {torch.__version__}, {kernels}. This happens once, and takes a few minutes.")

    cmake, tree = _tool("cmake"), work / f"tree-{_digest(_target(), SOURCES, configuration)}"
    jobs = os.environ.get("MAX_JOBS", str(min(len(os.sched_getaffinity(0)), 16)))
    _run([cmake, "-S", str(SOURCES), "-B", str(tree), "-G", "Ninja", *configuration])
    _run([cmake, "--build", str(tree), "--parallel", jobs, "--", "-k", "0"])
    folder.mkdir(parents=True, exist_ok=True)
    if cutlass:  # the tests read ptxas's report on the fused GEMM
        binary.with_suffix(".ptxas").write_text("".join(path.read_text() for path in sorted(tree.rglob("*.ptxas"))))
    shutil.copy(tree / "_C.so", binary.with_suffix(".partial"))
    binary.with_suffix(".partial").replace(binary)
    if SOURCES.parent == PACKAGE:  # installed sources never change, so the build tree would not be used again
        shutil.rmtree(tree)
    _say("compiled.")
    return binary


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FUSEDTP_CACHE") or base / "fusedtp")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds a file lock. Linux releases the lock when its process dies, so a killed build blocks no later build."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise BuildError(
            f"fusedtp: cannot build in {path.parent} ({error}). Set FUSEDTP_CACHE to a writable folder."
        ) from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process to compile the extension.")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def find_or_build() -> Path:
    """Returns the binary for this torch. It is compiled unless the installed package or the cache has it."""
    cache = cache_folder()
    if arch_list := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        cache /= f"arch-{_digest(arch_list)}"
    candidates = [folder / name for name in map(binary_name, _usable_kinds()) for folder in (PACKAGE, cache)]

    def existing() -> Path | None:
        return next((path for path in candidates if path.exists()), None)

    if found := existing():
        return found
    with _locked(cache / f"{_target()}.lock"):
        return existing() or compile_into(cache, cache)
