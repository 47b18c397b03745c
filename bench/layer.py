"""A transformer layer's four linears, forward and backward, beside stock collectives and joined weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from bench.contenders import all_gather_flat, reduce_scatter_flat
from bench.harness import OURS, Bench, Call
from fusedtp import functional
from fusedtp.cli.launch import say
from fusedtp.native import C

# The hidden width, then the whole widths of q, of k and v, and of the MLP.
MODELS = {"8B": (4096, 4096, 1024, 14336), "70B": (8192, 8192, 1024, 28672), "small": (512, 512, 128, 1792)}
# The floors and goals are for 8 GPUs. With another number, every floor is this.
LEAST = 0.93
CONTROL = f"{OURS}, pieces=0"


class Case(NamedTuple):
    model: str
    batch: int
    length: int
    over_nccl: tuple[float, float] = (LEAST, 1)  # the floor and the goal
    on_peer_memory: tuple[float, float] = (LEAST, 1)


GPU_CASES = [
    Case("8B", 1, 8192, (1.0, 1.1), (1.12, 1.2)),
    Case("8B", 1, 1024, (0.93, 1.0), (0.93, 1.0)),
    Case("8B", 4, 2048, (0.97, 1.1), (1.10, 1.2)),
    Case("70B", 1, 8192, (1.03, 1.1), (1.12, 1.2)),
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


def _column(bench: Bench, case: Case, hidden: int, widths: Sequence[int]) -> dict[str, Call]:
    """Stock keeps its weights joined and its tokens in the order of the ranks, so it never copies. The outputs are
    their own upstream gradients, which leaves the results the same in either order."""
    x = bench.randn(case.batch, case.length // dist.get_world_size(), hidden, grad=True)
    joined = bench.randn(sum(widths), hidden, grad=True, scale=hidden**-0.5)
    weights = [part.clone().requires_grad_() for part in joined.detach().split(list(widths))]

    def stock() -> list[Tensor]:
        y = _StockColumn.apply(x.flatten(0, 1), joined)
        dx, dw = torch.autograd.grad(y, (x, joined), y)
        return [dx, *dw.split(list(widths))]

    def ours(pieces: int | None) -> list[Tensor]:
        ys = functional.all_gather_matmul(x, weights, group=bench.group, dim=1, pieces=pieces)
        return list(torch.autograd.grad(ys, (x, *weights), ys))

    return {"stock": stock, CONTROL: partial(ours, 0), OURS: partial(ours, None)}


def _row(bench: Bench, case: Case, hidden: int, width: int) -> dict[str, Call]:
    ranks = dist.get_world_size()
    x = bench.randn(case.batch, case.length // ranks * ranks, width, grad=True)
    by_rank = x.detach().unflatten(1, (ranks, -1)).transpose(0, 1).reshape(-1, width).requires_grad_()
    weight = bench.randn(hidden, width, grad=True, scale=(width * ranks) ** -0.5)

    def stock() -> list[Tensor]:
        y = _StockRow.apply(by_rank, weight)
        return [y, torch.autograd.grad(y, (by_rank, weight), y)[1]]

    def ours(pieces: int | None) -> list[Tensor]:
        y = functional.matmul_reduce_scatter(x, weight, group=bench.group, dim=1, pieces=pieces)
        return [y.flatten(0, 1), torch.autograd.grad(y, (x, weight), y)[1]]

    return {"stock": stock, CONTROL: partial(ours, 0), OURS: partial(ours, None)}


def _in_turn(linears: Sequence[dict[str, Call]], name: str) -> list[Tensor]:
    return [result for calls in linears for result in calls[name]()]


def _fused_flops(call: Call) -> int:
    before = C.fused_flops()
    call()
    return C.fused_flops() - before


def layer(bench: Bench) -> None:
    ranks = dist.get_world_size()
    for case in bench.shapes([Case("small", 1, 2048), Case("small", 4, 512)], GPU_CASES):
        hidden, *whole_widths = MODELS[case.model]
        q, kv, mlp = (width // ranks for width in whole_widths)
        linears = [_column(bench, case, hidden, (q, kv, kv)), _row(bench, case, hidden, q)]
        linears += [_column(bench, case, hidden, (mlp, mlp)), _row(bench, case, hidden, mlp)]
        calls: dict[str, Call] = {name: partial(_in_turn, linears, name) for name in linears[0]}
        shape = f"{case.model}, {case.batch} x {case.length} tokens"
        row = bench.compare("a layer's linears, forward and backward", shape, calls)
        if bench.on_gpu:
            assert bench.group
            over_nccl = C.transport_facts(bench.group.group_name, str(bench.device)).collectives
            floor, goal = case.over_nccl if over_nccl else case.on_peer_memory
            targets = {"floor": floor, "goal": goal} if ranks == 8 else {"floor": LEAST}
            flops = 6 * case.batch * case.length * hidden * (2 * q + 2 * kv + 3 * mlp)
            row |= targets | {"fused_share": _fused_flops(calls[OURS]) / flops}
            say(f"  in fused kernels: {row['fused_share']:.0%} of the FLOPs")
            for name, target in targets.items():
                say(f"  {name}, {target}x stock: {'met' if row['speed_up']['stock'] >= target else 'MISSED'}")
