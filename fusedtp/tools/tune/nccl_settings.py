"""Tries the settings for NCCL that are off by default, one after the other. Each stays off unless it clearly wins."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from fusedtp._core.nccl import VARIABLES
from fusedtp.grid import Grid
from fusedtp.native import C
from fusedtp.native.tuning_file import Choice, Setup
from fusedtp.tools.tune import rates, timing, tuner

CAPS, CARVE_OUTS = (16, 8), (16, 32)
COPY_ENGINES_SINCE = (2, 28)  # of NCCL


class Trials:
    """`make_grid` makes a grid like `grid` under the environment of the moment. `say` reports each race."""

    def __init__(
        self,
        grid: Grid,
        make_grid: Callable[[], Grid],
        winners: Iterable[tuple[tuner.Trial, Choice]],
        repeats: int,
        say: Callable[[str], None],
    ) -> None:
        self.grid, self.make_grid, self.winners, self.repeats, self.say = grid, make_grid, list(winners), repeats, say

    def best(self, setup: Setup) -> Setup:
        if not os.environ.get(VARIABLES["max_ctas"]):
            setup = self._race("The cap on NCCL's blocks", setup, "nccl_max_ctas", CAPS)
        if cap := setup.nccl_max_ctas:
            if self.grid.scheme == "1d":  # the others' probes use the job's own group, which has no cap
                setup = rates.measure(self._grid_for(setup), getattr(torch, setup.dtype), self.repeats)
            machine = dataclasses.replace(setup.machine, nccl_multiprocessors=cap)
            setup = dataclasses.replace(setup, machine=machine, nccl_max_ctas=cap)
        if self.grid.scheme in ("1d", "3d"):
            counts = [count for count in CARVE_OUTS if 2 * count < setup.machine.multiprocessors]
            setup = self._race("The multiprocessors that cuBLAS leaves to NCCL", setup, "carve_out", counts)
        if self.grid.scheme == "1d" and setup.one_host and torch.cuda.nccl.version() >= COPY_ENGINES_SINCE:
            setup = self._race("Bytes for NCCL's copy-engine gathers", setup, "nccl_window_bytes", self._windows(setup))
        return setup

    def _windows(self, setup: Setup) -> list[int]:
        """Room for the largest gather that the tuned choices serve, if any, and for aligning its slices."""
        problems = [choice.problem for _, choice in self.winners if choice.problem.schedule == "gather"]
        lengths = [problem.tokens * problem.travelling * setup.element_size for problem in problems]
        return [int(C.TOKEN_REACH * max(lengths)) + (1 << 20)] if lengths else []

    def _grid_for(self, setup: Setup) -> Grid:
        """A cap and a window are fixed when a communicator is made, so each takes a grid of its own."""
        values = {VARIABLES["max_ctas"]: setup.nccl_max_ctas, VARIABLES["window_bytes"]: setup.nccl_window_bytes}
        added = {name: str(value) for name, value in values.items() if value and not os.environ.get(name)}
        os.environ.update(added)
        try:
            return self.make_grid() if added else self.grid
        finally:
            for name in added:
                del os.environ[name]

    def _race(self, title: str, setup: Setup, field: str, values: Iterable[int]) -> Setup:
        changes: Mapping[Any, Any] = {value or "none": {field: value} for value in (0, *values)}
        if len(changes) == 1:
            return setup
        setups = {name: dataclasses.replace(setup, **change) for name, change in changes.items()}
        try:
            entrants = {name: (self._grid_for(each), each) for name, each in setups.items()}
        except RuntimeError as error:  # on every rank alike: torch has no windows on GPUs without multicast
            self.say(f"{title}: none, since NCCL refuses the setting here ({str(error).splitlines()[0]})")
            return setup
        winner, seconds = tuner.race_settings(self.winners, entrants, self.repeats)
        self.say(f"{title}: {winner}\n{timing.table(seconds)}")
        return setups[winner]
