"""Reads a JSON file that a user has named, and refuses a file that is too large."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

MOST_BYTES = 16 << 20


def read_json(path: Path) -> Any:
    """The limit is checked by reading, because the size of a pipe or of a device cannot be asked for."""
    with path.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"expected a file of at most {MOST_BYTES >> 20} MiB, got a larger one")
    return json.loads(content)
