"""Times calls on all ranks together."""

from __future__ import annotations

import statistics
import textwrap
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Call = Callable[[], Any]
Name = TypeVar("Name")


def settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _seconds(call: Call, device: torch.device, burst: int) -> float:
    """On a GPU, by its own clock. The GPU is idle at the start, so a host that cannot keep up counts too."""
    settle(device)
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(burst):
            call()
        return (time.perf_counter() - start) / burst
    before, after = (torch.Event(device, enable_timing=True) for _ in range(2))
    before.record()
    for _ in range(burst):
        call()
    after.record()
    settle(device)
    return before.elapsed_time(after) / 1e3 / burst


def samples(
    calls: Mapping[Name, Call], device: torch.device, repeats: int, burst: int | None = None
) -> dict[Name, list[float]]:
    """The slowest rank's seconds for a call, in each round. The calls take turns, in rotating order."""
    names, burst = list(calls), burst or (10 if device.type == "cuda" else 1)
    seconds = torch.zeros(len(names), repeats + 1, dtype=torch.float64)
    for round_ in range(repeats + 1):  # the first is the warm-up
        for index in [(round_ + offset) % len(names) for offset in range(len(names))]:
            if device.type == "cuda" and burst > 1:  # what the call before it evicted is found again untimed
                calls[names[index]]()
            dist.barrier()
            seconds[index, round_] = _seconds(calls[names[index]], device, burst)
    seconds = seconds.to(device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(names, seconds[:, 1:].tolist(), strict=True))


def median(call: Call, device: torch.device, repeats: int, burst: int | None = None) -> float:
    return statistics.median(samples({"": call}, device, repeats, burst)[""])


def table(seconds: Mapping[Any, float]) -> str:
    times = ", ".join(f"{str(name).replace(' ', '~')}:~{value * 1e3:.3g}" for name, value in seconds.items())
    return textwrap.fill(times, 110, initial_indent="      ms  ", subsequent_indent=" " * 10).replace("~", " ")
