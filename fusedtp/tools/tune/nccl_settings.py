"""Tries the settings for NCCL that are off by default, one after the other. Each stays off unless it clearly wins."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusedtp._core.nccl import VARIABLES
from fusedtp.grid import Grid
from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Choice, Setup
from fusedtp.tools.launch import say
from fusedtp.tools.tune import rates, timing, tuner

CAPS, CARVE_OUTS = (16, 8), (16, 32)
COPY_ENGINES_SINCE = (2, 28)  # the first version of NCCL with all-gathers on copy engines


@dataclass(frozen=True)
class Search:
    grid: Grid
    make_grid: Callable[[], Grid]  # makes another grid like `grid`, which reads the environment variables anew
    winners: Sequence[tuple[tuner.Trial, Choice]]  # the tuned layers, each with its fastest schedule
    repeats: int

    def best(self, setup: Setup) -> Setup:
        if not os.environ.get(VARIABLES["max_ctas"]):
            setup = self._try("The cap on NCCL's blocks", setup, "nccl_max_ctas", CAPS)
        if cap := setup.nccl_max_ctas:
            if self.grid.scheme == "1d":  # other schemes measure their links on the default group, which has no cap
                setup = rates.measure(self._grid_for(setup), getattr(torch, setup.dtype), self.repeats)
            setup = replace(setup, machine=replace(setup.machine, nccl_multiprocessors=cap), nccl_max_ctas=cap)
        if self.grid.scheme in ("1d", "3d"):
            counts = [count for count in CARVE_OUTS if 2 * count < setup.machine.multiprocessors]
            setup = self._try("The multiprocessors that cuBLAS leaves to NCCL", setup, "carve_out", counts)
        if self.grid.scheme == "1d" and setup.one_host and torch.cuda.nccl.version() >= COPY_ENGINES_SINCE:
            gathers = [choice.problem for _, choice in self.winners if choice.problem.schedule == "gather"]
            largest = max((each.tokens * each.travelling * setup.element_size for each in gathers), default=0)
            # The buffer holds the largest gather that a tuned choice can serve, and 1 MiB for aligning its slices.
            sizes = [int(C.TOKEN_REACH * largest) + (1 << 20)] if gathers else []
            setup = self._try("Bytes for NCCL's copy-engine gathers", setup, "nccl_window_bytes", sizes)
        return setup

    def _grid_for(self, setup: Setup) -> Grid:
        """NCCL fixes the cap and the buffer when it makes a communicator, so each value needs a new grid."""
        values = {VARIABLES["max_ctas"]: setup.nccl_max_ctas, VARIABLES["window_bytes"]: setup.nccl_window_bytes}
        added = {name: str(value) for name, value in values.items() if value and not os.environ.get(name)}
        os.environ.update(added)
        try:
            return self.make_grid() if added else self.grid
        finally:
            for name in added:
                del os.environ[name]

    def _all_layers(self, grid: Grid, setup: Setup) -> timing.Call:
        """Compares the tuned layers with dense on `grid`. Returns a call that runs them all, forward and backward."""
        tuning = tuning_file.native([replace(setup, choices=tuple(choice for _, choice in self.winners))])
        trials = [tuner.Trial(grid, *trial.arguments) for trial, _ in self.winners]
        for trial, (_, choice) in zip(trials, self.winners, strict=True):
            trial.check(choice, trial.run(tuning), trial.expected)
        return lambda: [trial.train(tuning) for trial in trials]

    def _try(self, title: str, setup: Setup, field: str, values: Sequence[int]) -> Setup:
        """Times the layers with `field` of the setup at 0 and at each of `values`, and returns the setup to use."""
        if not values:
            return setup
        changes: dict[str, Any] = {str(value or "none"): {field: value} for value in (0, *values)}
        setups = {name: replace(setup, **change) for name, change in changes.items()}
        try:
            grids = {name: self._grid_for(each) for name, each in setups.items()}
        except RuntimeError as error:  # every rank gets this error where the GPUs lack multicast, which a buffer needs
            say(f"{title}: none, since NCCL refuses the setting here ({str(error).splitlines()[0]})")
            return setup
        calls = {name: self._all_layers(grids[name], each) for name, each in setups.items()}
        seconds = timing.samples(calls, self.grid.device, self.repeats * tuner.FINAL_ROUNDS)
        winner = timing.clear_winner(seconds)
        say(f"{title}: {winner}\n{timing.table(seconds)}")
        return setups[winner]
