"""Patches that let a whole model run under the emulator's modelled clock (docs/emulator.md), which skips matmuls."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

# Causal attention's FLOP rate as a share of a large GEMM's, by GPU. The source is NVIDIA's timings: see nccl_fits.h.
ATTENTION_RATES = {"A100": 0.55, "H100": 0.72, "B200": 0.5, "RTX PRO 6000": 0.6}
BACKWARD_OVER_FORWARD = 2.5
HOST_US = "12"  # for a kernel that Python launches, as measured for Transformers' `get_best_experts_implementation`


def clock_off() -> Any:
    """Returns a context in which the emulator computes real values, for set-up code that reads them."""
    return mock.patch.dict(os.environ, EMULATED_H100="0")


def with_host_time() -> Any:
    """Returns a context in which each launch takes the host's time. Otherwise a wait of the host would cost nothing."""
    return mock.patch.dict(os.environ, EMULATED_HOST_US=os.environ.get("EMULATED_HOST_US", HOST_US))


def afresh(call: Callable[[], Any]) -> Any:
    """Empties torch's GPU cache and then makes the call. On the emulator, every cached block takes host memory."""
    torch.cuda.empty_cache()
    return call()


def _spend(flops: float, like: Tensor) -> None:
    """Runs a one-wave GEMM whose modelled time is that of a fused attention kernel with this many FLOPs."""
    device = torch.cuda.get_device_properties(like.device)
    rate = next(rate for name, rate in ATTENTION_RATES.items() if name in device.name)
    rows, columns = 128 * device.multi_processor_count, 256
    depth = max(1, round(flops / rate / (2 * rows * columns)))
    torch.mm(like.new_empty(1, 1).expand(rows, depth), like.new_empty(1, 1).expand(depth, columns))


class _Attention(torch.autograd.Function):
    """Takes a fused attention kernel's time, and returns uninitialized tensors with that kernel's strides."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        _spend(2 * q.numel() * q.size(2), q)
        return torch.empty_like(q)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        _spend(BACKWARD_OVER_FORWARD * 2 * q.numel() * q.size(2), q)
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


@contextlib.contextmanager
def timed_attention() -> Iterator[None]:
    """Replaces attention by `_Attention` whenever the modelled clock is on."""
    real = torch.nn.functional.scaled_dot_product_attention

    def attend(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Tensor:
        return real(q, k, v, *args, **options) if os.environ["EMULATED_H100"] == "0" else _Attention.apply(q, k, v)

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attend):
        yield


@contextlib.contextmanager
def whole_models() -> Iterator[None]:
    """Applies `timed_attention`, and turns off assertions on values, which are meaningless under the modelled clock."""
    with timed_attention(), mock.patch("fusedtp._compat.assert_async"):
        yield
