"""Compares the tuner's choices and the planner's predictions with a second measurement of every candidate."""

from __future__ import annotations

import operator
import statistics
from typing import Any

import torch.distributed as dist

import fusedtp as tp
from fusedtp.native import C, tuning_file
from fusedtp.tools.launch import say
from fusedtp.tools.planner import step_time
from fusedtp.tools.tune import rates, tuner

from . import link
from .harness import Bench
from .linear import GPU_LAYERS

RATES = (100e6, 250e6, 600e6)  # bytes a second, for all ranks together
# Batch, sequence, hidden features, inner features.
CPU_SHAPES = [(1, 2048, 512, 1024), (1, 1024, 1024, 2048), (4, 512, 256, 4096), (1, 4096, 256, 1024),
              (2, 256, 2048, 2048), (1, 2048, 768, 1536)]  # fmt: skip
TUNER_REPEATS = 5  # the default of `tune --repeats`


def _one(bench: Bench, grid: tp.Grid, linear: tuple[bool, int, int], batch: int, length: int) -> dict[str, Any]:
    """Tunes one linear twice, and takes the second winner as the best candidate. The least of many noisy times is too
    low, so a third measurement of only the two winners gives the gap between them."""
    column, k, n = linear
    trial, repeats = tuner.Trial(grid, column, (batch, length, k), n, bench.dtype), 1 if bench.quick else TUNER_REPEATS
    setup = rates.measure(grid, bench.dtype, 1)
    tuned, best = (trial.race(setup, repeats)[0] for _ in range(2))
    setup = rates.measure(grid, bench.dtype, repeats)  # measured again, because a host's speed drifts
    cluster = step_time.make_cluster(setup.machine, setup.nodes, setup.ranks, bench.dtype.itemsize)
    axes = C.Line(1, 1), C.Line(setup.ranks, 1), C.Line(1, 1)  # a 1D grid has all ranks along y
    predicted = cluster.linear(*axes, column, C.LinearSizes(1, batch * length, k, n)).forward.seconds

    samples = bench.time(
        {str(choice): trial.call(setup, choice) for choice in (tuned, best)}, repeats=3 * bench.repeats
    )
    seconds = {name: statistics.median(values) for name, values in samples.items()}
    behind = statistics.median(map(operator.truediv, samples[str(tuned)], samples[str(best)])) - 1
    error = predicted / seconds[str(tuned)] - 1
    figures = f"{seconds[str(tuned)] * 1e3:10.2f}{behind:+9.1%}{error:+11.1%}"
    say(f"  {trial.label:42}{tuned!s:26}{best!s:26}{figures}")
    quartiles = {name: statistics.quantiles(values, n=4)[::2] for name, values in samples.items()}
    row: dict[str, Any] = {"benchmark": "tuner", "shape": trial.label, "seconds": seconds, "quartiles": quartiles}
    row |= {"tuned": tuned.pieces, "best": best.pieces, "tuned_form": tuned.form, "best_form": best.form}
    return row | {"predicted": predicted, "behind": behind, "prediction_error": error}


def choices(bench: Bench) -> None:
    if dist.get_world_size() == 1:
        return bench.skip("the tuner", "it needs 2 or more ranks")
    grid = tp.Grid()
    shapes = bench.shapes(CPU_SHAPES, [(1, tokens, *layer) for layer in GPU_LAYERS for tokens in (2048, 8192)])
    for rate in bench.shapes(RATES, RATES) if bench.emulated else [None]:
        heading = f"Emulated link at {rate / 1e6:.0f} MB/s" if rate else "Real link"
        say(f"\n{heading:44}{'tuned':26}{'best':26}        ms   behind  predicted")
        with link.limited(rate):
            for batch, length, hidden, inner in shapes:
                for linear in tuner.with_transposes([(True, hidden, inner)]):
                    bench.rows.append(_one(bench, grid, linear, batch, length) | {"link_bytes_per_second": rate})
    tuner.use(grid, tuning_file.native([]))  # the suites that follow may share this group
    gaps, errors = [row["behind"] for row in bench.rows], [abs(row["prediction_error"]) for row in bench.rows]
    for title, values in (("Tuned choices, behind the best", gaps), ("Predictions, off by", errors)):
        say(f"{title}: median {statistics.median(values):.1%}, worst {max(values):.1%}, in {len(values)} cases")
