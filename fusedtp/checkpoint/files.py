"""What all writers of stored state do with files: checksums, flushing to the disk, and modes."""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

_READ_BYTES = 1 << 20


def crc32(stream: BinaryIO, length: int) -> int:
    checksum = 0
    for done in range(0, length, _READ_BYTES):
        checksum = zlib.crc32(stream.read(min(_READ_BYTES, length - done)), checksum)
    return checksum


def sealed(fields: Mapping[str, Any]) -> bytes:
    """JSON that ends with a checksum of its own text."""
    return json.dumps({**fields, "crc32": zlib.crc32(json.dumps(fields).encode())}).encode() + b"\n"


def check_seal(text: bytes) -> None:
    if text != sealed({key: value for key, value in dict(json.loads(text)).items() if key != "crc32"}):
        raise ValueError("it fails its checksum")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_mode(old: Path, new: Path) -> None:
    """Gives `new` the permissions of `old`, which it replaces, if there is one. Some file systems refuse any change of
    mode, so equal modes are left alone."""
    if old.exists() and old.is_dir() == new.is_dir() and old.stat().st_mode != new.stat().st_mode:
        shutil.copymode(old, new)
