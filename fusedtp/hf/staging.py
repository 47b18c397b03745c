"""Transformers overwrites a folder's files one by one. These keep a failed save from spoiling what was there."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_CARD = "README.md"
_LAST_FILE = "trainer_state.json"
_SHARDED_CHECKPOINT = re.compile(r"fusedtp\.json|data-[0-9a-f]{16}")


def _weights_in(name: str) -> str | None:
    """The one file that a shard or an index stands for. None for other files."""
    name = re.sub(r"\.safetensors\.index(\..+)?\.json$", r"\1.safetensors", name)
    return re.sub(r"-\d{5}-of-\d{5}", "", name) if name.endswith(".safetensors") else None


def _move_into(source: Path, folder: Path) -> None:
    """Also removes the same weights in another division, which a reader might prefer to the new files."""
    names = sorted(entry.name for entry in source.iterdir())
    weights = set(map(_weights_in, names)) - {None}
    for name in names:
        if (source / name).is_dir() and (folder / name).is_dir():
            _move_into(source / name, folder / name)
        else:
            (source / name).replace(folder / name)
    for entry in folder.iterdir():
        if entry.name not in names and _weights_in(entry.name) in weights:
            entry.unlink()


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[str]:
    """A folder to write in. Its files move into `folder` once all are written."""
    stage = folder / f".partial-{secrets.token_hex(8)}"
    new_folders = [each for each in stage.parents if not each.exists()]
    try:
        stage.mkdir(parents=True)
        if (folder / _CARD).is_file():  # PEFT adds to the one that it finds
            shutil.copy2(folder / _CARD, stage)
        yield str(stage)
        _move_into(stage, folder)
        new_folders.clear()
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        for each in new_folders:
            with contextlib.suppress(OSError):
                each.rmdir()


class CheckpointFolder:
    """Trainer chooses this path itself, so an earlier checkpoint of the same step waits beside it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path, self.earlier = path, path.with_name(f".earlier-{path.name}-{secrets.token_hex(8)}")

    def begin(self) -> None:
        if self.path.is_dir():
            self.path.rename(self.earlier)

    def finish(self) -> None:
        """What others put in the earlier checkpoint stays."""
        if self.earlier.exists():
            for entry in list(self.earlier.iterdir()):
                ours = _weights_in(entry.name) or _SHARDED_CHECKPOINT.fullmatch(entry.name)
                if not ours and not (self.path / entry.name).exists():
                    entry.rename(self.path / entry.name)
            shutil.rmtree(self.earlier)

    def undo(self) -> None:
        """A checkpoint that was finished before the failure stays, since older ones may be gone already."""
        try:
            json.loads((self.path / _LAST_FILE).read_bytes())
        except (OSError, ValueError):
            shutil.rmtree(self.path, ignore_errors=True)
            if self.earlier.exists():
                self.earlier.rename(self.path)
        else:
            self.finish()
