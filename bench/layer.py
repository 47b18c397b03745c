"""Times a transformer layer's four linears, forward and backward. The rivals store q, k and v as one weight."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedtp import functional
from fusedtp.native import C
from fusedtp.tools.launch import say

from . import megatron, stock
from .contenders import (
    SYMMETRIC,
    has_symmetric_memory,
    symmetric_gather,
    symmetric_scatter,
)
from .harness import CONTROL, OURS, Bench, Call
from .model import LLAMA_8B, LLAMA_70B, SMALL, Model, share

CPU_MODELS = [SMALL.on(1, 2048), SMALL.on(4, 512)]
GPU_MODELS = [LLAMA_8B.on(1, 8192), LLAMA_8B.on(1, 1024), LLAMA_8B.on(4, 2048), LLAMA_70B.on(1, 8192)]


class _SymmetricColumn(torch.autograd.Function):
    """A column linear made of the operators that torch's asynchronous tensor parallelism compiles to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        whole, (y,) = symmetric_gather(x, [weight.t()])
        ctx.save_for_backward(whole, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        whole, weight = ctx.saved_tensors
        return symmetric_scatter(dy, weight), dy.t() @ whole


class _SymmetricRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return symmetric_scatter(x, weight.t())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        whole, (dx,) = symmetric_gather(dy, [weight])
        return dx, whole.t() @ x


def _rival(name: str, weight: Tensor, column: bool) -> tuple[stock.Linear, Tensor]:
    if name != SYMMETRIC:
        return (megatron.on_tokens if name == megatron.NAME else stock.linear)(weight, column)
    function: Any = _SymmetricColumn if column else _SymmetricRow
    return lambda x: function.apply(x, weight), weight


def _column(bench: Bench, rivals: Sequence[str], model: Model, widths: Sequence[int]) -> dict[str, Call]:
    """A rival leaves the gathered tokens in rank order, which saves it a copy. Each output is used as its own
    upstream gradient, so the gradients are the same whatever the order of the tokens."""
    x = bench.randn(model.batch, share(model.length, dist.get_world_size()), model.hidden, grad=True)
    joined = bench.randn(sum(widths), model.hidden, grad=True, scale=model.hidden**-0.5)
    weights = [part.clone().requires_grad_() for part in joined.detach().split(list(widths))]

    def theirs(linear: stock.Linear, weight: Tensor) -> list[Tensor]:
        y = linear(x.flatten(0, 1))
        dx, dw = torch.autograd.grad(y, (x, weight), y)
        return [dx, *dw.split(list(widths))]

    def ours(pieces: int | None) -> list[Tensor]:
        ys = functional.all_gather_matmul(x, weights, group=bench.group, dim=1, pieces=pieces)
        return list(torch.autograd.grad(ys, (x, *weights), ys))

    calls: dict[str, Call] = {name: partial(theirs, *_rival(name, joined, True)) for name in rivals}
    return calls | {CONTROL: partial(ours, 0), OURS: partial(ours, None)}


def _row(bench: Bench, rivals: Sequence[str], model: Model, width: int) -> dict[str, Call]:
    ranks = dist.get_world_size()
    x = bench.randn(model.batch, share(model.length, ranks) * ranks, width, grad=True)
    by_rank = x.detach().unflatten(1, (ranks, -1)).transpose(0, 1).reshape(-1, width).requires_grad_()
    weight = bench.randn(model.hidden, width, grad=True, scale=(width * ranks) ** -0.5)

    def theirs(linear: stock.Linear, used: Tensor) -> list[Tensor]:
        y = linear(by_rank)
        return [y, torch.autograd.grad(y, (by_rank, used), y)[1]]

    def ours(pieces: int | None) -> list[Tensor]:
        y = functional.matmul_reduce_scatter(x, weight, group=bench.group, dim=1, pieces=pieces)
        return [y.flatten(0, 1), torch.autograd.grad(y, (x, weight), y)[1]]

    calls: dict[str, Call] = {name: partial(theirs, *_rival(name, weight, False)) for name in rivals}
    return calls | {CONTROL: partial(ours, 0), OURS: partial(ours, None)}


def _in_turn(linears: Sequence[dict[str, Call]], name: str) -> list[Tensor]:
    return [result for calls in linears for result in calls[name]()]


def _fused_flops(call: Call) -> int:
    before = C.fused_flops()
    call()
    return C.fused_flops() - before


def _one(bench: Bench, rivals: Sequence[str], model: Model) -> None:
    ranks = dist.get_world_size()
    q, kv, mlp = (share(width, ranks) for width in (model.queries, model.keys, model.inner))
    linears = [_column(bench, rivals, model, (q, kv, kv)), _row(bench, rivals, model, q)]
    linears += [_column(bench, rivals, model, (mlp,) * (1 + model.gated)), _row(bench, rivals, model, mlp)]
    calls: dict[str, Call] = {name: partial(_in_turn, linears, name) for name in linears[0]}
    row = bench.compare("a layer's linears, forward and backward", str(model), calls)
    if bench.on_gpu:
        flops = 6 * model.tokens * model.hidden * (2 * q + 2 * kv + (2 + model.gated) * mlp)
        row["fused_share"] = _fused_flops(calls[OURS]) / flops
        say(f"  in fused kernels: {row['fused_share']:.0%} of the FLOPs")


def layer(bench: Bench) -> None:
    rivals = ["stock", *[SYMMETRIC] * has_symmetric_memory(bench)]
    with contextlib.ExitStack() as stack:
        if bench.has(megatron.PACKAGE, megatron.NAME):
            rivals.append(megatron.NAME)
            stack.enter_context(megatron.started(bench.device))
        for model in [bench.model] if bench.model else bench.shapes(CPU_MODELS, GPU_MODELS):
            _one(bench, rivals, model)
