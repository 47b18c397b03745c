"""Replaces the files of a Hugging Face folder so that no reader finds a mix of two models, even after a kill.

The new files are written into a folder inside it, whose name says how far the export has come:

    .partial-<id>    They are being written. The old export loads.
    .export-ready    They are whole. A barrier takes the place of `model.safetensors`, and the old weights are removed.
    .export-moving   They move up, and the barrier goes last.

The barrier is a file that safetensors refuses, with an error that quotes how to finish. Readers look for that name
before any other, so the folder does not load while the barrier is there."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from fusedtp.checkpoint.files import copy_mode, sync

_CARD, _READY, _MOVING = "README.md", ".export-ready", ".export-moving"
_ADVICE = "A save into this folder was interrupted. Call fusedtp.checkpoint.finish_export(folder) to finish it."
_HEADER = json.dumps({"fusedtp": _ADVICE}).encode()
_BARRIER = len(_HEADER).to_bytes(8, "little") + _HEADER


def weights_in(name: str) -> str | None:
    """The name of the single file that a shard or an index stands for. None for files that hold no weights."""
    name = re.sub(r"\.safetensors\.index(\..+)?\.json$", r"\1.safetensors", name)
    return re.sub(r"-\d{5}-of-\d{5}", "", name) if name.endswith(".safetensors") else None


def _pairs(source: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """`source` and `folder`, after each pair of subfolders that both have. PEFT gives further adapters a subfolder."""
    for entry in sorted(source.iterdir()):
        if entry.is_dir() and (folder / entry.name).is_dir():
            yield from _pairs(entry, folder / entry.name)
    yield source, folder


def _keep_modes(source: Path, folder: Path) -> None:
    """A new file gets the mode of the one that it replaces. Weights may be divided into other files than before."""
    old = {weights_in(entry.name) or entry.name: entry for entry in sorted(folder.iterdir(), reverse=True)}
    for entry in filter(Path.is_file, source.iterdir()):
        same = folder / entry.name
        copy_mode(same if same.exists() else old.get(weights_in(entry.name) or entry.name, same), entry)


def _bar(source: Path, folder: Path) -> None:
    """Puts a barrier before each set of weights that `source` replaces, and then removes that set's old files."""
    names = {name for entry in source.iterdir() if (name := weights_in(entry.name))}
    for name in sorted(names):
        (barrier := source / ".barrier").write_bytes(_BARRIER)
        sync(barrier)
        barrier.replace(folder / name)
    sync(folder)
    for entry in sorted(folder.iterdir()):
        if entry.name not in names and weights_in(entry.name) in names:
            entry.unlink()


def _move_into(source: Path, folder: Path) -> None:
    """A single file of weights replaces its barrier, so it moves last. The barrier before shards is removed."""
    entries = sorted(source.iterdir())
    singles = [entry for entry in entries if weights_in(entry.name) == entry.name]
    for group in ([entry for entry in entries if entry not in singles], singles):
        for entry in group:
            if not (entry.is_dir() and (folder / entry.name).is_dir()):  # that one's files have moved already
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
            _bar(*pair)
        (folder / _READY).rename(folder / _MOVING)
        sync(folder)
    if (folder / _MOVING).is_dir():
        for pair in _pairs(folder / _MOVING, folder):
            _move_into(*pair)
        shutil.rmtree(folder / _MOVING)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[str]:
    """A folder to write in. Its files move into `folder` once all are written."""
    stage = folder / f".partial-{secrets.token_hex(8)}"
    new_folders = [each for each in stage.parents if not each.exists()]
    try:
        stage.mkdir(0o700, parents=True)  # its files do not have their final modes yet
        finish_export(folder)
        if (folder / _CARD).is_file():  # PEFT adds to the one that it finds
            shutil.copy2(folder / _CARD, stage)
        yield str(stage)
        for path in (*stage.rglob("*"), stage):
            if path.is_file() and (taken := folder / path.relative_to(stage)).is_dir():
                raise IsADirectoryError(f"expected a file or nothing at {taken}, got a directory")
            sync(path)
        for pair in _pairs(stage, folder):
            _keep_modes(*pair)
        stage.rename(folder / _READY)
        new_folders.clear()
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        for each in new_folders:
            with contextlib.suppress(OSError):
                each.rmdir()
    finish_export(folder)
