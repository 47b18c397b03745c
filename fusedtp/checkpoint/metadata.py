"""Reads the `.metadata` of torch.distributed.checkpoint safely. torch would unpickle it and run any code in it."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

_DATA_CLASSES = [
    kind
    for module in (metadata, filesystem)
    for kind in vars(module).values()
    if isinstance(kind, type) and kind.__module__ == module.__name__
    if dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)
]
_LAYOUT_BY_NAME: Any = copyreg.dispatch_table[torch.layout](torch.strided)[0]
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(each.__module__, each.__name__): each for each in (*_DATA_CLASSES, torch.Size, _LAYOUT_BY_NAME)},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}


class _Unpickler(pickle.Unpickler):
    """Accepts only classes that hold plain data: torch's metadata classes, sizes, dtypes and layouts, and paths."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":  # its module depends on Python's version
            return PurePosixPath
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"expected only torch's classes for metadata, got {module}.{name}")
        return _ALLOWED[module, name]


def read(file: Path) -> metadata.Metadata:
    """Also refuses entries that are not tensors, because torch would unpickle their data with no restriction."""
    with file.open("rb") as stream:
        try:
            found = _Unpickler(stream).load()
            for key, item in found.state_dict_metadata.items():
                if type(item) is not metadata.TensorStorageMetadata:
                    raise ValueError(f"expected only tensors, got {type(item).__name__} for {key}")
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"load: {file} is damaged or was not written by fusedtp.save: {error}") from None
    return found
