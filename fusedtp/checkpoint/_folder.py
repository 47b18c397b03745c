"""A checkpoint's folder. `fusedtp.json` names the current data folder, and is replaced last and in one step, so a
save that is killed at any point leaves the checkpoint before it whole.

Format 1 lists each file's size. Format 2 lists each file's records, which are what a rank reads in one piece, with
their lengths and checksums, and ends with a checksum of its own text."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from fusedtp.checkpoint.files import check_seal, copy_mode, crc32, sealed, sync

FORMAT = 2
MANIFEST = "fusedtp.json"
_DATA = re.compile(r"data-[0-9a-f]{16}")

Records = list[tuple[int, int]]  # the length and the CRC-32 of each, from a file's start to its end


def records_of(file: Path, lengths: Iterable[int]) -> Records:
    with file.open("rb") as stream:
        return [(length, crc32(stream, length)) for length in lengths]


class Draft:
    """A data folder that no manifest names yet."""

    def __init__(self, path: Path) -> None:
        self.data, self.committed = path / f"data-{secrets.token_hex(8)}", False
        self.new_folders: list[Path] = []

    def begin(self) -> str:
        self.new_folders = [folder for folder in self.data.parents if not folder.exists()]
        self.data.mkdir(parents=True)
        for other in self._others()[:1]:
            copy_mode(other, self.data)
        return self.data.name

    def commit(self, records: Mapping[str, Records]) -> None:
        """A file that `records` lacks is one record."""
        data, path, files = self.data, self.data.parent, sorted(self.data.iterdir())
        if unseen := [name for name in records if not (data / name).is_file()]:
            raise ValueError(f"save: expected a folder that all ranks share, but rank 0 finds no {data / unseen[0]}")
        whole = {file.name: records_of(file, [file.stat().st_size]) for file in files if file.name not in records}
        manifest = data / MANIFEST
        manifest.write_bytes(sealed({"format": FORMAT, "data": data.name, "records": {**whole, **records}}))
        for written in (*files, manifest, data):
            sync(written)
            copy_mode(path / MANIFEST, written)
        manifest.replace(path / MANIFEST)
        self.committed = True
        sync(path)
        for other in self._others():
            shutil.rmtree(other, ignore_errors=True)

    def _others(self) -> list[Path]:
        """The data folders of earlier saves, oldest first."""
        found = [other for other in self.data.parent.iterdir() if other != self.data and _DATA.fullmatch(other.name)]
        return sorted(found, key=lambda other: other.stat().st_mtime_ns)

    def discard(self) -> None:
        if not self.committed:
            shutil.rmtree(self.data, ignore_errors=True)
            for folder in self.new_folders:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def _parse(file: Path) -> tuple[str, dict[str, int], dict[str, Records] | None]:
    """The data folder's name, its files' sizes, and their records. Damage to the number of the format cannot turn
    the checks off, since format 1 has other keys."""
    text = file.read_bytes()
    try:
        manifest = json.loads(text)
        version = manifest["format"]
        if version == 1:
            return _DATA.findall(manifest["data"])[0], dict(manifest["bytes"]), None
        if version == FORMAT:
            check_seal(text)
            sizes = {name: sum(length for length, _ in records) for name, records in manifest["records"].items()}
            return _DATA.findall(manifest["data"])[0], sizes, manifest["records"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"load: {file} is truncated or damaged: {type(error).__name__}: {error}") from None
    raise ValueError(
        f"load: expected checkpoint format 1 or {FORMAT}, got {version} in {file}. Upgrade fusedtp, if a newer one "
        "wrote it."
    )


class Stored:
    """The current data folder, once the manifest has been found sound and all files of the right size."""

    def __init__(self, path: Path) -> None:
        if not (path / MANIFEST).is_file():
            raise FileNotFoundError(f"load: expected {MANIFEST} or safetensors in {path}. No save has finished there.")
        name, sizes, self.records = _parse(path / MANIFEST)
        self.data = path / name
        for name, expected in sizes.items():
            if not (file := self.data / name).is_file():
                raise ValueError(f"load: the checkpoint's file {file} is missing")
            if (actual := file.stat().st_size) != expected:
                raise ValueError(f"load: {file} is truncated or damaged: expected {expected} bytes, got {actual}")

    def check_whole(self, name: str, what: str) -> None:
        """For a file that is one record, and that not every checkpoint has."""
        if self.records is not None and (name in self.records or (self.data / name).exists()):
            self.check(name, {0: what})

    def check(self, name: str, contents: Mapping[int, str]) -> None:
        """Raises unless the records at these offsets, which hold `contents`, are as they were written."""
        if self.records is None:
            return
        if (records := self.records.get(name)) is None:
            raise ValueError(f"load: expected only files that {MANIFEST} lists, got {self.data / name}")
        by_offset = dict(zip(itertools.accumulate((length for length, _ in records), initial=0), records, strict=False))
        with (self.data / name).open("rb") as stream:
            for offset, what in sorted(contents.items()):
                stream.seek(offset)
                length, expected = by_offset[offset]
                if (actual := crc32(stream, length)) != expected:
                    raise ValueError(
                        f"load: {self.data / name} is damaged: expected the checksum {expected:08x} for {what}, "
                        f"got {actual:08x}"
                    )
