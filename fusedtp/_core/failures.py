"""Encodes one rank's exception so that it can be sent to the other ranks, and raises it there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_KINDS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, ValueError, TypeError, IndexError)}


class Failure(NamedTuple):
    """An exception as plain values, since a header is JSON and not every exception can be pickled."""

    kind: str
    errno: int | None
    text: str


def encoded(op: str, error: Exception) -> Failure:
    """Keeps the kinds in `_KINDS`. Any other becomes a RuntimeError whose text names `op` and the original kind."""
    number = error.errno if isinstance(error, OSError) else None
    for name, kind in _KINDS.items():
        if isinstance(error, kind):
            return Failure(name, number, str(error).removeprefix(f"[Errno {number}] "))
    return Failure("RuntimeError", None, f"{op}: {type(error).__name__}: {error}")


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def raise_first(outcomes: Mapping[int, Failure | None], own: Exception | None = None) -> None:
    """Raises the failure of the lowest rank that has one, and names the ranks that failed in the same way.
    `own` is this rank's exception, which becomes the cause."""
    if not (failed := sorted(rank for rank, failure in outcomes.items() if failure)):
        return
    first = outcomes[failed[0]]
    assert first is not None
    alike = [rank for rank in failed if outcomes[rank] == first]
    text = f"{first.text} (on {name_ranks(alike)})"
    raise (_KINDS.get(first.kind, RuntimeError)(text) if first.errno is None else OSError(first.errno, text)) from own
