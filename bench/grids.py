"""Times SUMMA and a linear on the 2D, 2.5D and 3D grids, against their usual implementations."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fusedtp as tp
from fusedtp import functional
from fusedtp.grid import scheme_of
from fusedtp.nn.module import local

from . import contenders
from .harness import CONTROL, OURS, Balance, Bench
from .model import share

# Tokens, input features, output features.
GPU_SHAPES = [(8192, 8192, 28672), (16384, 4096, 14336), (8192, 14336, 4096), (1024, 4096, 14336)]


def _shapes(bench: Bench, cpu: list[tuple[int, int, int]], multiples: tuple[int, int]) -> list[tuple[int, int, int]]:
    """The shapes to time. Tokens and features are rounded up to the two `multiples`, so that shards are even."""
    model = bench.model
    shapes = [(model.tokens, model.hidden, model.inner)] if model else bench.shapes(cpu, GPU_SHAPES)
    t, f = multiples
    return [(share(m, t) * t, share(k, f) * f, share(n, f) * f) for m, k, n in shapes]


def _broadcast_loop(grid: tp.Grid, a: Tensor, b: Tensor, multiply: bool = True) -> Tensor:
    """Double-buffered SUMMA: the next step's panels are broadcast while this step's panels are multiplied."""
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
        return bench.skip("SUMMA", "it needs a square number of ranks, 4 or more")
    grid = tp.Grid("2d")
    for m, k, n in _shapes(bench, [(4096, 2048, 2048), (2048, 2048, 2048)], (q, q)):
        a, b = bench.randn(m // q, k // q), bench.randn(k // q, n // q)
        unsplit = partial(torch.mm, a.repeat(1, q), b.repeat(q, 1))
        balance = Balance(unsplit, partial(_broadcast_loop, grid, a, b, False), q * q * (q - 1) * (a.nbytes + b.nbytes))
        calls = {
            "double-buffered": partial(_broadcast_loop, grid, a, b),
            CONTROL: partial(functional.summa_matmul, a, b, grid=grid, pieces=0),
            OURS: partial(functional.summa_matmul, a, b, grid=grid),
        }
        bench.compare("SUMMA", f"{m} x {k} x {n}", calls, balance=balance)


class _Blocking:
    """A column linear, forward and backward, with one blocking collective after another."""

    def __init__(self, grid: tp.Grid, x: Tensor, weight: Tensor, upstream: Tensor) -> None:
        self.groups, self.tensors = scheme_of(grid).comm.axis_groups, (x.detach(), weight.detach(), upstream)
        self.partials: dict[str, Tensor] = {}
        self.wholes: tuple[Tensor, ...] = ()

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
        raise NotImplementedError

    def others(self) -> list[tuple[Tensor, str, bool]]:
        """Each transfer that is no reduce-scatter: its tensor, its axis, and True for a sum or False for a gather."""
        raise NotImplementedError

    def matmuls(self) -> None:
        x, w, dy = self.wholes
        _ = F.linear(x, w), dy @ w, dy.flatten(0, 1).T @ x.flatten(0, 1)

    def transfers(self) -> None:
        for tensor, axis, summed in self.others():
            if summed:
                dist.all_reduce(torch.zeros_like(tensor), group=self.groups[axis])
            else:
                self.gather(tensor, axis, 0)
        for axis, parts in self.partials.items():
            dist.all_to_all_single(torch.empty_like(parts), parts, group=self.groups[axis])

    def bytes_sent(self) -> int:
        """The bytes that one rank sends in `transfers`."""
        sent = sum(parts[1:].nbytes for parts in self.partials.values())
        for tensor, axis, summed in self.others():
            size = self.groups[axis].size()
            sent += (size - 1) * (2 * tensor.nbytes // size if summed else tensor.nbytes)
        return sent


class _Blocking25d(_Blocking):
    """Uses one large matmul for each product. Like fusedtp, it saves only shards and gathers again in backward."""

    def step(self, stock: bool) -> list[Tensor]:
        shard, weight, dy = self.tensors
        y = F.linear(self.gather(shard, "col", 2), self.gather(weight, "row", 1))
        x, w = self.gather(shard, "col", 2), self.gather(weight, "row", 1)
        self.wholes = x, w, dy
        dw = self.scatter(dy.flatten(0, 1).T @ x.flatten(0, 1), "row", 1, stock)
        if "depth" in self.groups:
            dist.all_reduce(dw, group=self.groups["depth"])
        return [y, self.scatter(dy @ w, "col", 2, stock), dw]

    def others(self) -> list[tuple[Tensor, str, bool]]:
        shard, weight, _ = self.tensors
        return [(shard, "col", False), (weight, "row", False)] * 2 + [(weight, "depth", True)] * (
            "depth" in self.groups
        )


class _Blocking3d(_Blocking):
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

    def others(self) -> list[tuple[Tensor, str, bool]]:
        shard, weight, upstream = self.tensors
        return [(shard, "y", False), (weight, "x", False), (upstream, "z", False), (weight, "x", False)]


def _both_ways(layer: nn.Module, x: Tensor, upstream: Tensor) -> list[Tensor]:
    y = layer(x)
    dx, *others = torch.autograd.grad(y, [x, *layer.parameters()], upstream)
    return [y, dx, *map(local, others)]


def _beside_blocking(
    bench: Bench,
    title: str,
    grid: tp.Grid,
    kind: type[_Blocking],
    x: Tensor,
    upstream: Tensor,
    shape: tuple[int, int, int],
) -> None:
    tokens, k, n = shape
    layer = tp.ColumnLinear(k, n, bias=False, grid=grid, dtype=bench.dtype)
    blocking = kind(grid, x, local(layer.weight), upstream)
    blocking.step(stock=False)
    calls = {"blocking exchange": partial(blocking.step, False), "stock collectives": partial(blocking.step, True)}
    bench.compare(
        f"{title} linear, forward and backward",
        f"{tokens} tokens, {k} to {n}",
        {**calls, OURS: partial(_both_ways, layer, x, upstream)},
        balance=Balance(blocking.matmuls, blocking.transfers, dist.get_world_size() * blocking.bytes_sent()),
    )


def linear_2_5d(bench: Bench) -> None:
    """Uses the grid with the smallest depth that the number of ranks allows. At depth 1 that is the 2D grid."""
    ranks = dist.get_world_size()
    q = max(side for side in range(1, math.isqrt(ranks) + 1) if ranks % side**2 == 0)
    if q == 1:
        return bench.skip("the 2D and 2.5D linear", f"it needs q x q x depth ranks with q of 2 or more, got {ranks}")
    depth = ranks // q**2
    title, grid = ("2D", tp.Grid("2d")) if depth == 1 else ("2.5D", tp.Grid("2.5d", depth=depth))
    for tokens, k, n in _shapes(bench, [(4096, 1536, 1536)], (q * depth, q)):
        x, upstream = (bench.randn(1, tokens // (q * depth), width // q) for width in (k, n))
        _beside_blocking(bench, title, grid, _Blocking25d, x.requires_grad_(), upstream, (tokens, k, n))


def linear_3d(bench: Bench) -> None:
    ranks = dist.get_world_size()
    side = round(ranks ** (1 / 3))
    if side < 2 or side**3 != ranks:
        return bench.skip("the 3D linear", f"it needs a cubic number of ranks, 8 or more, got {ranks}")
    grid = tp.Grid("3d")
    for tokens, k, n in _shapes(bench, [(4096, 1536, 1536)], (ranks, side**2)):
        x = bench.randn(side, tokens // ranks, k // side, grad=True)
        upstream = bench.randn(1, tokens // side**2, n // side)
        _beside_blocking(bench, "3D", grid, _Blocking3d, x, upstream, (tokens, k, n))
