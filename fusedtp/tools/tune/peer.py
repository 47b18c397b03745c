"""The second half of `tune` on GPUs: compares peer memory with dense and times it against NCCL, in new processes."""

from __future__ import annotations

import argparse
import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusedtp._core.layout import Layout
from fusedtp._core.meshes import device_of
from fusedtp.grid import Grid
from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Choice, PeerResult, Problem, Setup
from fusedtp.tools import launch
from fusedtp.tools.check import operations
from fusedtp.tools.planner.sizes import LinearShape
from fusedtp.tools.tune import store, timing, tuner

WAIT_SECONDS = 60  # how long a rank waits for another rank
SECONDS_EACH = 120  # the time limit allows this much for the checks, and as much for each layer
MATMULS_EACH = 200  # the limit also allows the time of this many matmuls for each layer and repeat
PIECES = (1, 2, 4)
NCCL = "NCCL"
# Successive runs scale their inputs by these factors, so that a buffer which is read too early gives a wrong result.
FACTORS = (-1, 2, 1)


class PeerTrial(tuner.Trial):
    """Runs a layer on peer memory as a tuned job will: through a setup whose `peer` field names the choice."""

    def _keep_for_backward(self, dense: nn.Linear, whole: Tensor, source: Layout, target: Layout) -> None:
        upstream = torch.randn(*whole.shape[:2], dense.out_features, device=whole.device, dtype=whole.dtype)
        self.upstream = target.split(upstream)
        self.expected_gradients = source.split(upstream @ dense.weight), upstream.flatten(0, 1).T @ whole.flatten(0, 1)

    def _forward(self, tuning: tuner.Tuning, factor: int = 1) -> tuple[Tensor, Tensor]:
        tuner.use(self.grid, tuning)
        x = (self.x * factor).requires_grad_()
        return x, self.layer(x)

    def _gradients(self, tuning: tuner.Tuning, x: Tensor, y: Tensor, upstream: Tensor) -> Any:
        tuner.use(self.grid, tuning)
        with torch.autograd.set_multithreading_enabled(False):  # `C.last_choice` sees only the calling thread
            return torch.autograd.grad(y, (x, self.layer.weight), upstream, retain_graph=True)

    def problems(self, setup: Setup) -> dict[str, Problem]:
        """The layer's problem in "forward" and in "backward". A direction that sends no activation is left out."""
        found = {"forward": self.problem} if self.problem else {}
        tuning = tuning_file.native([setup])
        self._gradients(tuning, *self._forward(tuning), self.upstream)
        if self.column or self.grid.sequence_parallel:
            found["backward"] = Problem.of(C.last_choice().problem)
        return found

    def _runs_on_peer_memory(self, tuning: tuner.Tuning, direction: str, choice: Choice) -> bool:
        """Whether the layer takes peer memory with this choice. Raises if its result then differs from dense."""
        for factor in FACTORS:
            x, y = self._forward(tuning, factor)
            pairs = [(y.detach(), self.expected * factor)]
            if direction == "backward":
                dx, dw = self._gradients(tuning, x, y, self.upstream * factor)
                expected_dx, expected_dw = self.expected_gradients
                pairs = [(dx, expected_dx * factor), (dw.full_tensor(), expected_dw * factor**2)]
            if not C.last_transport().startswith("symmetric"):
                return False
            for actual, expected in pairs:
                self.check(choice, actual, expected)
        return True

    def wins(self, setup: Setup, direction: str, problem: Problem, repeats: int) -> tuple[list[Choice], timing.Samples]:
        """Returns the choices to store, and all timings. If a fused kernel wins, the best other choice that beats
        NCCL follows it, for the groups that may not use the fused kernels."""
        tunings: dict[Any, tuner.Tuning] = {NCCL: tuning_file.native([setup])}
        forms = ("sliced", "ring") if problem.schedule == "all_reduce" else ("ring", "fused")
        for choice in (Choice(problem, pieces, form) for form in forms for pieces in PIECES):
            forced = PeerResult(forward=(choice,)) if direction == "forward" else PeerResult(backward=(choice,))
            tuning = tuning_file.native([replace(setup, peer=forced)])
            if self._runs_on_peer_memory(tuning, direction, choice):
                tunings[choice] = tuning

        x, y = self._forward(tunings[NCCL])
        timed = self.run if direction == "forward" else partial(self._gradients, x=x, y=y, upstream=self.upstream)
        calls = {name: partial(timed, tuning) for name, tuning in tunings.items()}
        seconds = timing.samples(calls, self.grid.device, 2 * repeats)
        unfused = {name: values for name, values in seconds.items() if name == NCCL or name.form != "fused"}
        winners = dict.fromkeys(map(timing.clear_winner, (seconds, unfused)))
        return [name for name in winners if name != NCCL] or [Choice(problem, 0, "whole")], seconds


def tune(options: argparse.Namespace, linears: list[LinearShape], path: Path) -> None:
    """Tries peer memory for the setup that was stored last. One process calls this, after the ranks have finished."""
    setup = tuning_file.read(path)[-1]
    if not setup.transport.startswith("nccl"):
        return
    if options.grid != "1d" or not setup.one_host or setup.ranks > torch.cuda.device_count():
        print("Peer memory: not tried. It is for a 1D grid on one host, whose GPUs one process sees, a rank on each.")
        return
    print("Peer memory: checking it against dense, and timing it beside NCCL", flush=True)
    torch.cuda.empty_cache()
    task = {name: getattr(options, name) for name in ("batch", "length", "sequence_parallel", "repeats")}
    arguments = [__name__, json.dumps(task | {"ranks": setup.ranks, "linears": linears})]
    matmuls = sum(2 * options.batch * options.length * k * n for _, k, n in linears) / setup.machine.flops
    seconds = SECONDS_EACH * (1 + len(linears)) + MATMULS_EACH * options.repeats * matmuls
    if failure := launch.run_isolated(arguments, seconds, FUSEDTP_TUNING=str(path), FUSEDTP_FORM="auto"):
        store.add_peer_result(path, setup, PeerResult(failure))
        print(f"Peer memory: FAILED, so operations stay on NCCL. {failure}")


def _check_functions() -> None:
    """Runs the function cases of the `check` command on peer memory, with the fused kernels if all ranks have them."""
    os.environ["FUSEDTP_TRANSPORT"] = "peer"
    torch.manual_seed(0)
    group: Any = dist.group.WORLD
    device = device_of(group, "cuda")
    has_kernel = torch.tensor(C.has_fused_gemm(str(device)), dtype=torch.int32, device=device)
    dist.all_reduce(has_kernel, dist.ReduceOp.MIN)
    os.environ["FUSEDTP_FORM"] = "fused" if has_kernel else "ring"
    for name, case in operations.function_cases(device).items():
        errors, passed = operations.measure(case, device)
        if not passed:
            launch.stop(f"tune: {name} is off from dense on peer memory, by {max(errors):.1e} of its largest value")
    if has_kernel and not C.fused_flops():
        launch.stop("tune: no check ran on the fused kernels")
    os.environ.update(FUSEDTP_TRANSPORT="auto", FUSEDTP_FORM="auto")


def _tune_on_ranks(task: argparse.Namespace) -> None:
    path = Path(os.environ["FUSEDTP_TUNING"])
    setup = replace(tuning_file.read(path)[-1], peer=None)
    os.environ["FUSEDTP_TUNING"] = "off"
    _check_functions()
    if setup.nccl_max_ctas:
        os.environ.setdefault("FUSEDTP_NCCL_MAX_CTAS", str(setup.nccl_max_ctas))
    grid = Grid(sequence_parallel=task.sequence_parallel)
    won: dict[str, tuple[Choice, ...]] = {"forward": (), "backward": ()}
    tried = set()
    for index, (column, k, n) in enumerate(task.linears, 1):
        trial = PeerTrial(grid, column, (task.batch, task.length, k), n, getattr(torch, setup.dtype))
        for direction, problem in trial.problems(setup).items():
            if (direction, problem) in tried:
                continue
            tried.add((direction, problem))
            try:
                choices, seconds = trial.wins(setup, direction, problem, task.repeats)
            except ArithmeticError as error:
                launch.stop(str(error))
            won[direction] += tuple(choices)
            heading = f"[{index}/{len(task.linears)}] {trial.label}, {direction}"
            launch.say(f"{heading}: {choices[0] if choices[0].pieces else NCCL}\n{timing.table(seconds)}")
    if dist.get_rank() == 0:
        store.add_peer_result(path, setup, PeerResult("", won["forward"], won["backward"]), tried)
    count = sum(len({choice.problem for choice in choices if choice.pieces}) for choices in won.values())
    launch.say(f"Peer memory: passed, and will serve {count} of {len(tried)} operations.")


if __name__ == "__main__":
    launch.die_with_parent()
    _task = argparse.Namespace(**json.loads(sys.argv[1]))
    launch.run(_tune_on_ranks, _task, ranks=_task.ranks, device="cuda", timeout=WAIT_SECONDS)
