"""Reads a JSON file that a user has named, without trusting its size."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

MOST_BYTES = 16 << 20


class TooLarge(ValueError):
    pass


def read_json(path: Path) -> Any:
    """Reads no further than the limit, since a pipe or a device has no size to ask for."""
    with path.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise TooLarge(f"expected a file of at most {MOST_BYTES >> 20} MiB, got a larger one")
    return json.loads(content)
