"""The folder of a sharded checkpoint. Its manifest, `fusedtp.json`, names the data folder that holds the files.

The manifest of format 1 lists the size of each file. That of format 2 lists the length and the checksum of each record
of each file, and ends with a checksum of its own text."""

from __future__ import annotations

import itertools
import json
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from fusedtp.checkpoint.files import Records, crc32, parsing, records_of, sealed, unsealed
from fusedtp.checkpoint.staging import DATA_FOLDER, MANIFEST, StagedFolder

FORMAT = 2


class NewData(StagedFolder):
    """The data folder of a save that is under way. No manifest names it until `finish`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / f"data-{secrets.token_hex(8)}")

    def begin(self) -> None:
        self.create(min(_data_folders(self.path.parent), key=lambda path: path.stat().st_mtime_ns, default=None))

    def finish(self, records: Mapping[str, Records]) -> None:
        """Replaces the manifest, and then removes the earlier data. A file that `records` lacks is one record."""
        data = self.path
        if unseen := [name for name in records if not (data / name).is_file()]:
            raise ValueError(f"save: expected a folder that all ranks share, but rank 0 finds no {data / unseen[0]}")
        others = {file.name: records_of(file) for file in sorted(data.iterdir()) if file.name not in records}
        (data / MANIFEST).write_bytes(sealed({"format": FORMAT, "data": data.name, "records": {**others, **records}}))
        self.commit(data / MANIFEST, data.parent / MANIFEST)
        for earlier in _data_folders(data.parent):
            if earlier != data:
                shutil.rmtree(earlier, ignore_errors=True)


def _data_folders(folder: Path) -> list[Path]:
    return [path for path in folder.glob("data-*") if DATA_FOLDER.fullmatch(path.name)]


def _parse(file: Path) -> tuple[str, dict[str, int], dict[str, Records] | None]:
    """Returns the data folder's name, the sizes of its files, and their records, which format 1 lacks. Damage to the
    number of the format cannot turn the checksums off, because format 1 has other keys."""
    text = file.read_bytes()
    with parsing("load", file):
        manifest = json.loads(text)
        version = manifest["format"]
        if version == 1:
            return DATA_FOLDER.findall(manifest["data"])[0], dict(manifest["bytes"]), None
        if version == FORMAT:
            files = unsealed(text)["records"]
            sizes = {name: sum(length for length, _ in records) for name, records in files.items()}
            return DATA_FOLDER.findall(manifest["data"])[0], sizes, files
    raise ValueError(
        f"load: expected checkpoint format 1 or {FORMAT}, got {version} in {file}. Upgrade fusedtp, if a newer one "
        "wrote it."
    )


class StoredData:
    """The data folder that the manifest in `folder` names. Making one checks the manifest and each file's size."""

    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).is_file():
            raise FileNotFoundError(
                f"load: expected {MANIFEST} or safetensors in {folder}. No save has finished there."
            )
        name, sizes, self.records = _parse(folder / MANIFEST)
        self.path = folder / name
        for name, expected in sizes.items():
            if not (file := self.path / name).is_file():
                raise ValueError(f"load: the checkpoint's file {file} is missing")
            if (actual := file.stat().st_size) != expected:
                raise ValueError(f"load: {file} is truncated or damaged: expected {expected} bytes, got {actual}")

    def check(self, name: str, contents: Mapping[int, str]) -> None:
        """Verifies the checksums of some records of one file. `contents` maps the offset of each record to a
        description of it for the error message."""
        if self.records is None:
            return
        if (records := self.records.get(name)) is None:
            raise ValueError(f"load: expected only files that {MANIFEST} lists, got {self.path / name}")
        by_offset = dict(zip(itertools.accumulate((length for length, _ in records), initial=0), records, strict=False))
        with (self.path / name).open("rb") as stream:
            for offset, what in sorted(contents.items()):
                stream.seek(offset)
                length, expected = by_offset[offset]
                if (actual := crc32(stream, length)) != expected:
                    raise ValueError(
                        f"load: {self.path / name} is damaged: expected the checksum {expected:08x} for {what}, "
                        f"got {actual:08x}"
                    )
