"""Holds the tuner and the planner against a second, separate measurement of every candidate."""

from __future__ import annotations

import operator
import statistics
from typing import Any

import torch.distributed as dist

import fusedtp as tp
from fusedtp.grid import scheme_of
from fusedtp.native import tuning_file
from fusedtp.tools.launch import say
from fusedtp.tools.planner import step_time
from fusedtp.tools.tune import rates, tuner

from . import link
from .harness import Bench
from .linear import GPU_LAYERS

RATES = (100e6, 250e6, 600e6)  # bytes a second, for all ranks together
# batch, sequence, hidden, inner
CPU_SHAPES = [(1, 2048, 512, 1024), (1, 1024, 1024, 2048), (4, 512, 256, 4096), (1, 4096, 256, 1024),
              (2, 256, 2048, 2048), (1, 2048, 768, 1536)]  # fmt: skip
TUNED_WITHIN, PREDICTED_WITHIN = 0.05, 0.20
TUNER_REPEATS = 5  # the command's default


def _one(bench: Bench, grid: tp.Grid, linear: tuple[bool, int, int], batch: int, length: int) -> dict[str, Any]:
    """A second race names the best candidate. The least of many noisy times is too low, so the gap between the two
    winners comes from a third measurement, of those two alone."""
    column, k, n = linear
    trial, repeats = tuner.Trial(grid, column, (batch, length, k), n, bench.dtype), 1 if bench.quick else TUNER_REPEATS
    setup = rates.measure(grid, bench.dtype, 1)
    tuned, best = (trial.race(setup, repeats)[0] for _ in range(2))
    setup = rates.measure(grid, bench.dtype, repeats)  # just before it is needed, as a host's speed drifts
    cluster = step_time.Cluster(scheme_of(grid).sizes, setup.machine, setup.nodes, bench.dtype.itemsize)
    predicted = cluster.forward_seconds(column, batch * length, k, n)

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
                for linear in tuner.both_ways([(True, hidden, inner)]):
                    bench.rows.append(_one(bench, grid, linear, batch, length) | {"link_bytes_per_second": rate})
    tuner.use(grid, tuning_file.native([]))  # the suites that follow may share this group
    gaps, errors = [row["behind"] for row in bench.rows], [abs(row["prediction_error"]) for row in bench.rows]
    for title, values, limit in (("Tuned choices", gaps, TUNED_WITHIN), ("Predictions", errors, PREDICTED_WITHIN)):
        within = sum(value <= limit for value in values)
        say(f"{title}: {within} of {len(values)} within {limit:.0%}, the worst {max(values):.1%}")
