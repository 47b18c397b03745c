"""Times the 1D operations and an MLP block: what they hide on a slow link, and what they cost on a fast one."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as dtensor

import fusedtp as tp
from fusedtp import functional

from . import contenders
from .harness import CONTROL, OURS, Balance, Bench, Call
from .model import share

# Batch, sequence on one rank, features of the tensor that is sent, and features on the matmul's other side.
CPU_SHAPES = [(1, 1024, 1024, 1024), (1, 2048, 1024, 2048), (1, 4096, 512, 1024), (4, 512, 1024, 1024)]
GPU_LAYERS = [(4096, 14336), (8192, 28672), (12288, 49152)]
GPU_TOKENS = [4096, 512, 2048, 8192, 16384]
SMALL_SHAPES = [(1, 16, 256, 256), (1, 16, 2048, 2048), (1, 64, 1024, 1024), (1, 256, 1024, 1024), (4, 64, 512, 512),
                (1, 512, 256, 4096), (1, 1024, 1024, 1024), (1, 2048, 2048, 2048)]  # fmt: skip


def shapes(bench: Bench) -> Any:
    ranks = dist.get_world_size()
    if model := bench.model:
        return [(model.batch, share(model.length, ranks), model.hidden, share(model.inner, ranks))]
    return bench.shapes(CPU_SHAPES, [(1, t // ranks, h, f // ranks) for h, f in GPU_LAYERS for t in GPU_TOKENS])


def label(batch: int, rows: int, hidden: int, inner: int) -> str:
    return f"{batch} x {rows} rows a rank, {hidden} x {inner}"


class Problem:
    """The tensors for one shape, the calls that are timed on them, and the emulated link's balance for them."""

    def __init__(self, bench: Bench, batch: int, rows: int, hidden: int, inner: int) -> None:
        ranks = dist.get_world_size()
        self.bench, self.label = bench, label(batch, rows, hidden, inner)
        self.shard, self.whole = bench.randn(batch, rows, hidden), bench.randn(batch, rows * ranks, hidden)
        self.inner = bench.randn(batch, rows * ranks, inner)
        self.up, self.down = bench.randn(inner, hidden), bench.randn(hidden, inner)
        transfer = partial(contenders.gather, self.shard.view(1, -1, hidden))
        total_bytes = self.shard.nbytes * ranks * (ranks - 1)
        self.column = Balance(partial(F.linear, self.whole, self.up), transfer, total_bytes)
        self.row = replace(self.column, matmul=partial(F.linear, self.inner, self.down))

    def gather(self, **options: Any) -> Call:
        return partial(functional.all_gather_matmul, self.shard, self.up, group=self.bench.group, dim=1, **options)

    def scatter(self, **options: Any) -> Call:
        return partial(
            functional.matmul_reduce_scatter, self.inner, self.down, group=self.bench.group, dim=1, **options
        )

    def all_reduce(self, **options: Any) -> Call:
        return partial(functional.matmul_all_reduce, self.inner, self.down, group=self.bench.group, **options)

    def sequential(self) -> dict[str, Call]:
        return {
            "gather": partial(contenders.gather_then_matmul, self.shard, self.up),
            "scatter": partial(contenders.matmul_then_exchange, self.inner, self.down),
            "all_reduce": partial(contenders.matmul_then_all_reduce, self.inner, self.down),
        }


def overlap(bench: Bench) -> None:
    calls: dict[str, Call]
    symmetric = contenders.has_symmetric_memory(bench)
    for shape in shapes(bench):
        p = Problem(bench, *shape)
        sequential = p.sequential()
        calls = {"sequential": sequential["gather"], "local-first": partial(contenders.local_first, p.shard, p.up)}
        if symmetric:
            calls[contenders.SYMMETRIC] = contenders.symmetric_column(p.shard, [p.up])
        calls |= {CONTROL: p.gather(pieces=0), OURS: p.gather()}
        bench.compare("gather-matmul", p.label, calls, balance=p.column)

        stock = partial(contenders.matmul_then_collective, p.inner, p.down)
        calls = {"unoverlapped exchange": sequential["scatter"], "stock collective": stock}
        if symmetric:
            calls[contenders.SYMMETRIC] = contenders.symmetric_row(p.inner, p.down)
        calls |= {CONTROL: p.scatter(pieces=0), OURS: p.scatter()}
        bench.compare("matmul-scatter", p.label, calls, balance=p.row)

    p = Problem(bench, *shapes(bench)[0])
    balance = replace(p.row, transfer=partial(dist.all_reduce, p.whole.zero_()), total_bytes=2 * p.row.total_bytes)
    calls = {"sequential": p.sequential()["all_reduce"], CONTROL: p.all_reduce(pieces=0), OURS: p.all_reduce()}
    bench.compare("matmul-all-reduce", p.label, calls, balance=balance)


def link_rates(bench: Bench) -> None:
    """Varies the ratio of transfer time to matmul time: by the emulated link's rate, or else by the matmul's size."""
    batch, rows, hidden, inner = shapes(bench)[0]
    for speed in bench.shapes(*[(0.25, 0.5, 1, 2, 4)] * 2):
        p = Problem(bench, batch, rows, hidden, inner if bench.emulated else max(int(inner * speed), 1))
        for title, kind, balance in (("gather-matmul", "gather", p.column), ("matmul-scatter", "scatter", p.row)):
            calls = {"sequential": p.sequential()[kind], OURS: getattr(p, kind)()}
            bench.compare(title, p.label, calls, balance=replace(balance, ratio=1 / speed))


def _step(model: nn.Module, x: Tensor, upstream: Tensor) -> list[Tensor]:
    x.grad = None
    model.zero_grad()
    y = model(x)
    y.backward(upstream)
    # DTensor leaves a norm's gradient as a partial sum until something asks for it.
    parameters: Any = model.parameters()
    results: list[Any] = [y, x.grad, *[p.grad.redistribute(placements=p.placements).to_local() for p in parameters]]
    return [result.wait() if hasattr(result, "wait") else result for result in results]


def block(bench: Bench) -> None:
    grid = tp.Grid()
    for batch, rows, hidden, inner in shapes(bench):
        wide = inner * dist.get_world_size()
        mlp: Any = nn.Sequential(nn.Linear(hidden, wide, bias=False), nn.GELU(), nn.Linear(wide, hidden, bias=False))
        dense = nn.Sequential(nn.LayerNorm(hidden), mlp).to(bench.device, bench.dtype)
        ours = tp.parallelize(
            copy.deepcopy(dense), grid, {"0": tp.plan.Norm(), "1.0": tp.plan.Column(), "1.2": tp.plan.Row()}
        )
        styles = {
            "0": dtensor.SequenceParallel(),
            "1": dtensor.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "1.0": dtensor.ColwiseParallel(),
            "1.2": dtensor.RowwiseParallel(output_layouts=Shard(1)),
        }
        for parameter in dense.parameters():
            dist.broadcast(parameter.detach(), 0)
        theirs = dtensor.parallelize_module(dense, grid.mesh, styles)
        p = Problem(bench, batch, rows, hidden, inner)
        x, upstream = bench.randn(batch, rows, hidden, grad=True), bench.randn(batch, rows, hidden)
        calls = {"DTensor": partial(_step, theirs, x, upstream), OURS: partial(_step, ours, x, upstream)}
        balance = replace(p.column, matmuls=6)
        bench.compare("norm + MLP, forward and backward", p.label, calls, balance=balance)


def overhead(bench: Bench) -> None:
    """Shows what pipelining and the ranks' comparison of shapes cost, on a link so fast that little can be hidden."""
    for shape in bench.shapes(SMALL_SHAPES, SMALL_SHAPES):
        p = Problem(bench, *shape)
        burst = max(1, min(50, int(2e9 / (p.whole.numel() * shape[3]))))
        for title, kind in (
            ("gather-matmul", "gather"),
            ("matmul-scatter", "scatter"),
            ("matmul-all-reduce", "all_reduce"),
        ):
            ours = getattr(p, kind)
            calls = {"sequential": p.sequential()[kind], OURS: ours(even=True), f"{OURS} with headers": ours()}
            bench.compare(f"{title}, no limit", p.label, calls, burst=burst)


def transports(bench: Bench) -> None:
    """Times peer memory against the stock collective. On CPUs nothing overlaps, so only the transports differ."""
    for rows, hidden, inner, burst in bench.shapes(*[[(16, 256, 256, 50), (2048, 1024, 32, 5)]] * 2):
        p = Problem(bench, 1, rows, hidden, inner)
        calls = {"sequential": p.sequential()["gather"], OURS: p.gather(), f"{OURS}, even": p.gather(even=True)}
        bench.compare("gather-matmul on peer memory", p.label, calls, burst=burst)
