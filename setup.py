"""Puts the C++ sources and the benchmarks into the package. If torch can be imported at build time, as under
`pip install --no-build-isolation`, the extension is compiled too. Otherwise the first import compiles it."""

from __future__ import annotations

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
HAS_TORCH = importlib.util.find_spec("torch") is not None


def compile_extension(package: Path) -> None:
    spec = importlib.util.spec_from_file_location("fusedtp_build", ROOT / "fusedtp" / "native" / "builder.py")
    assert spec and spec.loader
    builder = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(builder)
    try:
        builder.compile_into(package, ROOT / "build")
    except builder.BuildError as error:
        raise SystemExit(str(error)) from None


class BuildWithSources(build_py):
    def run(self) -> None:
        if self.editable_mode:  # a checkout compiles on import, whenever its sources have changed
            return
        package = Path(self.build_lib, "fusedtp")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        shutil.copytree(ROOT / "csrc", package / "_sources" / "csrc")
        shutil.copytree(ROOT / "bench", package / "_sources" / "bench", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "CMakeLists.txt", package / "_sources")
        if HAS_TORCH:
            compile_extension(package)


class PlatformIfCompiled(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


setup(cmdclass={"build_py": BuildWithSources}, distclass=PlatformIfCompiled)
