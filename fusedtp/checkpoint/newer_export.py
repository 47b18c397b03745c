"""A folder may hold both a checkpoint and an export. `load` reads the checkpoint, so that must not be the older model.

A checkpoint records the size and the time of each safetensors file that was there before it. If those have changed
since, or the folder was copied, `load` compares the values of the export with those of the checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from fusedtp.checkpoint.model_state import StoredTensor, equal_blocks, own_block, with_storage
from fusedtp.checkpoint.staging import MANIFEST

Read = Callable[[dict[str, Tensor]], None]  # fills tensors from the checkpoint, given under their keys there


def stamps(folder: Path) -> dict[str, list[int]]:
    files = sorted(filter(Path.is_file, folder.glob("*.safetensors")))
    return {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in files}


def is_possible(folder: Path, recorded: Mapping[str, list[int]] | None) -> bool:
    """Whether a safetensors file may be newer than the checkpoint. `recorded` has the `stamps` from the time of the
    save. It is None for a checkpoint of an earlier release, which leaves only the files' times to go by."""
    if recorded is None:
        return any(time >= (folder / MANIFEST).stat().st_mtime_ns for _, time in stamps(folder).values())
    return any(recorded.get(name) != stamp for name, stamp in stamps(folder).items())


def check_equal(folder: Path, name: str, exported: StoredTensor, key: str, like: Tensor, read: Read) -> None:
    """Raises unless this rank's block of the model's tensor `like` is equal in the export, which calls it `name`, and
    in the checkpoint, which calls it `key`. The model does not change."""
    if tuple(exported.get_shape()) == like.shape:
        read({key: (saved := with_storage(like, "cpu"))})
        block, index = own_block(saved)
        if not block.numel() or equal_blocks(exported[index], block):
            return
    raise ValueError(
        f"load: expected one model in {folder}, got a checkpoint and safetensors that may be newer, with "
        f"different values for {name}. Give the path of {MANIFEST} to load the checkpoint, or that of "
        "the safetensors file or its index to load those."
    )
