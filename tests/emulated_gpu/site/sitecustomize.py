"""Finishes the emulation in each process, right after it has imported torch. Until then it imports next to nothing."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _AfterTorch:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_emulate(module: ModuleType) -> None:
            load(module)
            import _emulated_operators  # noqa: F401

        spec.loader.exec_module = load_and_emulate
        return spec


sys.meta_path.insert(0, _AfterTorch())
