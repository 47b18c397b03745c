"""Measures the links and the matmuls, times every candidate schedule for the given layers, and stores the winners."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from fusedtp.grid import SCHEMES, Grid
from fusedtp.native import tuning_file
from fusedtp.tools import launch
from fusedtp.tools.options import add_workload, count
from fusedtp.tools.planner.reader import plain_sizes
from fusedtp.tools.planner.sizes import LinearShape
from fusedtp.tools.tune import nccl_settings, peer, rates, store, timing, tuner


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.description = __doc__
    add_workload(parser, needs_config=False, dtype_help="bfloat16 on GPUs, else float32")
    parser.add_argument(
        "--linear",
        type=count,
        nargs=2,
        action="append",
        default=[],
        metavar=("HIDDEN", "INNER"),
        help="a column linear from HIDDEN to INNER features, and the row linear back; may be repeated",
    )
    parser.add_argument("--grid", choices=SCHEMES, default="1d")
    parser.add_argument("--depth", type=count, default=1, help="for --grid 2.5d")
    parser.add_argument("--shape", type=count, nargs=3, metavar=("X", "Y", "Z"), help="for --grid 3d")
    parser.add_argument("--sequence-parallel", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--repeats", type=count, default=5, help="timed rounds of every candidate (default: 5)")
    parser.add_argument(
        "--peer",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="on one host's GPUs, also check and time peer memory and the fused kernels",
    )
    parser.add_argument("--out", type=Path, help="default: FUSEDTP_TUNING, or ~/.config/fusedtp/tuning.json")
    launch.add_options(parser)
    parser.set_defaults(command=_start)


def _start(options: argparse.Namespace) -> None:
    linears = [(True, hidden, inner) for hidden, inner in options.linear]
    try:
        linears += plain_sizes(options.config).linears() if options.config else []
    except ValueError as error:
        raise SystemExit(f"tune: {error}") from None
    linears, path = tuner.with_transposes(linears), options.out or tuning_file.default_path()
    launch.run(_tune, options, linears, path, ranks=options.ranks, device=options.device)
    if options.peer and path and linears and os.environ.get("RANK", "0") == "0":
        peer.tune(options, linears, path)


def _on_rank_0(action: Callable[[], None]) -> None:
    """Runs an `action` on the tuning file on rank 0 alone. If the action fails, all ranks stop."""
    failure = [""]
    try:
        if dist.get_rank() == 0:
            action()
    except (OSError, ValueError) as error:
        failure = [f"tune: {error}. Nothing was stored. Remove the file, or name another with --out."]
    dist.broadcast_object_list(failure)
    if failure[0]:
        launch.stop(failure[0])


def _grid(options: argparse.Namespace) -> Grid:
    try:
        return Grid(options.grid, depth=options.depth, shape=options.shape, sequence_parallel=options.sequence_parallel)
    except ValueError as error:
        launch.stop(f"tune: {error}")


def _tune(options: argparse.Namespace, linears: list[LinearShape], path: Path | None) -> None:
    if path is None:
        launch.stop("tune: FUSEDTP_TUNING is off, so name the file with --out")
    if dist.get_world_size() == 1:
        launch.stop("tune: expected 2 or more ranks, got 1, which has no link to measure")
    _on_rank_0(lambda: store.prepare(path.resolve()))
    in_use = path == tuning_file.default_path()
    os.environ["FUSEDTP_TUNING"] = "off"  # or the grid would take an earlier run's cap on NCCL's blocks
    grid = _grid(options)
    dtype = getattr(torch, options.dtype or ("bfloat16" if grid.device.type == "cuda" else "float32"))

    launch.say(f"Measuring the matmuls and the links of {grid}")
    setup = rates.measure(grid, dtype, options.repeats)
    machine = setup.machine
    launch.say(
        f"{setup.group_kind}: {machine.flops / 1e12:.3g} TFLOP/s in {setup.dtype}, "
        f"{machine.bandwidth / 1e9:.3g} GB/s out of a rank, {machine.latency * 1e6:.0f} us a message"
    )
    tuner.use(grid, tuning_file.native([setup]))
    winners: dict[tuning_file.Problem, tuple[tuner.Trial, tuning_file.Choice]] = {}
    try:
        for index, (column, k, n) in enumerate(linears, 1):
            trial = tuner.Trial(grid, column, (options.batch, options.length, k), n, dtype)
            heading = f"[{index}/{len(linears)}] {trial.label}"
            if trial.problem is None or trial.problem in winners:
                launch.say(f"{heading}: {'as above' if trial.problem else 'nothing to choose'}")
                continue
            choice, seconds = trial.race(setup, options.repeats)
            winners[trial.problem] = trial, choice
            launch.say(f"{heading}: {choice}\n{timing.table(seconds)}")
        if winners and machine.pair_bandwidth:  # this rate is measured only on NCCL
            search = nccl_settings.Search(grid, lambda: _grid(options), list(winners.values()), options.repeats)
            setup = search.best(setup)
    except ArithmeticError as error:
        launch.stop(f"{error}. Nothing was stored.")

    choices = tuple(choice for _, choice in winners.values())
    _on_rank_0(lambda: store.add_setup(path, dataclasses.replace(setup, choices=choices)))
    launch.say(f"Stored in {path}." + ("" if in_use else f" To use it: FUSEDTP_TUNING={path}"))
