"""The first-use build: its messages, its lock, and that a stale binary is never loaded."""

import platform
import threading
import time

import pytest
import torch

from fusedtp.native import builder

pytestmark = pytest.mark.cpu


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDTP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return tmp_path / "cache"


def test_ranks_share_one_build_and_another_torch_gets_its_own(cache, monkeypatch):
    builds = []

    def compile_into(folder, work):
        time.sleep(0.2)
        builds.append(folder / builder.binary_name(builder._usable_kinds()[0]))
        builds[-1].touch()
        return builds[-1]

    monkeypatch.setattr(builder, "compile_into", compile_into)
    found = []
    threads = [threading.Thread(target=lambda: found.append(builder.find_or_build())) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == builds * 4
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert builder.find_or_build() == builds[1] != builds[0]


def test_installing_cutlass_asks_for_another_binary(cache, tmp_path, monkeypatch):
    header = tmp_path / "cutlass_library" / "source" / "include" / "cutlass" / "version.h"
    header.parent.mkdir(parents=True)
    (tmp_path / "cutlass_library" / "__init__.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("FUSEDTP_CUDA", raising=False)
    monkeypatch.delenv("FUSEDTP_CUTLASS", raising=False)
    monkeypatch.setattr(builder, "PACKAGE", tmp_path)
    monkeypatch.setattr(builder, "_find_nvcc", lambda: "nvcc")
    monkeypatch.setattr(builder, "compile_into", lambda folder, work: "a new build")
    cache.mkdir()
    (plain := cache / builder.binary_name("cuda")).touch()
    assert builder.find_or_build() == plain
    header.write_text("#define CUTLASS_MAJOR 3\n#define CUTLASS_MINOR 9\n#define CUTLASS_PATCH 0\n")
    assert builder.find_or_build() == plain
    header.write_text("#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 2\n#define CUTLASS_PATCH 1\n")
    assert builder.find_or_build() == "a new build"
    monkeypatch.setenv("FUSEDTP_CUTLASS", "0")
    assert builder.find_or_build() == plain
    monkeypatch.delenv("FUSEDTP_CUTLASS")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;10.0")
    assert builder.find_cutlass() is None
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    assert builder.find_cutlass() == builder.Cutlass(header.parents[1], "4.2.1")


def test_a_missing_compiler_names_the_fix(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(builder.BuildError, match=r"'no-such-compiler' was not found.*apt install g\+\+"):
        builder.find_or_build()


def test_a_mismatched_cuda_names_the_fix(cache, tmp_path, monkeypatch):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("FUSEDTP_CUDA", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(builder.BuildError, match=r"CUDA 13\.0, but .* is CUDA 11\.8\. Set CUDA_HOME"):
        builder.find_or_build()


@pytest.mark.parametrize(("folder", "named"), [("lib", True), ("lib64", False)])
def test_the_linker_is_told_where_a_wheel_keeps_the_runtime(tmp_path, monkeypatch, folder, named):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "libcudart_static.a").touch()
    monkeypatch.setenv("CUDAFLAGS", "-lineinfo")
    settings = builder._configuration(builder.Toolkit(tmp_path / "bin" / "nvcc", (13, 0)), None)
    assert (f'-DCMAKE_CUDA_FLAGS=-L"{tmp_path / folder}" -lineinfo' in settings) == named


@pytest.mark.parametrize(
    ("machine", "cuda", "expected"),
    [
        ("x86_64", (12, 6), "75-real 80-real 90"),
        ("x86_64", (12, 8), "75-real 80-real 90-real 100-real 120"),
        ("x86_64", (13, 0), "75-real 80-real 90-real 100-real 120"),
        ("aarch64", (12, 8), "75-real 80-real 90-real 100-real 101-real 120"),
        ("aarch64", (13, 0), "75-real 80-real 90-real 100-real 110-real 120"),
    ],
)
def test_default_architectures(monkeypatch, machine, cuda, expected):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert builder.architectures(builder.Toolkit(None, cuda)) == expected.split()


def test_chosen_architectures(monkeypatch):
    toolkit = builder.Toolkit(None, (12, 4))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6 9.0a;10.0+PTX")
    assert builder.architectures(toolkit) == ["86-real", "90a-real", "100"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Hopper")
    with pytest.raises(builder.BuildError, match="'Hopper'"):
        builder.architectures(toolkit)
