"""A transformer layer's four linears, forward and backward, beside rivals that keep their weights joined."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fusedtp import functional
from fusedtp.cli.launch import say
from fusedtp.native import C

from . import megatron
from .contenders import (
    SYMMETRIC,
    all_gather_flat,
    has_symmetric_memory,
    reduce_scatter_flat,
    symmetric_gather,
    symmetric_scatter,
)
from .harness import CONTROL, OURS, Bench, Call
from .model import LLAMA_8B, LLAMA_70B, SMALL, Model, share

# The floors and goals are for 8 GPUs. With another number, every floor is this.
LEAST = 0.93
Linear = Callable[[Tensor], tuple[Tensor, Tensor]]  # from an input, to the output and the weight


class Case(NamedTuple):
    model: Model
    over_nccl: tuple[float, float] = (LEAST, 1)  # the floor and the goal
    on_peer_memory: tuple[float, float] = (LEAST, 1)


CPU_CASES = [Case(SMALL.on(1, 2048)), Case(SMALL.on(4, 512))]
GPU_CASES = [
    Case(LLAMA_8B.on(1, 8192), (1.0, 1.1), (1.12, 1.2)),
    Case(LLAMA_8B.on(1, 1024), (0.93, 1.0), (0.93, 1.0)),
    Case(LLAMA_8B.on(4, 2048), (0.97, 1.1), (1.10, 1.2)),
    Case(LLAMA_70B.on(1, 8192), (1.03, 1.1), (1.12, 1.2)),
]


class _StockColumn(torch.autograd.Function):
    """As Megatron's, but it keeps the gathered input. The scatter in backward hides under the weight gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        whole = x.new_empty(dist.get_world_size() * len(x), x.size(1))
        all_gather_flat(whole, x)
        ctx.save_for_backward(whole, weight)
        return F.linear(whole, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        whole, weight = ctx.saved_tensors
        dx = dy.new_empty(len(dy) // dist.get_world_size(), weight.size(1))
        work: Any = reduce_scatter_flat(dx, dy @ weight, async_op=True)
        dw = dy.t() @ whole
        work.wait()
        return dx, dw


class _StockRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        y = x.new_empty(len(x) // dist.get_world_size(), len(weight))
        reduce_scatter_flat(y, F.linear(x, weight))
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        whole = dy.new_empty(dist.get_world_size() * len(dy), dy.size(1))
        all_gather_flat(whole, dy)
        return whole @ weight, whole.t() @ x


class _SymmetricColumn(torch.autograd.Function):
    """The operators that torch's asynchronous tensor parallelism compiles to."""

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


def _rival(name: str, weight: Tensor, column: bool) -> Linear:
    if name == megatron.NAME:
        layer = megatron.linear(weight, column)
        return lambda x: (layer(x.unsqueeze(1))[0].squeeze(1), layer.weight)
    function: Any = {"stock": (_StockRow, _StockColumn), SYMMETRIC: (_SymmetricRow, _SymmetricColumn)}[name][column]
    return lambda x: (function.apply(x, weight), weight)


def _column(bench: Bench, rivals: Sequence[str], model: Model, widths: Sequence[int]) -> dict[str, Call]:
    """A rival keeps its tokens in the order of the ranks, so it never copies. The outputs are their own upstream
    gradients, which leaves the results the same in either order."""
    x = bench.randn(model.batch, share(model.length, dist.get_world_size()), model.hidden, grad=True)
    joined = bench.randn(sum(widths), model.hidden, grad=True, scale=model.hidden**-0.5)
    weights = [part.clone().requires_grad_() for part in joined.detach().split(list(widths))]

    def theirs(linear: Linear) -> list[Tensor]:
        y, weight = linear(x.flatten(0, 1))
        dx, dw = torch.autograd.grad(y, (x, weight), y)
        return [dx, *dw.split(list(widths))]

    def ours(pieces: int | None) -> list[Tensor]:
        ys = functional.all_gather_matmul(x, weights, group=bench.group, dim=1, pieces=pieces)
        return list(torch.autograd.grad(ys, (x, *weights), ys))

    calls: dict[str, Call] = {name: partial(theirs, _rival(name, joined, True)) for name in rivals}
    return calls | {CONTROL: partial(ours, 0), OURS: partial(ours, None)}


def _row(bench: Bench, rivals: Sequence[str], model: Model, width: int) -> dict[str, Call]:
    ranks = dist.get_world_size()
    x = bench.randn(model.batch, share(model.length, ranks) * ranks, width, grad=True)
    by_rank = x.detach().unflatten(1, (ranks, -1)).transpose(0, 1).reshape(-1, width).requires_grad_()
    weight = bench.randn(model.hidden, width, grad=True, scale=(width * ranks) ** -0.5)

    def theirs(linear: Linear) -> list[Tensor]:
        y, used = linear(by_rank)
        return [y, torch.autograd.grad(y, (by_rank, used), y)[1]]

    def ours(pieces: int | None) -> list[Tensor]:
        y = functional.matmul_reduce_scatter(x, weight, group=bench.group, dim=1, pieces=pieces)
        return [y.flatten(0, 1), torch.autograd.grad(y, (x, weight), y)[1]]

    calls: dict[str, Call] = {name: partial(theirs, _rival(name, weight, False)) for name in rivals}
    return calls | {CONTROL: partial(ours, 0), OURS: partial(ours, None)}


def _in_turn(linears: Sequence[dict[str, Call]], name: str) -> list[Tensor]:
    return [result for calls in linears for result in calls[name]()]


def _fused_flops(call: Call) -> int:
    before = C.fused_flops()
    call()
    return C.fused_flops() - before


def _one(bench: Bench, rivals: Sequence[str], case: Case) -> None:
    ranks, model = dist.get_world_size(), case.model
    q, kv, mlp = (share(width, ranks) for width in (model.queries, model.keys, model.inner))
    linears = [_column(bench, rivals, model, (q, kv, kv)), _row(bench, rivals, model, q)]
    linears += [_column(bench, rivals, model, (mlp,) * (1 + model.gated)), _row(bench, rivals, model, mlp)]
    calls: dict[str, Call] = {name: partial(_in_turn, linears, name) for name in linears[0]}
    row = bench.compare("a layer's linears, forward and backward", str(model), calls)
    if not bench.on_gpu or bench.model:
        return
    assert bench.group
    over_nccl = C.transport_facts(bench.group.group_name, str(bench.device)).collectives
    floor, goal = case.over_nccl if over_nccl else case.on_peer_memory
    targets = {"floor": floor, "goal": goal} if ranks == 8 else {"floor": LEAST}
    flops = 6 * model.tokens * model.hidden * (2 * q + 2 * kv + 3 * mlp)
    row |= targets | {"fused_share": _fused_flops(calls[OURS]) / flops}
    say(f"  in fused kernels: {row['fused_share']:.0%} of the FLOPs")
    for name, target in targets.items():
        say(f"  {name}, {target}x stock: {'met' if row['speed_up']['stock'] >= target else 'MISSED'}")


def layer(bench: Bench) -> None:
    rivals = ["stock", *[SYMMETRIC] * has_symmetric_memory(bench)]
    with contextlib.ExitStack() as stack:
        if bench.has(megatron.PACKAGE, megatron.NAME):
            rivals.append(megatron.NAME)
            stack.enter_context(megatron.started(bench.device))
        for case in [Case(bench.model)] if bench.model else bench.shapes(CPU_CASES, GPU_CASES):
            _one(bench, rivals, case)
