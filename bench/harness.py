"""Checks, times and reports contenders, which are implementations of the same computation."""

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
from fusedtp.native.hardware import hardware
from fusedtp.tools.launch import say
from fusedtp.tools.tune import timing

from . import link
from .model import Model

Call = timing.Call
Samples = dict[str, list[float]]
OURS = "fusedtp"
CONTROL = f"{OURS}, pieces=0"  # fusedtp with its overlap turned off
BALANCE_TOLERANCE, ATTEMPTS = 0.1, 3


@functools.cache
def _peer_group(device: str) -> dist.ProcessGroup:
    """A new group on peer memory. The suites on GPUs share the default group, whose transport cannot change."""
    group: Any = dist.new_group()
    with mock.patch.dict(os.environ, FUSEDTP_TRANSPORT="peer"):
        C.transport_facts(group.group_name, device)
    return group


@dataclass(frozen=True)
class Balance:
    """Asks for an emulated link on which `transfer` takes `ratio` times as long as the unpipelined `matmul`."""

    matmul: Call
    transfer: Call
    total_bytes: int  # the bytes that all ranks together send in `transfer`
    ratio: float = 1
    matmuls: int = 1  # how many such matmuls a contender does; the share of hidden transfer is reported only if 1


@dataclass
class Bench:
    """The settings of one suite's run, and the rows of results that the suite has reported so far."""

    device: torch.device
    dtype: torch.dtype
    emulated: bool  # whether the ranks talk over the emulated link of link.py
    repeats: int
    quick: bool
    group: dist.ProcessGroup | None = None  # the group that fusedtp's operations use
    modelled: bool = False  # whether times come from the GPU emulator's model, which skips large matmuls
    model: Model | None = None  # if set, this model's shapes replace the suite's default shapes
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
        """Returns a group of all ranks on peer memory. If the ranks cannot share memory, `what` is skipped."""
        try:
            return _peer_group(str(self.device))
        except (ValueError, RuntimeError) as error:  # every rank gets this error
            self.skip(what, str(error).splitlines()[0])
            return None

    def randn(self, *shape: int, grad: bool = False, scale: float = 1) -> Tensor:
        if self.modelled:
            return torch.empty(shape, device=self.device, dtype=self.dtype, requires_grad=grad)
        return (torch.randn(shape, device=self.device, dtype=self.dtype) * scale).requires_grad_(grad)

    def time(self, calls: Mapping[str, Call], burst: int | None = None, repeats: int | None = None) -> Samples:
        if self.modelled:  # a modelled time has no noise, so one sample is taken, and repeated for the quartiles
            return {name: 2 * values for name, values in timing.samples(calls, self.device, 1, 1).items()}
        return timing.samples(calls, self.device, repeats or self.repeats, burst)

    def median(self, call: Call, repeats: int) -> float:
        return timing.median(call, self.device, repeats)

    def verify(self, calls: Mapping[str, Call]) -> None:
        """Raises unless every contender's result, a tensor or a list of tensors, is close to the first contender's."""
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

        `parts` are timed too, but their results are not compared. A part gets a speed-up only if `rivals` names it.
        `moved` has the bytes that a call reads and writes, for reporting its GB/s.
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
        """Prints a row of results and adds it to `rows`. `samples` may also time calls that are not contenders."""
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
        """Times the calls, on the emulated link at the rate that `balance` asks for. Returns the times and that rate.

        If the machine's speed drifts, the bare transfer and matmul miss their ratio, and all is measured again at a
        corrected rate. The contenders' times never decide that. Calls with their own `repeats` are measured once."""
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
