"""A folder may hold a checkpoint and also safetensors. `load` reads the checkpoint, so it must not be the older model.

A checkpoint notes the size and the time of the safetensors that were there before it. If they have changed since, or
the folder was copied, `load` compares their values with the checkpoint's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp.checkpoint import _safetensors
from fusedtp.checkpoint._folder import MANIFEST
from fusedtp.checkpoint.full import equal_blocks, own_block, own_state, with_storage

_ADAPTER = "adapter_model.safetensors"


def stamps(folder: Path) -> dict[str, list[int]]:
    files = sorted(filter(Path.is_file, folder.glob("*.safetensors")))
    return {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in files}


def _all_older(folder: Path, noted: Mapping[str, list[int]] | None) -> bool:
    """`noted` is None for a checkpoint of an earlier release, which leaves only the files' times to go by."""
    if noted is None:
        return all(time < (folder / MANIFEST).stat().st_mtime_ns for _, time in stamps(folder).values())
    return all(noted.get(name) == stamp for name, stamp in stamps(folder).items())


def check(
    folder: Path,
    noted: Mapping[str, list[int]] | None,
    model: nn.Module,
    weights: Mapping[str, Tensor],
    read: Callable[[dict[str, Tensor]], None],
) -> None:
    """Raises if safetensors that may be newer hold other values. `weights` has the model's tensors under their keys in
    the checkpoint, and `read` fills such a dict. One tensor is read at a time, and the model does not change."""
    if _all_older(folder, noted):
        return
    state, keys = own_state(model), {tensor: key for key, tensor in weights.items()}
    with contextlib.ExitStack() as stack:
        exported: dict[str, Any] = {}
        if files := _safetensors.files_in(folder):
            exported = _safetensors.slices_in(files, model, stack, all_keys=False)
        if (folder / _ADAPTER).is_file():  # PEFT leaves the adapter's name out of the keys
            names = {key.replace(".modules_to_save.default", "").replace(".default", ""): key for key in state}
            opened = _safetensors.opened(folder / _ADAPTER, stack)
            exported |= {names[key]: opened.get_slice(key) for key in opened.keys() if key in names}  # noqa: SIM118
        for name, part in exported.items():
            if isinstance(tensor := state.get(name), Tensor) and not _same(part, keys[tensor], tensor, read):
                raise ValueError(
                    f"load: expected one model in {folder}, got a checkpoint and safetensors that may be newer, with "
                    f"different values for {name}. Give the path of {MANIFEST} to load the checkpoint, or that of "
                    "the safetensors file or its index to load those."
                )


def _same(part: Any, key: str, like: Tensor, read: Callable[[dict[str, Tensor]], None]) -> bool:
    if tuple(part.get_shape()) != like.shape:
        return False
    with torch.no_grad():
        read({key: (stored := with_storage(like, torch.device("cpu")))})
        block, place = own_block(stored)
        return not block.numel() or equal_blocks(part[place or ...], block)
