"""Finds a linear layer's fastest schedule, by checking and timing every form with every candidate number of pieces."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core.layout import Layout
from fusedtp.grid import Grid, scheme_of, variant
from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Choice, Problem, Setup
from fusedtp.nn.linear import ColumnLinear, RowLinear
from fusedtp.tools.check.operations import TOLERANCES
from fusedtp.tools.planner.sizes import LinearShape
from fusedtp.tools.tune import timing

# Slow candidates are dropped in stages. Each stage has its timed rounds for each repeat, and the candidates it keeps.
FINAL_ROUNDS = 4
STAGES = ((1, 5), (2, 3), (FINAL_ROUNDS, 1))

Tuning = Any  # a result of `tuning_file.native`
_in_use: weakref.WeakKeyDictionary[dist.ProcessGroup, Tuning] = weakref.WeakKeyDictionary()


def use(grid: Grid, tuning: Tuning) -> None:
    """Makes the grid's operations follow `tuning`. A repeated call does nothing, so C++ keeps its cached choices."""
    comm = scheme_of(grid).comm
    if _in_use.get(comm.group) is not tuning:
        _in_use[comm.group] = tuning
        C.use_tuning(comm.name, str(grid.device), tuning)


class Trial:
    """One linear layer with a random input. It is called as a model calls it, so `problem` is what a model looks up."""

    @torch.no_grad()
    def __init__(self, grid: Grid, column: bool, shape: Sequence[int], out_features: int, dtype: torch.dtype) -> None:
        self.column, self.arguments = column, (column, shape, out_features, dtype)
        shape = (scheme_of(grid).padded(shape[0]), *shape[1:])
        divides = shape[1] % scheme_of(grid).comm.topology.size(*scheme_of(grid).outer.sequence) == 0
        self.grid = grid = variant(grid, even=divides)  # as in a model, the ranks then skip comparing shapes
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
        """A subclass that checks gradients computes the dense gradients here."""

    def run(self, tuning: Tuning) -> Tensor:
        use(self.grid, tuning)
        with torch.enable_grad():  # training saves the gathered input, which can change the code that runs
            return self.layer(self.x).detach()

    def train(self, tuning: Tuning) -> Sequence[Tensor]:
        use(self.grid, tuning)
        x = self.x.detach().requires_grad_()
        return torch.autograd.grad(self.layer(x), (x, self.layer.weight), self.expected)

    def _candidates(self, problem: Problem) -> list[Choice]:
        forms = ["sliced"] if problem.schedule == "summa" else ["sliced", "ring"]
        on_nccl = C.transport_facts(scheme_of(self.grid).comm.name, str(self.grid.device)).collectives
        if self.grid.device.type == "cuda" and self.grid.scheme == "1d" and not on_nccl:
            forms.append("fused")
        pipelined = [Choice(problem, n, form) for form in forms for n in C.CANDIDATES[1 + (form == "sliced") :]]
        return [Choice(problem, 0, "whole"), *pipelined]

    def call(self, setup: Setup, choice: Choice) -> timing.Call:
        """Returns a call that runs forward with `choice`, after comparing its result with dense."""
        call = partial(self.run, tuning_file.native([replace(setup, choices=(choice,))]))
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

    def race(self, setup: Setup, repeats: int) -> tuple[Choice, timing.Samples]:
        """Returns the fastest choice, and the timings of every candidate."""
        assert self.problem
        calls = {choice: self.call(setup, choice) for choice in self._candidates(self.problem)}
        seconds: timing.Samples = {choice: [] for choice in calls}
        survivors = []
        for rounds, keep in STAGES:
            for choice, values in timing.samples(calls, self.grid.device, repeats * rounds).items():
                seconds[choice] += values
            relative = timing.relative({choice: seconds[choice] for choice in calls})
            calls = {choice: calls[choice] for choice in sorted(relative, key=relative.__getitem__)[:keep]}
            survivors.append(list(calls))

        (winner,) = calls
        if self.grid.device.type == "cuda" and self.problem.schedule != "summa" and self.problem.feeders == 1:
            on_two_streams = [replace(choice, streams=2) for choice in survivors[0] if choice.pieces]
            calls |= {choice: self.call(setup, choice) for choice in on_two_streams}
            final = timing.samples(calls, self.grid.device, repeats * FINAL_ROUNDS)
            winner, seconds = timing.clear_winner(final), seconds | final
        return winner, seconds


def with_transposes(linears: Sequence[LinearShape]) -> list[LinearShape]:
    """Adds each linear's transpose, whose forward pass has the same problem as that linear's backward pass."""
    return list(dict.fromkeys(way for column, k, n in linears for way in ((column, k, n), (not column, n, k))))
