"""Replaces the files of an export, a folder with safetensors, so that no reader finds a mix of two models.

The new files are written into a subfolder, whose name tells how far a killed export had come:

    .partial-<id>    The new files are being written. The old export still loads.
    .export-ready    The new files are complete. A barrier replaces `model.safetensors`, and the old shards are removed.
    .export-moving   The new files move up. The barrier is removed last.

The barrier is a file that safetensors refuses, with an error that says how to finish the export. Readers look for
`model.safetensors` before they look for an index of shards, so the folder does not load while the barrier is there."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fusedtp.checkpoint.staging import StagedFolder, sync, unsharded_name

_READY, _MOVING = ".export-ready", ".export-moving"
_ADVICE = "A save into this folder was interrupted. Call fusedtp.checkpoint.finish_export(folder) to finish it."
_HEADER = json.dumps({"fusedtp": _ADVICE}).encode()
_BARRIER = len(_HEADER).to_bytes(8, "little") + _HEADER


def _pairs(source: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each pair of subfolders that have the same path in `source` and in `folder`, and then those two."""
    for entry in sorted(source.iterdir()):
        if entry.is_dir() and (folder / entry.name).is_dir():
            yield from _pairs(entry, folder / entry.name)
    yield source, folder


def _put_barriers(source: Path, folder: Path) -> None:
    """Puts a barrier in `folder` for each set of weights that `source` replaces, and removes that set's old files."""
    names = {name for entry in source.iterdir() if (name := unsharded_name(entry.name))}
    for name in sorted(names):
        (barrier := source / ".barrier").write_bytes(_BARRIER)
        sync(barrier)
        barrier.replace(folder / name)
    sync(folder)
    for entry in sorted(folder.iterdir()):
        if entry.name not in names and unsharded_name(entry.name) in names:
            entry.unlink()


def _move_into(source: Path, folder: Path) -> None:
    """Moves the new files up. Weights in a single file overwrite their barrier, so they move last. The barrier of
    sharded weights is removed once all files have moved."""
    entries = sorted(source.iterdir())
    singles = [entry for entry in entries if unsharded_name(entry.name) == entry.name]
    for group in ([entry for entry in entries if entry not in singles], singles):
        for entry in group:
            if not (entry.is_dir() and (folder / entry.name).is_dir()):  # such a subfolder's files have moved already
                entry.replace(folder / entry.name)
        sync(folder)
    for entry in folder.glob("*.safetensors"):
        if entry.is_file() and entry.stat().st_size == len(_BARRIER) and entry.read_bytes() == _BARRIER:
            entry.unlink()
    sync(folder)


def finish_export(folder: str | os.PathLike[str]) -> None:
    """Finishes a `save_pretrained` that was killed while it moved its files into `folder`. One process calls it, and
    needs no model. It changes nothing if there is no such save, and may itself be interrupted and called again."""
    if not (folder := Path(folder)).is_dir():
        raise FileNotFoundError(f"finish_export: expected a folder, got {folder}")
    if (folder / _READY).is_dir():
        for pair in _pairs(folder / _READY, folder):
            _put_barriers(*pair)
        (folder / _READY).rename(folder / _MOVING)
        sync(folder)
    if (folder / _MOVING).is_dir():
        for pair in _pairs(folder / _MOVING, folder):
            _move_into(*pair)
        shutil.rmtree(folder / _MOVING)


def write_export(folder: str | os.PathLike[str], write: Callable[..., None], /, **options: Any) -> None:
    """Calls `write(path, **options)` with a staged folder, whose files then replace those in `folder`."""
    folder = Path(folder)
    stage = StagedFolder(folder / f".partial-{secrets.token_hex(8)}")
    try:
        stage.create(folder, private=True)  # its files do not have their final permissions yet
        finish_export(folder)
        if (card := folder / "README.md").is_file():  # a writer may add to the model card that it finds
            shutil.copy2(card, stage.path)
        write(str(stage.path), **options)
        for path in stage.path.rglob("*"):
            if path.is_file() and (taken := folder / path.relative_to(stage.path)).is_dir():
                raise IsADirectoryError(f"expected a file or nothing at {taken}, got a directory")
        stage.commit(stage.path, folder / _READY)
    finally:
        stage.discard()
    finish_export(folder)
