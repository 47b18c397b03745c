"""Each way of installing, into a new environment outside the checkout. These borrow this environment's torch."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.soak, pytest.mark.cpu]
ROOT = Path(__file__).parents[1]


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Holds a git repository with the working tree, and the packages built from it."""
    folder = tmp_path_factory.mktemp("install")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    for command in ("init", "add --all", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run("git", *command.split(), cwd=folder / "source")
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", cwd=folder / "source")
    return folder


def install_and_check(folder, cache, *arguments):
    """Returns whether the first use had to compile."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    python, packages = folder / "venv/bin/python", next(folder.glob("venv/lib/*/site-packages"))
    run(python, "-m", "pip", "uninstall", "--yes", "setuptools", cwd=folder)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", *arguments, cwd=folder)
    assert str(packages) in run(python, "-c", "import importlib.util as u; print(u.find_spec('fusedtp'))", cwd=folder)
    launcher = (python, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "-m")
    first = run(*launcher, "fusedtp", "check", cwd=folder, FUSEDTP_CACHE=str(cache), GLOO_SOCKET_IFNAME="lo")
    second = run(python, "-m", "fusedtp", "check", cwd=folder, FUSEDTP_CACHE=str(cache))
    assert "\nPASS" in first and "\nPASS" in second and "compiling" not in second
    timed = run(python, "-m", "fusedtp", "bench", "overlap", "--quick", cwd=folder, FUSEDTP_CACHE=str(cache))
    assert "Best rival" in timed and (folder / "results/overlap.json").exists()
    assert first.count("compiling for torch") <= 1
    return "compiling for torch" in first


def test_packages_build_on_first_use(work, tmp_path):
    sources = [*work.glob("dist/*.whl"), *work.glob("dist/*.tar.gz"), f"git+file://{work}/source", work / "source"]
    compiled = []
    for index, source in enumerate(sources):
        (tmp_path / str(index)).mkdir()
        compiled.append(install_and_check(tmp_path / str(index), tmp_path / "cache", source))
    assert compiled == [True, False, False, False]  # all four carry the same sources, so one binary serves them


def test_without_isolation_it_builds_offline_at_install_time(work, tmp_path):
    assert not install_and_check(tmp_path, tmp_path / "cache", "--no-build-isolation", "--no-index", work / "source")


@pytest.mark.skipif(int((torch.version.cuda or "0").split(".")[0]) < 13, reason="CUDA 12's wheels have no nvcc")
def test_it_builds_with_nvcc_from_pypi(tmp_path):
    toolkit = f"cuda-toolkit[nvcc,cccl]=={importlib.metadata.version('cuda-toolkit')}"
    run(sys.executable, "-m", "pip", "install", "--target", tmp_path / "wheels", toolkit, cwd=tmp_path)
    (home,) = tmp_path.glob("wheels/nvidia/cu*")
    settings = {"CUDA_HOME": str(home), "FUSEDTP_CACHE": str(tmp_path / "cache"), "TORCH_CUDA_ARCH_LIST": "7.5"}
    output = run(sys.executable, "-m", "fusedtp", "check", "--device", "cpu", cwd=ROOT, **settings)
    assert "architectures 75-real" in output and "\nPASS" in output
    assert str(home / "lib") in next(tmp_path.glob("cache/*/tree-*/build.ninja")).read_text()
