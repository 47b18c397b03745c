"""Records when rank 0 multiplies and when bytes move, during one gather-matmul."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fusedtp.tools.launch import say

from . import link
from .harness import OURS, Bench, Call
from .linear import Problem, shapes

Spans = list[tuple[int, int]]  # in nanoseconds of the wall clock
SAMPLE_SECONDS = 0.002
BUSY_BYTES = 16 << 10  # the link is busy in a sample with this many bytes, which barriers alone never send


@contextlib.contextmanager
def _watching_the_link(spans: Spans) -> Iterator[None]:
    """Adds to `spans` the times at which the link is busy. Gloo does not report them, so this polls Linux's counter."""
    readings, done = [], threading.Event()

    def watch() -> None:
        while True:
            readings.append((time.time_ns(), link.bytes_carried()))
            if done.wait(SAMPLE_SECONDS):
                return

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    for (start, before), (end, after) in itertools.pairwise(readings):
        if after - before >= BUSY_BYTES:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))


def _lane(event: Any, on_gpu: bool) -> str | None:
    name = event.name().lower()
    if not on_gpu:
        return "matmul" if name in ("aten::mm", "aten::addmm") else None
    if event.device_type() != DeviceType.CUDA or event.is_user_annotation():
        return None
    if "nccl" in name or "ptop" in name:
        return "transfer"
    return "matmul" if any(part in name for part in ("gemm", "nvjet", "cutlass")) else None


def _run(bench: Bench, call: Call) -> tuple[int, int, Spans]:
    """Makes the call. Returns its start, its end, and the spans in which the emulated link was busy."""
    busy: Spans = []
    dist.barrier()
    torch.get_device_module(bench.device).synchronize()
    with _watching_the_link(busy) if bench.emulated and dist.get_rank() == 0 else contextlib.nullcontext():
        start = time.time_ns()
        call()
        torch.get_device_module(bench.device).synchronize()
        end = time.time_ns()
    return start, end, busy


def _lanes(events: Any, on_gpu: bool, start: int, end: int, busy: Spans) -> dict[str, Any]:
    lanes: dict[str, Spans] = {"matmul": [], "transfer": busy}
    for event in events:
        if (lane := _lane(event, on_gpu)) and start <= event.start_ns() < end:
            lanes[lane].append((event.start_ns(), event.end_ns()))
    relative = {lane: [[(edge - start) / 1e9 for edge in span] for span in spans] for lane, spans in lanes.items()}
    return {"seconds": (end - start) / 1e9, **relative}


def timeline(bench: Bench) -> None:
    if not bench.on_gpu and not bench.emulated:
        return bench.skip("the timeline", "on CPUs it needs the emulated link")
    p = Problem(bench, *shapes(bench)[:2][-1])
    calls = {"sequential": p.sequential()["gather"], OURS: p.gather(even=True)}
    bench.verify(calls)
    rate = p.column.total_bytes / bench.median(p.column.matmul, 7) if bench.emulated else None
    recording: Any
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * bench.on_gpu]
    with link.limited(rate), profile(activities=activities) as recording:
        rounds = [{name: _run(bench, call) for name, call in calls.items()} for _ in range(bench.repeats)]
    events, runs = recording.profiler.kineto_results.events(), {}
    for name in calls:
        by_time = sorted((round_[name] for round_ in rounds), key=lambda run: run[1] - run[0])
        runs[name] = _lanes(events, bench.on_gpu, *by_time[len(by_time) // 2])
    bench.rows.append({"benchmark": "timeline", "shape": p.label, "link_bytes_per_second": rate, "runs": runs})
    for name, run in runs.items():
        say(f"  {name:28}{run['seconds'] * 1e3:10.3f} ms in its median run; matmuls: {len(run['matmul'])}")
