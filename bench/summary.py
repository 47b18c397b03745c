"""The summary that ends a run: a table of each comparison's fastest contender, and then the step's throughput."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .harness import OURS

HEADINGS = ("Suite", "Benchmark", "Shape", "Fastest", "ms", "Best rival", f"{OURS} over it")
NUMBERS = (4, 6)
CLOSE = "*"


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    seconds, rivals = row["seconds"], [name for name in row["speed_up"] if name in row["contenders"]]
    fastest, rival = (min(names, key=seconds.get) for names in (row["contenders"], rivals))
    (our_low, our_high), (low, high) = row["quartiles"][OURS], row["quartiles"][rival]
    speed_up = f"{row['speed_up'][rival]:.2f}x{CLOSE if our_low <= high and low <= our_high else ' '}"
    return row["benchmark"], row["shape"], fastest, f"{seconds[fastest] * 1e3:.3f}", rival, speed_up


def _lines(suites: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield from dict.fromkeys(f"Skipped {what}" for results in suites.values() for what in results["skipped"])
    body = [
        (name, *_cells(row))
        for name, results in suites.items()
        for row in results["rows"]
        if set(row.get("speed_up", ())) & set(row.get("contenders", ()))
    ]
    if not body:
        yield "Nothing was timed beside a rival."
        return
    first = next(iter(suites.values()))
    link = ", emulated link" * (first["link"] == "emulated")
    yield f"\n{first['hardware']}, {first['dtype'].removeprefix('torch.')}{link}. {CLOSE} marks quartiles that overlap."
    widths = [max(map(len, column)) for column in zip(HEADINGS, *body, strict=True)]
    for cells in (HEADINGS, *body):
        aligned = (f"{cell:{'>' if i in NUMBERS else '<'}{widths[i]}}" for i, cell in enumerate(cells))
        yield "  ".join(aligned).rstrip()


def _throughput(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yields the tokens a second and the exposed communication of each row of the suite `step`, and then advice."""
    if rows := [row for row in rows if "tokens_per_second" in row]:
        yield "\nThrough all the layers, without the head, the loss and the optimizer:"
    for row in rows:
        what = row["shape"] + row["benchmark"].removeprefix("a layer of a step")
        exposed = f" Exposed communication is {row['exposed_share']:.0%} of the step." if "exposed_share" in row else ""
        yield f"  {what}: {row['tokens_per_second']:,.0f} tokens a second.{exposed}"
    if advice := dict.fromkeys(line for row in rows for line in row.get("advice", ())):
        yield "To try next:"
        yield from (f"  {line}" for line in advice)


def table(folder: Path, names: Sequence[str]) -> str:
    suites = {name: json.loads((folder / f"{name}.json").read_text()) for name in names}
    return "\n".join([*_lines(suites), *_throughput(suites["step"]["rows"] if "step" in suites else ())])
