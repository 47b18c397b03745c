"""Checks and times a layer in every form, with every candidate number of pieces."""

from __future__ import annotations

import dataclasses
import operator
import statistics
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp.grid import Grid, Layout, scheme_of, variant
from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Choice, Problem, Setup
from fusedtp.nn.linear import ColumnLinear, RowLinear
from fusedtp.tools.tune import timing

# How many candidates go on after each heat. Each heat has twice the rounds of the one before.
HEATS = (5, 3, 1)
# What is off by default must save this share of the time to be turned on.
CLEAR_WIN = 0.02

Name = TypeVar("Name")
_in_use: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()

# The largest error allowed against dense, as a share of the largest dense value.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def use(grid: Grid, tuning: Any) -> None:
    _in_use[scheme_of(grid).comm.group] = tuning
    C.use_tuning(scheme_of(grid).comm.name, str(grid.device), tuning)


def _shares(seconds: Mapping[Name, Sequence[float]]) -> dict[Name, float]:
    """A machine's speed drifts, so each time counts against the others of its own round."""
    typical = [statistics.mean(round_) for round_ in zip(*seconds.values(), strict=True)]
    return {name: statistics.median(map(operator.truediv, values, typical)) for name, values in seconds.items()}


def challenge(seconds: Mapping[Name, Sequence[float]]) -> Name:
    """The first stands, unless another clearly wins."""
    shares = _shares(seconds)
    default, best = next(iter(shares)), min(shares, key=shares.__getitem__)
    return best if shares[best] < (1 - CLEAR_WIN) * shares[default] else default


class Trial:
    """A real layer's forward, called as a model calls it. So the problem is the one that the layer will look up."""

    @torch.no_grad()
    def __init__(self, grid: Grid, column: bool, shape: Sequence[int], out_features: int, dtype: torch.dtype) -> None:
        self.arguments = column, shape, out_features, dtype
        shape = (scheme_of(grid).padded(shape[0]), *shape[1:])
        divides = shape[1] % scheme_of(grid).comm.topology.size(*scheme_of(grid).outer.sequence) == 0
        self.grid = grid = variant(grid, even=divides)  # a model exchanges no header in its layers either
        self.label = f"{'column' if column else 'row'} linear, {shape[0]} x {shape[1]}, {shape[2]} to {out_features}"

        torch.manual_seed(0)
        dense = nn.Linear(shape[-1], out_features, False, grid.device, dtype)
        whole = torch.randn(tuple(shape), device=grid.device, dtype=dtype)
        source, target = (grid.outer, grid.inner) if column else (grid.inner, grid.outer)
        self.layer = (ColumnLinear if column else RowLinear).from_dense(dense, grid)
        self.x, self.expected = source.split(whole), target.split(F.linear(whole, dense.weight))
        self._keep_for_backward(dense, whole, source, target)

        self.problem: Problem | None = None  # stays None for a layer that sends no activation in forward
        if scheme_of(grid).comm.topology.live("y", "z", "col") and (grid.sequence_parallel or not column):
            self.layer(self.x)
            self.problem = Problem.of(C.last_choice().problem)

    def _keep_for_backward(self, dense: nn.Linear, whole: Tensor, source: Layout, target: Layout) -> None:
        """This class runs none."""

    def _follow(self, tuning: Any) -> None:
        if _in_use.get(scheme_of(self.grid).comm.group) is not tuning:  # a new one starts with no choice cached
            use(self.grid, tuning)

    def run(self, tuning: Any) -> Tensor:
        self._follow(tuning)
        with torch.enable_grad():  # training keeps the gathered input, which can change the path
            return self.layer(self.x).detach()

    def train(self, tuning: Any) -> Sequence[Tensor]:
        self._follow(tuning)
        x = self.x.detach().requires_grad_()
        return torch.autograd.grad(self.layer(x), (x, self.layer.weight), self.expected)

    def candidates(self) -> list[Choice]:
        assert self.problem
        forms = ["sliced"] if self.problem.schedule == "summa" else ["sliced", "ring"]
        if (
            self.grid.device.type == "cuda"
            and not C.transport_facts(scheme_of(self.grid).comm.name, str(self.grid.device)).collectives
        ):
            forms += ["fused"] * (self.grid.scheme == "1d")
        pipelined = [Choice(self.problem, n, form) for form in forms for n in C.CANDIDATES[1 + (form == "sliced") :]]
        return [Choice(self.problem, 0, "whole"), *pipelined]

    def call(self, setup: Setup, choice: Choice) -> timing.Call:
        """Holds the choice against dense first."""
        call = partial(self.run, tuning_file.native([dataclasses.replace(setup, choices=(choice,))]))
        self.check(choice, call(), self.expected)
        return call

    def check(self, choice: Choice, actual: Tensor, expected: Tensor) -> None:
        error = torch.zeros(2, dtype=torch.float64, device=actual.device)
        if actual.numel():
            error[0], error[1] = (actual - expected).abs().max(), expected.abs().max()
        dist.all_reduce(error.nan_to_num_(float("inf")), dist.ReduceOp.MAX)
        if not (share := (error[0] / error[1]).item()) <= TOLERANCES[actual.dtype]:
            raise ArithmeticError(
                f"tune: {self.label}, {choice}, is off from dense by {share:.1e} of its largest value, "
                f"expected {TOLERANCES[actual.dtype]:.0e} at most"
            )

    def race(self, setup: Setup, repeats: int) -> tuple[Choice, dict[Choice, float]]:
        """The winner, and every candidate's median seconds."""
        assert self.problem
        calls = {choice: self.call(setup, choice) for choice in self.candidates()}
        seconds: dict[Choice, list[float]] = {choice: [] for choice in calls}
        left = []
        for heat, going_on in enumerate(HEATS):
            for choice, values in timing.samples(calls, self.grid.device, repeats << heat).items():
                seconds[choice] += values
            shares = _shares({choice: seconds[choice] for choice in calls})
            calls = {choice: calls[choice] for choice in sorted(shares, key=shares.__getitem__)[:going_on]}
            left.append(list(calls))

        (winner,) = calls
        if self.grid.device.type == "cuda" and self.problem.schedule != "summa" and self.problem.feeders == 1:
            on_two = [dataclasses.replace(choice, streams=2) for choice in left[0] if choice.pieces]
            calls |= {choice: self.call(setup, choice) for choice in on_two}
            final = timing.samples(calls, self.grid.device, repeats << len(HEATS) - 1)
            winner, seconds = challenge(final), seconds | final
        return winner, {choice: statistics.median(values) for choice, values in seconds.items()}

    def on(self, grid: Grid) -> Trial:
        """The same layer on another grid of the same ranks."""
        return Trial(grid, *self.arguments)


def race_settings(
    winners: Sequence[tuple[Trial, Choice]], entrants: Mapping[Name, tuple[Grid, Setup]], repeats: int
) -> tuple[Name, dict[Name, float]]:
    """Checks and times all the winners, forward and backward, on each entrant's grid and with its setup. The first
    has the defaults. Returns the one to use, and each one's median seconds."""

    def all_on(grid: Grid, setup: Setup) -> timing.Call:
        tuning = tuning_file.native([dataclasses.replace(setup, choices=tuple(choice for _, choice in winners))])
        trials = [trial.on(grid) for trial, _ in winners]
        for trial, (_, choice) in zip(trials, winners, strict=True):
            trial.check(choice, trial.run(tuning), trial.expected)
        return lambda: [trial.train(tuning) for trial in trials]

    calls = {name: all_on(*entrant) for name, entrant in entrants.items()}
    seconds = timing.samples(calls, winners[0][0].grid.device, repeats << len(HEATS) - 1)
    return challenge(seconds), {name: statistics.median(values) for name, values in seconds.items()}


def both_ways(linears: Sequence[tuple[bool, int, int]]) -> list[tuple[bool, int, int]]:
    """Each (column, in, out) with its mirror image, whose forward is its backward."""
    return list(dict.fromkeys(way for column, k, n in linears for way in ((column, k, n), (not column, n, k))))
