"""Replaces stored state so that a kill at any moment leaves either the old state or the new one.

Every writer fills a staged folder that readers ignore, flushes it, and commits it with a single rename:

    Writer             Staged folder        The rename
    fusedtp.save       data-<id>            Its `fusedtp.json` moves up, over the old one.
    save_pretrained    .partial-<id>        The folder becomes `.export-ready`.
    a trainer          checkpoint-<step>    Its `.trainer_state.json` loses the leading dot."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path

MANIFEST = "fusedtp.json"
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")


class StagedFolder:
    """A folder whose files count only once `commit` has run. Making the object does not touch the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.replaces: Path | None = None
        self.new_parents: list[Path] = []
        self.committed = False

    def create(self, replaces: Path | None, private: bool = False) -> None:
        """`replaces` is the folder of the old state. The new folder gets its permissions, unless it is `private`."""
        self.replaces = replaces
        self.new_parents = [folder for folder in self.path.parents if not folder.exists()]
        self.path.mkdir(0o700 if private else 0o777, parents=True)
        if replaces and not private:
            _copy_mode(replaces, self.path)

    def commit(self, source: Path, destination: Path) -> None:
        """Flushes the files and gives them the old ones' permissions. Renaming `source` then makes them count."""
        for path in (*self.path.rglob("*"), self.path):
            sync(path)
        if self.replaces:
            keep_modes(self.replaces, self.path)
            _copy_mode(self.replaces / destination.name, source)
        source.replace(destination)
        self.committed = True
        for folder in dict.fromkeys([destination.parent, self.path.parent]):
            sync(folder)

    def discard(self) -> None:
        """Removes the folder and the parents that were made for it, unless it was committed."""
        if not self.committed:
            shutil.rmtree(self.path, ignore_errors=True)
            for folder in self.new_parents:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unsharded_name(name: str) -> str | None:
    """Returns `model.safetensors` for that name, for its shards and for their index, and None for any other kind of
    file. The files that share a result hold one set of weights."""
    name = re.sub(r"\.safetensors\.index(\..+)?\.json$", r"\1.safetensors", name)
    return re.sub(r"-\d{5}-of-\d{5}", "", name) if name.endswith(".safetensors") else None


def _copy_mode(old: Path, new: Path) -> None:
    """Gives `new` the permissions of `old`, if that exists. Some file systems refuse any change of mode, so equal modes
    are left alone."""
    if old.exists() and old.is_dir() == new.is_dir() and old.stat().st_mode != new.stat().st_mode:
        shutil.copymode(old, new)


def keep_modes(old: Path, new: Path) -> None:
    """Gives everything inside the folder `new` the permissions of what it replaces inside the folder `old`.

    Names differ from save to save. So a shard may replace any file of its set of weights, a data folder replaces the
    old data folder, and the files in a data folder take the permissions of the old manifest."""

    def role(path: Path) -> str:
        return unsharded_name(path.name) or DATA_FOLDER.sub("data-", path.name)

    by_role = {role(entry): entry for entry in sorted(old.iterdir(), reverse=True)}
    for entry in new.iterdir():
        replaced = old / entry.name
        if DATA_FOLDER.fullmatch(new.name):
            replaced = old.parent / MANIFEST
        elif not replaced.exists():
            replaced = by_role.get(role(entry), replaced)
        _copy_mode(replaced, entry)
        if entry.is_dir() and replaced.is_dir():
            keep_modes(replaced, entry)
