"""The second half of `tune` on GPUs: its verdict on peer memory, reached in processes of their own."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fusedtp._core.meshes import device_of
from fusedtp.grid import Grid
from fusedtp.native import C, tuning_file
from fusedtp.tools import launch
from fusedtp.tools.check import operations
from fusedtp.tools.tune import timing
from fusedtp.tools.tune.peer_trial import NCCL, PeerTrial

WAIT_SECONDS = 60  # for a peer
SECONDS_EACH = 120  # for the checks, and for each layer
MATMULS_EACH = 200  # on top of that, for each layer and repeat


def judge(options: argparse.Namespace, linears: list[tuple[bool, int, int]], path: Path) -> None:
    """For the setup that was just stored. One process calls this, once its ranks are done."""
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
    settings = {"FUSEDTP_TUNING": str(path), "FUSEDTP_FORM": "auto"}
    matmuls = sum(2 * options.batch * options.length * k * n for _, k, n in linears) / setup.machine.flops
    seconds = SECONDS_EACH * (1 + len(linears)) + MATMULS_EACH * options.repeats * matmuls
    if failure := launch.try_apart(arguments, seconds, quiet=False, **settings):
        tuning_file.store_verdict(path, setup, tuning_file.Verdict(failure))
        print(f"Peer memory: FAILED, so operations stay on NCCL. {failure}")


def _check_functions() -> None:
    """Small shapes of every kind, in every dtype, on the job's own group."""
    os.environ["FUSEDTP_TRANSPORT"] = "peer"
    torch.manual_seed(0)
    group: Any = dist.group.WORLD
    device = device_of(group, "cuda")
    has_kernel = torch.tensor(C.has_fused_gemm(str(device)), dtype=torch.int32, device=device)
    dist.all_reduce(has_kernel, dist.ReduceOp.MIN)
    os.environ["FUSEDTP_FORM"] = "fused" if has_kernel else "ring"
    for name, case in operations.function_cases(device):
        errors, passed = operations.measure(case, device)
        if not passed:
            launch.stop(f"tune: {name} is off from dense on peer memory, by {max(errors):.1e} of its largest value")
    if has_kernel and not C.fused_flops():
        launch.stop("tune: no check ran on the fused kernels")
    os.environ.update(FUSEDTP_TRANSPORT="auto", FUSEDTP_FORM="auto")


def _judge(task: dict[str, Any]) -> None:
    path = Path(os.environ["FUSEDTP_TUNING"])
    setup = dataclasses.replace(tuning_file.read(path)[-1], peer=None)
    os.environ["FUSEDTP_TUNING"] = "off"
    _check_functions()
    if setup.nccl_max_ctas:
        os.environ.setdefault("FUSEDTP_NCCL_MAX_CTAS", str(setup.nccl_max_ctas))
    grid = Grid(sequence_parallel=task["sequence_parallel"])
    won: dict[str, Any] = {"forward": (), "backward": ()}
    tried = set()
    for index, (column, k, n) in enumerate(task["linears"], 1):
        trial = PeerTrial(grid, column, (task["batch"], task["length"], k), n, getattr(torch, setup.dtype))
        for direction, problem in trial.problems(setup).items():
            if (direction, problem) in tried:
                continue
            tried.add((direction, problem))
            try:
                choices, seconds = trial.wins(setup, direction, problem, task["repeats"])
            except ArithmeticError as error:
                launch.stop(str(error))
            won[direction] += tuple(choices)
            heading = f"[{index}/{len(task['linears'])}] {trial.label}, {direction}"
            launch.say(f"{heading}: {choices[0] if choices[0].pieces else NCCL}\n{timing.table(seconds)}")
    if dist.get_rank() == 0:
        tuning_file.store_verdict(path, setup, tuning_file.Verdict(**won), tried)
    count = sum(len({choice.problem for choice in choices if choice.pieces}) for choices in won.values())
    launch.say(f"Peer memory: passed, and will serve {count} of {len(tried)} operations.")


if __name__ == "__main__":
    launch.die_with_parent()
    _task = json.loads(sys.argv[1])
    launch.run(_judge, _task, ranks=_task["ranks"], device="cuda", timeout=WAIT_SECONDS)
