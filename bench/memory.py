"""Measures the peak memory of a call."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(call: Callable[[], Any], device_type: str) -> tuple[int, Any]:
    """Returns the peak bytes of tensors during `call`, less the bytes held before it, and the call's result."""
    if device_type == "cuda":
        # Autograd's GPU thread may still hold the last pass's gradients. An empty backward pass makes it drop them.
        with torch.enable_grad():
            torch.empty(0, device="cuda", requires_grad=True).neg().backward(torch.empty(0, device="cuda"))
        # Active bytes include freed blocks that another stream still uses, so all streams must finish first.
        torch.cuda.synchronize()
        torch.empty(1, device="cuda")  # the allocator releases such blocks only when it allocates
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_stats()["active_bytes.all.current"], call()
        return torch.cuda.memory_stats()["active_bytes.all.peak"] - before, result
    recording: Any
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        result = call()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))), result
