"""Finds changes of the options with which a job that does not fit would fit. Each is checked by a search of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusedtp.tools.options import MOST_COUNT
from fusedtp.tools.planner.reader import Lora
from fusedtp.tools.planner.search import Search

LORA_RANK, SHORTEST = 16, 128
Changes = Iterator[tuple[str, Search]]  # options to add to the command line, and the search that they give


def _first(changes: Iterable[tuple[str, Search]]) -> str:
    return next((options for options, search in changes if search.fits()), "")


def _halves(size: int, least: int) -> Iterator[int]:
    while (size := size // 2) >= least:
        yield size


def _more_gpus(search: Search) -> Changes:
    gpus = search.gpus
    while (gpus := 2 * gpus) <= MOST_COUNT:
        yield f"--gpus {gpus}", replace(search, gpus=gpus)


def _with_lora(search: Search) -> str:
    """Returns the options for LoRA, with more GPUs if it needs them too."""
    try:
        reader = search.reader.with_lora(Lora(LORA_RANK))
    except ValueError:
        return ""
    search = replace(search, reader=reader)
    gpus = "" if search.fits() else _first(_more_gpus(search)) or None
    return "" if gpus is None else f"--lora-rank {LORA_RANK} {gpus}".strip()


def would_fit(search: Search) -> list[str]:
    """Returns options, each of which makes the job fit when it is added to the command line."""
    sizes = [n for n in range(1, min(search.gpus, search.reader.heads) + 1) if search.gpus % n == 0 and search.ranks]
    found = [
        _first(
            [("--recompute", replace(search, recompute=True))]
            * (search.recompute is False and search.reader.recomputes)
        ),
        _first((f"--gpus {search.gpus} --ranks {n}", replace(search, ranks=n)) for n in reversed(sizes)),
        gpus := _first(_more_gpus(search)),
        _first((f"--batch {n}", replace(search, batch=n)) for n in _halves(search.batch, 1)),
        _first((f"--length {n}", replace(search, length=n)) for n in _halves(search.length, SHORTEST)),
    ]
    if not search.reader.lora and not (lora := _with_lora(search)).endswith(gpus or "\n"):
        found.insert(3, lora)
    return [options for options in found if options]
