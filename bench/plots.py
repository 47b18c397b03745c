"""Plots the JSON results in a folder. `python -m bench.plots FOLDER` draws the plots again, on any machine."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

Results = dict[str, Any]
COLOURS = {"matmul": "#2a6fb0", "transfer": "#e08a1e"}


def _setting(results: Results, row: dict[str, Any]) -> str:
    link = "emulated link" if row.get("link_bytes_per_second") else "no emulated link"
    return f"{results['hardware']}, {results['dtype'].removeprefix('torch.')}" + f", {link}" * (
        "CPU" in results["hardware"]
    )


def _by_benchmark(results: Results) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in results["rows"]:
        if row.get("speed_up"):
            groups.setdefault(row["benchmark"], []).append(row)
    return groups


def _with_error_bars(rows: list[dict[str, Any]], rival: str) -> tuple[list[float], list[list[float]]]:
    """Returns the speed-ups over `rival`, and their lower and upper error bars from the quartiles of fusedtp's time."""
    middle = [row["speed_up"][rival] for row in rows]
    ends = [[row["seconds"][rival] / row["quartiles"]["fusedtp"][end] for row in rows] for end in (1, 0)]
    return middle, [[abs(value - mid) for value, mid in zip(end, middle, strict=True)] for end in ends]


def by_shape(suites: list[Results]) -> Figure | None:
    panels = [(results, title, rows) for results in suites for title, rows in _by_benchmark(results).items()]
    if not panels:
        return None
    heights = [1.1 + 0.22 * len(rows) * len(rows[0]["speed_up"]) for _, _, rows in panels]
    figure = Figure((10, sum(heights) + 0.5), layout="constrained")
    for axes, (results, title, rows) in zip(
        figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0], panels, strict=True
    ):
        rivals = [rival for rival in rows[0]["speed_up"] if all(rival in row["speed_up"] for row in rows)]
        for index, rival in enumerate(rivals):
            middle, errors = _with_error_bars(rows, rival)
            positions = [position + 0.8 * ((index + 0.5) / len(rivals) - 0.5) for position in range(len(rows))]
            axes.barh(positions, middle, 0.8 / len(rivals), xerr=errors, label=f"over {rival}")
        axes.set_yticks(range(len(rows)), [row["shape"] for row in rows])
        axes.invert_yaxis()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(
            f"{results['suite']}: {title}\n{rows[0]['ranks']} ranks, {_setting(results, rows[0])}",
            loc="left",
            fontsize=9,
        )
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.supxlabel("speed-up (bars span our quartiles)")
    return figure


def by_link_rate(results: Results) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for title, rows in _by_benchmark(results).items():
        speeds = [row["seconds"]["matmul"] / row["seconds"]["transfer"] for row in rows]
        for rival in rows[0]["speed_up"]:
            axes.errorbar(speeds, *_with_error_bars(rows, rival), marker="o", capsize=3, label=f"{title} over {rival}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="link rate, where 1 makes the transfer as long as the matmul", ylabel="speed-up")
    axes.set_title(_setting(results, results["rows"][0]), loc="left", fontsize=10)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.legend(frameon=False)
    return figure


def timeline(results: Results) -> Figure:
    row = results["rows"][0]
    figure = Figure((8, 2.6), layout="constrained")
    for axes, (name, run) in zip(figure.subplots(len(row["runs"]), sharex=True), row["runs"].items(), strict=True):
        for position, (lane, colour) in enumerate(COLOURS.items()):
            bars = [(start * 1e3, (end - start) * 1e3) for start, end in run[lane]]
            axes.broken_barh(bars, (-position - 0.4, 0.8), facecolor=colour, edgecolor="white", linewidth=0.6)
        axes.set_yticks([0, -1], list(COLOURS))
        axes.set_title(f"{name}: {run['seconds'] * 1e3:.3g} ms", loc="left", fontsize=10)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_xlim(left=0, auto=None)
    axes.set_xlabel(f"ms on rank 0. Gather-matmul, {row['shape']}; {_setting(results, row)}", fontsize=9)
    return figure


def draw(folder: Path, names: list[str] | None = None) -> list[Path]:
    """Draws the suites in `names`, or all suites in the folder, and returns the paths of the plots."""
    paths = sorted(folder.glob("*.json")) if names is None else [folder / f"{name}.json" for name in names]
    suites = {
        path.stem: results | {"suite": path.stem} for path in paths if (results := json.loads(path.read_text()))["rows"]
    }
    figures = {"speed-up-by-shape": by_shape([results for name, results in suites.items() if name != "rates"])}
    figures["speed-up-by-link-rate"] = by_link_rate(suites["rates"]) if "rates" in suites else None
    figures["timeline"] = timeline(suites["timeline"]) if "timeline" in suites else None
    drawn = {folder / f"{name}.svg": figure for name, figure in figures.items() if figure}
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusedtp"}):
        for path, figure in drawn.items():
            figure.savefig(path, metadata={"Date": None})
    return list(drawn)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (drawn := draw(Path(sys.argv[1]))):
        raise SystemExit("usage: python -m bench.plots FOLDER, a folder with the JSON results of `python -m bench`")
    print(*drawn, sep="\n")
