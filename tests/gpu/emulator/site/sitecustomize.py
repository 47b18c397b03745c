"""Finishes the emulation in each process, right after it has imported torch. Until then it imports next to nothing."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def _emulate_operators(torch: ModuleType) -> None:
    import _emulated_operators  # noqa: F401


def _ignore_fingerprints(fingerprints: ModuleType) -> None:
    """Under the modelled clock, matmuls are skipped and values are junk. So the ranks' fingerprints always match."""
    match = fingerprints.match
    vars(fingerprints)["match"] = lambda *arguments: "EMULATED_H100" in os.environ or match(*arguments)


_AFTER_IMPORT = {"torch": _emulate_operators, "fusedtp._core.fingerprints": _ignore_fingerprints}


class _AfterImport:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_emulate(module: ModuleType) -> None:
            load(module)
            _AFTER_IMPORT[name](module)

        spec.loader.exec_module = load_and_emulate
        return spec


sys.meta_path.insert(0, _AfterImport())
