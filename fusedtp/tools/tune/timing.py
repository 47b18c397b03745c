"""Times calls that all ranks make together, and compares the timings."""

from __future__ import annotations

import operator
import statistics
import textwrap
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Call = Callable[[], Any]
Name = TypeVar("Name")
Samples = dict[Any, list[float]]  # by a call's name, its seconds in each round
CLEAR_WIN = 0.02  # the share of the time that an alternative must save to replace the default


def _seconds(call: Call, device: torch.device, burst: int) -> float:
    """The mean time of `burst` calls. A GPU's events time them from idle, so a host that is too slow counts too."""
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(burst):
            call()
        return (time.perf_counter() - start) / burst
    torch.cuda.synchronize()
    before, after = (torch.Event(device, enable_timing=True) for _ in range(2))
    before.record()
    for _ in range(burst):
        call()
    after.record()
    torch.cuda.synchronize()
    return before.elapsed_time(after) / 1e3 / burst


def samples(
    calls: Mapping[Name, Call], device: torch.device, repeats: int, burst: int | None = None
) -> dict[Name, list[float]]:
    """Returns each call's seconds on the slowest rank, in each of `repeats` rounds. The calls' order rotates."""
    names, burst = list(calls), burst or (10 if device.type == "cuda" else 1)
    seconds = torch.zeros(len(names), repeats + 1, dtype=torch.float64)
    for round_ in range(repeats + 1):  # the first round is the warm-up
        for index in [(round_ + offset) % len(names) for offset in range(len(names))]:
            if device.type == "cuda" and burst > 1:  # an untimed call refills the caches that the last call emptied
                calls[names[index]]()
            dist.barrier()
            seconds[index, round_] = _seconds(calls[names[index]], device, burst)
    seconds = seconds.to(device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(names, seconds[:, 1:].tolist(), strict=True))


def median(call: Call, device: torch.device, repeats: int, burst: int | None = None) -> float:
    return statistics.median(samples({"": call}, device, repeats, burst)[""])


def relative(seconds: Mapping[Name, list[float]]) -> dict[Name, float]:
    """Each call's median time as a multiple of the mean of its round, which cancels drift in the machine's speed."""
    means = [statistics.mean(round_) for round_ in zip(*seconds.values(), strict=True)]
    return {name: statistics.median(map(operator.truediv, values, means)) for name, values in seconds.items()}


def clear_winner(seconds: Mapping[Name, list[float]]) -> Name:
    """Returns the first name, which is the default, unless another call is faster by CLEAR_WIN or more."""
    times = relative(seconds)
    default, best = next(iter(times)), min(times, key=times.__getitem__)
    return best if times[best] < (1 - CLEAR_WIN) * times[default] else default


def table(seconds: Samples) -> str:
    entries = [f"{name}: {statistics.median(values) * 1e3:.3g}" for name, values in seconds.items()]
    times = ", ".join(entry.replace(" ", "~") for entry in entries)  # the tildes keep an entry on one line
    return textwrap.fill(times, 110, initial_indent="      ms  ", subsequent_indent=" " * 10).replace("~", " ")
