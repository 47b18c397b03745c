"""SUMMA and the 3D linear beside their usual implementations, and every scheme's traffic beside its formula."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fusedtp as tp
from bench import contenders
from bench.harness import OURS, Balance, Bench
from fusedtp import functional
from fusedtp.cli.launch import say
from fusedtp.grid import grids_for, scheme_of
from fusedtp.native import C
from fusedtp.nn.module import local
from fusedtp.tuning.planner import linear_elements


def _broadcast_loop(grid: tp.Grid, a: Tensor, b: Tensor, multiply: bool = True) -> Tensor:
    """SUMMA with two buffers: the next panels travel while these multiply."""
    lines = [(a, grid.mesh.get_group("col")), (b, grid.mesh.get_group("row"))]
    q, c = lines[0][1].size(), a.new_zeros(a.shape[0], b.shape[1])

    def start(k: int) -> list[tuple[Tensor, Any]]:
        panels = [own if group.rank() == k else torch.empty_like(own) for own, group in lines]
        return [
            (p, dist.broadcast(p, group=g, group_src=k, async_op=True)) for p, (_, g) in zip(panels, lines, strict=True)
        ]

    coming = start(0)
    for k in range(q):
        for _, work in coming:
            work.wait()
        (left, _), (right, _) = coming
        coming = start(k + 1) if k + 1 < q else []
        if multiply:
            c.addmm_(left, right)
    return c


def summa(bench: Bench) -> None:
    q = math.isqrt(dist.get_world_size())
    if q < 2 or q * q != dist.get_world_size():
        return say("skipped: SUMMA needs a square number of ranks, 4 or more")
    grid = tp.Grid("2d")
    for m, k, n in bench.shapes([(4096, 2048, 2048), (2048, 2048, 2048)], [(8192, 8192, 28672), (16384, 4096, 14336)]):
        a, b = bench.randn(m // q, k // q), bench.randn(k // q, n // q)
        unsplit = partial(torch.mm, a.repeat(1, q), b.repeat(q, 1))
        balance = Balance(unsplit, partial(_broadcast_loop, grid, a, b, False), q * q * (q - 1) * (a.nbytes + b.nbytes))
        calls = {
            "double-buffered": partial(_broadcast_loop, grid, a, b),
            OURS: partial(functional.summa_matmul, a, b, grid=grid),
        }
        bench.compare("SUMMA", f"{m} x {k} x {n}", calls, balance=balance, targets={"double-buffered": 1.25})


class _Blocking3d:
    """The 3D column linear, forward and backward, with one blocking collective after another."""

    def __init__(self, grid: tp.Grid, x: Tensor, weight: Tensor, upstream: Tensor) -> None:
        self.groups, self.tensors = scheme_of(grid).comm.axis_groups, (x.detach(), weight.detach(), upstream)
        self.partials: dict[str, Tensor] = {}

    def gather(self, shard: Tensor, axis: str, dim: int) -> Tensor:
        stacked = shard.new_empty(self.groups[axis].size(), *shard.shape)
        contenders.all_gather_flat(stacked.flatten(0, 1), shard, group=self.groups[axis])
        return stacked.movedim(0, dim).flatten(dim, dim + 1)

    def scatter(self, whole: Tensor, axis: str, dim: int, stock: bool) -> Tensor:
        parts = self.partials[axis] = whole.unflatten(dim, (self.groups[axis].size(), -1)).movedim(dim, 0).contiguous()
        if not stock:
            return contenders.exchange(parts, self.groups[axis])
        out = torch.empty_like(parts[0])
        contenders.reduce_scatter_flat(out, parts.flatten(0, 1), group=self.groups[axis])
        return out

    def step(self, stock: bool) -> list[Tensor]:
        shard, weight, upstream = self.tensors
        x = self.gather(shard, "y", 1)
        y = self.scatter(F.linear(x, self.gather(weight, "x", 1)), "z", 0, stock)
        dy, w = self.gather(upstream, "z", 0), self.gather(weight, "x", 1)
        self.wholes = x, w, dy
        return [
            y,
            self.scatter(dy @ w, "y", 1, stock),
            self.scatter(dy.flatten(0, 1).T @ x.flatten(0, 1), "x", 1, stock),
        ]

    def matmuls(self) -> None:
        x, w, dy = self.wholes
        _ = F.linear(x, w), dy @ w, dy.flatten(0, 1).T @ x.flatten(0, 1)

    def transfers(self) -> None:
        shard, weight, upstream = self.tensors
        for tensor, axis in ((shard, "y"), (weight, "x"), (upstream, "z"), (weight, "x")):
            self.gather(tensor, axis, 0)
        for axis, parts in self.partials.items():
            dist.all_to_all_single(torch.empty_like(parts), parts, group=self.groups[axis])


def _both_ways(layer: nn.Module, x: Tensor, upstream: Tensor) -> list[Tensor]:
    y = layer(x)
    dx, *others = torch.autograd.grad(y, [x, *layer.parameters()], upstream)
    return [y, dx, *map(local, others)]


def linear_3d(bench: Bench) -> None:
    side = round(dist.get_world_size() ** (1 / 3))
    if side < 2 or side**3 != dist.get_world_size():
        return say("skipped: the 3D linear needs a cubic number of ranks, 8 or more")
    grid = tp.Grid("3d")
    for length, k, n in bench.shapes([(1024, 1536, 1536)], [(2048, 8192, 28672), (4096, 4096, 14336)]):
        batch = side * side
        layer = tp.ColumnLinear(k, n, bias=False, grid=grid, dtype=bench.dtype)
        x = bench.randn(batch // side, length // side, k // side, grad=True)
        upstream = bench.randn(1, length, n // side)
        blocking = _Blocking3d(grid, x, local(layer.weight), upstream)
        blocking.step(stock=False)
        sent = side**3 * (side - 1) * (2 * x.nbytes + 2 * upstream.nbytes + 3 * local(layer.weight).nbytes)
        calls = {"blocking exchange": partial(blocking.step, False), "stock collectives": partial(blocking.step, True)}
        calls[OURS] = partial(_both_ways, layer, x, upstream)
        bench.compare(
            "3D linear, forward and backward",
            f"{batch * length} tokens, {k} to {n}",
            calls,
            balance=Balance(blocking.matmuls, blocking.transfers, sent),
            targets={"blocking exchange": 1.25, "stock collectives": 1.65},
        )


def measure_mlp(grid: tp.Grid, batch: int, length: int, hidden: int, inner: int, dtype: torch.dtype) -> dict[str, int]:
    """The bytes that this rank sends in one step of a column and a row linear, and the activation bytes it saves."""
    column, row = (
        tp.ColumnLinear(hidden, inner, False, dtype=dtype, grid=grid),
        tp.RowLinear(inner, hidden, False, dtype=dtype, grid=grid),
    )
    x = grid.outer.split(torch.randn(batch, length, hidden, device=grid.device, dtype=dtype)).requires_grad_()
    weights = {local(layer.weight).data_ptr() for layer in (column, row)}
    row(column(x))  # the first use of a group sends a few bytes of its own
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    before = C.bytes_sent()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = row(column(x))
    y.backward(torch.ones_like(y))
    return {"sent": C.bytes_sent() - before, "saved": sum(t.nbytes for t in saved if t.data_ptr() not in weights)}


def traffic(bench: Bench) -> None:
    ranks = dist.get_world_size()
    batch, length, hidden, inner = ranks, 32 * ranks, 32 * ranks, 128 * ranks
    grids = grids_for(ranks)
    grids = [grid for grid in grids if grid[0] != "3d"] + [grid for grid in grids if grid[0] == "3d"][:2]
    say(f"\nOne MLP, forward and backward: {batch * length} tokens, {hidden} x {inner}, {ranks} ranks. Bytes a rank:")
    say(f"  {'':40}{'sent':>12}{'formula':>12}{'saved':>12}{'formula':>12}")
    for scheme, options in grids:
        grid = tp.Grid(scheme, even=True, **options)
        measured = measure_mlp(grid, batch, length, hidden, inner, bench.dtype)
        formula = {
            name: round(count * bench.dtype.itemsize)
            for name, count in mlp_formulas(scheme_of(grid).sizes, batch * length, hidden, inner).items()
        }
        say(f"  {grid!s:40}" + "".join(f"{measured[name]:12}{formula[name]:12}" for name in formula))
        bench.rows.append({"benchmark": "traffic", "grid": str(grid), "measured": measured, "formula": formula})
        if measured != formula:
            raise AssertionError(f"bench: {grid} measures {measured}, but the formulas give {formula}")


def mlp_formulas(sizes: dict[str, int], t: int, h: int, f: int) -> dict[str, float]:
    """In elements: the planner's formulas, which docs/schemes.md states."""
    column, row = linear_elements(sizes, True, t, h, f), linear_elements(sizes, False, t, f, h)
    return {name: column[name] + row[name] for name in column}
