"""Checksums of stored files, and readers that name the file when it is damaged."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

_READ_BYTES = 1 << 20

# A record is a part of a file that is read in one piece. This lists the length and the CRC-32 of each, in order.
Records = list[tuple[int, int]]


def crc32(stream: BinaryIO, length: int) -> int:
    checksum = 0
    for done in range(0, length, _READ_BYTES):
        checksum = zlib.crc32(stream.read(min(_READ_BYTES, length - done)), checksum)
    return checksum


def records_of(file: Path, lengths: Iterable[int] | None = None) -> Records:
    """Computes the checksums of consecutive records. Without `lengths`, the whole file is one record."""
    with file.open("rb") as stream:
        return [(length, crc32(stream, length)) for length in lengths or [file.stat().st_size]]


def sealed(fields: Mapping[str, Any]) -> bytes:
    """Returns `fields` as JSON, with a last field that holds the checksum of the text of the others."""
    return json.dumps({**fields, "crc32": zlib.crc32(json.dumps(fields).encode())}).encode() + b"\n"


def unsealed(text: bytes) -> dict[str, Any]:
    """Returns the fields that were given to `sealed`, after verifying their checksum."""
    fields = {key: value for key, value in dict(json.loads(text)).items() if key != "crc32"}
    if text != sealed(fields):
        raise ValueError("it fails its checksum")
    return fields


@contextlib.contextmanager
def parsing(op: str, file: Path, also: type[Exception] = ValueError) -> Iterator[None]:
    """Turns the errors of parsing `file`, and those of the kind `also`, into a ValueError that names the file."""
    try:
        yield
    except (ValueError, LookupError, TypeError, also) as error:
        raise ValueError(f"{op}: {file} is truncated or damaged: {type(error).__name__}: {error}") from None


def read_pickle(op: str, file: Path) -> Any:
    """Reads a file from `torch.save` onto the CPU, without running any code in it."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{op}: {file} is damaged, or holds more than tensors and plain values") from error
