"""Checks, times and reports a set of contenders."""

from __future__ import annotations

import functools
import importlib
import os
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from fusedtp.native import C
from fusedtp.tools.launch import hardware, say
from fusedtp.tools.tune import timing

from . import link
from .model import Model

Call = timing.Call
Samples = dict[str, list[float]]
OURS = "fusedtp"
CONTROL = f"{OURS}, pieces=0"  # our own path, with nothing pipelined
BALANCE_TOLERANCE, ATTEMPTS = 0.1, 3


@functools.cache
def _peer_group(device: str) -> dist.ProcessGroup:
    """The default group's transport is settled at its first use, and the suites on GPUs share that group."""
    group: Any = dist.new_group()
    with mock.patch.dict(os.environ, FUSEDTP_TRANSPORT="peer"):
        C.transport_facts(group.group_name, device)
    return group


@dataclass(frozen=True)
class Balance:
    """Asks for a link on which `transfer` takes `ratio` times as long as `matmul`, the unsplit one."""

    matmul: Call
    transfer: Call
    total_bytes: int  # that `transfer` sends, over all ranks
    ratio: float = 1
    matmuls: int = 1  # how many such matmuls a contender does; the hidden share is reported for one


@dataclass
class Bench:
    device: torch.device
    dtype: torch.dtype
    emulated: bool
    repeats: int
    quick: bool
    group: dist.ProcessGroup | None = None  # for our own operations
    modelled: bool = False  # the times are the emulator's model of a GPU, which computes no large product
    model: Model | None = None  # whose shapes replace a suite's own
    rows: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def on_emulated_gpu(self) -> bool:
        return hardware(self.device).startswith("Emulated")

    def shapes(self, cpu: Sequence[Any], gpu: Sequence[Any]) -> Sequence[Any]:
        return (gpu if self.on_gpu else cpu)[: 1 if self.quick else None]

    def skip(self, what: str, reason: str) -> None:
        if (line := f"{what}: {reason}") not in self.skipped:
            self.skipped.append(line)
            say(f"skipped {line}")

    def has(self, package: str, what: str) -> bool:
        """Whether every rank can import `package`. If not, `what` is skipped. All ranks call this."""
        reason = ""
        try:
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(package)
        except Exception as error:  # a rival's broken install must not end the run
            reason = f"rank {dist.get_rank()} cannot import {package} ({error!r})"
        reasons = [""] * dist.get_world_size()
        dist.all_gather_object(reasons, reason)
        if first := next(filter(None, reasons), ""):
            self.skip(what, first)
        return not first

    def peer_group(self, what: str) -> dist.ProcessGroup | None:
        """All ranks on peer memory. Where they cannot share any, `what` is skipped."""
        try:
            return _peer_group(str(self.device))
        except (ValueError, RuntimeError) as error:  # on every rank alike
            self.skip(what, str(error).splitlines()[0])
            return None

    def randn(self, *shape: int, grad: bool = False, scale: float = 1) -> Tensor:
        if self.modelled:
            return torch.empty(shape, device=self.device, dtype=self.dtype, requires_grad=grad)
        return (torch.randn(shape, device=self.device, dtype=self.dtype) * scale).requires_grad_(grad)

    def time(self, calls: Mapping[str, Call], burst: int | None = None, repeats: int | None = None) -> Samples:
        if self.modelled:  # that clock has no noise, and quartiles take two samples
            return {name: 2 * values for name, values in timing.samples(calls, self.device, 1, 1).items()}
        return timing.samples(calls, self.device, repeats or self.repeats, burst)

    def median(self, call: Call, repeats: int) -> float:
        return timing.median(call, self.device, repeats)

    def verify(self, calls: Mapping[str, Call]) -> None:
        """Every contender must return what the first does: a tensor, or a list of them."""
        results = {name: call() for name, call in calls.items()}
        results = {name: [r] if isinstance(r, Tensor) else r for name, r in results.items()}
        tolerance = 1e-4 if self.dtype == torch.float32 else 5e-2
        for name, result in results.items():
            for actual, expected in zip(result, next(iter(results.values())), strict=True):
                if (
                    actual.shape != expected.shape
                    or not (actual - expected).abs().max() <= tolerance * expected.abs().max()
                ):
                    raise AssertionError(f"bench: {name} gives a different result from {next(iter(results))}")

    def compare(
        self,
        title: str,
        shape: str,
        calls: Mapping[str, Call],
        *,
        parts: Mapping[str, Call] | None = None,
        balance: Balance | None = None,
        rivals: Sequence[str] = (),
        moved: Mapping[str, int] | None = None,
        burst: int | None = None,
        repeats: int | None = None,
        **extra: Any,
    ) -> dict[str, Any]:
        """Checks and times `calls`, the first of which is the baseline.

        `parts` are timed beside them, but are no contenders. Those among `rivals` get a speed-up all the same.
        `moved` gives the bytes from which to report a rate.
        """
        if not self.modelled:
            self.verify(calls)
        timed = {**calls, **(parts or {})}
        samples, rate = (
            self._time_balanced(timed, balance, repeats) if balance else (self.time(timed, burst, repeats), None)
        )
        if balance and balance.matmuls == 1:
            sequential, ours, matmul = (
                statistics.median(samples[name]) for name in (next(iter(calls)), OURS, "matmul")
            )
            if ours < sequential and matmul < sequential:
                extra["hidden_share"] = min((sequential - ours) / (sequential - matmul), 1)
        return self.report(title, shape, list(calls), samples, rivals=rivals, moved=moved, rate=rate, **extra)

    def report(
        self,
        title: str,
        shape: str,
        contenders: list[str],
        samples: Samples,
        *,
        rivals: Sequence[str] = (),
        moved: Mapping[str, int] | None = None,
        rate: float | None = None,
        **extra: Any,
    ) -> dict[str, Any]:
        """Prints and keeps a row. `samples` may have times besides the contenders'."""
        seconds = {name: statistics.median(values) for name, values in samples.items()}
        row = {"benchmark": title, "shape": shape, "ranks": dist.get_world_size(), "link_bytes_per_second": rate}
        row |= {"contenders": contenders, "seconds": seconds, **extra}
        row["quartiles"] = {name: statistics.quantiles(values, n=4)[::2] for name, values in samples.items()}
        others = [name for name in (*contenders, *rivals) if not name.startswith(OURS)]
        row["speed_up"] = {name: seconds[name] / seconds[OURS] for name in others}
        row["bytes_per_second"] = {name: count / seconds[name] for name, count in (moved or {}).items()}
        self.rows.append(row)
        say(_table(row))
        return row

    def _time_balanced(
        self, calls: Mapping[str, Call], balance: Balance, repeats: int | None
    ) -> tuple[Samples, float | None]:
        """On the emulated link, sets the rate first. If the machine's speed then drifts, the link was not what it
        claims to be, and the measurement is taken again. No contender's time has a say in that.
        Calls so long that they set their own `repeats` are measured once."""
        calls = {**calls, "matmul": balance.matmul, "transfer": balance.transfer}
        if not self.emulated:
            return self.time(calls), None
        rate = balance.total_bytes / self.median(balance.matmul, 7) / balance.ratio
        for attempt in range(1, ATTEMPTS + 1):
            with link.limited(rate):
                samples = self.time(calls, repeats=repeats)
            off = statistics.median(samples["transfer"]) / statistics.median(samples["matmul"]) / balance.ratio
            if abs(off - 1) <= BALANCE_TOLERANCE or attempt == ATTEMPTS or repeats:
                break
            rate *= off
        return samples, rate


def _table(row: Mapping[str, Any]) -> str:
    rate = row["link_bytes_per_second"]
    heading = f"\n{row['benchmark']}, {row['shape']}, {row['ranks']} ranks"
    heading += f", emulated link at {rate / 1e6:.0f} MB/s" if rate else ""
    lines = [heading + (f": {row['hidden_share']:.0%} hidden" if "hidden_share" in row else "")]
    for name, seconds in row["seconds"].items():
        low, high = row["quartiles"][name]
        line = f"  {name:28}{seconds * 1e3:10.3f} ms  ({low * 1e3:.3f} to {high * 1e3:.3f})".ljust(70)
        if name in row["bytes_per_second"]:
            line += f"{row['bytes_per_second'][name] / 1e9:7.1f} GB/s  "
        if name in row["speed_up"]:
            line += f"{OURS} is {row['speed_up'][name]:.2f}x"
        lines.append(line.rstrip())
    return "\n".join(lines)
