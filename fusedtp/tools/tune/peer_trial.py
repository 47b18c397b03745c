"""Checks a layer on peer memory against dense, and times it beside NCCL, forward and backward."""

from __future__ import annotations

import dataclasses
import statistics
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp.grid import Layout
from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Choice, Problem, Setup, Verdict
from fusedtp.tools.tune import timing, tuner

PIECES = (1, 2, 4)
NCCL = "NCCL"
# Each run has other values than the one before, so that a buffer which is read too early gives a wrong result.
FACTORS = (-1, 2, 1)


class PeerTrial(tuner.Trial):
    """It takes peer memory as `auto` will: through a verdict."""

    def _keep_for_backward(self, dense: nn.Linear, whole: Tensor, source: Layout, target: Layout) -> None:
        upstream = torch.randn(*whole.shape[:2], dense.out_features, device=whole.device, dtype=whole.dtype)
        self.upstream = target.split(upstream)
        self.expected_gradients = source.split(upstream @ dense.weight), upstream.flatten(0, 1).T @ whole.flatten(0, 1)

    def _step(self, tuning: Any, factor: int = 1) -> tuple[Tensor, Tensor]:
        self._follow(tuning)
        x = (self.x * factor).requires_grad_()
        return x, self.layer(x)

    def _gradients(self, tuning: Any, x: Tensor, y: Tensor, upstream: Tensor) -> Any:
        self._follow(tuning)
        with torch.autograd.set_multithreading_enabled(False):  # the last choice is the calling thread's
            return torch.autograd.grad(y, (x, self.layer.weight), upstream, retain_graph=True)

    def problems(self, setup: Setup) -> dict[str, Problem]:
        """By direction. One in which no activation travels is left out."""
        found = {"forward": self.problem} if self.problem else {}
        tuning = tuning_file.native([setup])
        self._gradients(tuning, *self._step(tuning), self.upstream)
        column = self.arguments[0]
        return found | (
            {"backward": Problem.of(C.last_choice().problem)} if column or self.grid.sequence_parallel else {}
        )

    def _holds(self, tuning: Any, direction: str, choice: Choice) -> bool:
        """Raises if it is wrong. False if the operation does not go to peer memory in this form."""
        for factor in FACTORS:
            x, y = self._step(tuning, factor)
            pairs = [(y.detach(), self.expected * factor)]
            if direction == "backward":
                dx, dw = self._gradients(tuning, x, y, self.upstream * factor)
                pairs = [
                    (dx, self.expected_gradients[0] * factor),
                    (dw.full_tensor(), self.expected_gradients[1] * factor**2),
                ]
            if not C.last_transport().startswith("symmetric"):
                return False
            for actual, expected in pairs:
                self.check(choice, actual, expected)
        return True

    def wins(
        self, setup: Setup, direction: str, problem: Problem, repeats: int
    ) -> tuple[list[Choice], dict[Any, float]]:
        """The choices to keep, and every contender's median seconds. A fused winner is followed by the best
        piecewise choice that wins too, for groups that may not use the kernel."""
        tunings: dict[Any, Any] = {NCCL: tuning_file.native([setup])}
        forms = ("sliced", "ring") if problem.schedule == "all_reduce" else ("ring", "fused")
        for choice in (Choice(problem, pieces, form) for form in forms for pieces in PIECES):
            only: Any = {direction: (choice,)}
            tuning = tuning_file.native([dataclasses.replace(setup, peer=Verdict(**only))])
            if self._holds(tuning, direction, choice):
                tunings[choice] = tuning

        x, y = self._step(tunings[NCCL])
        backward = partial(self._gradients, x=x, y=y, upstream=self.upstream)
        calls = {
            name: partial(self.run if direction == "forward" else backward, each) for name, each in tunings.items()
        }
        seconds = timing.samples(calls, self.grid.device, 2 * repeats)
        piecewise = {name: values for name, values in seconds.items() if name == NCCL or name.form != "fused"}
        winners = dict.fromkeys(map(tuner.challenge, (seconds, piecewise)))
        medians = {name: statistics.median(values) for name, values in seconds.items()}
        return [name for name in winners if name != NCCL] or [Choice(problem, 0, "whole")], medians
