"""Times the fused GEMMs on one GPU: against cuBLAS with all data present, and while a stream copies the shards in."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusedtp import functional
from fusedtp.native import builder
from fusedtp.tools.launch import say

from . import compat
from .contenders import SYMMETRIC, has_symmetric_memory, symmetric_column, symmetric_row
from .harness import OURS, Balance, Bench, Call

RANKS, RANK, TIMEOUT_MS = 8, 3, 10_000
WIDE, NARROW = 256, 128


class Shape(NamedTuple):
    """The sizes of a linear on one of 8 ranks. Its forward and its input gradient use the two fused kernels."""

    samples: int
    length: int
    hidden: int
    widths: tuple[int, ...]
    column: bool

    def __str__(self) -> str:
        kind, widths = "column" if self.column else "row", " + ".join(map(str, self.widths))
        return f"{kind} linear, {self.samples} x {self.length} tokens, {self.hidden} and {widths} features"


SHAPES = [
    Shape(4, 2048, 4096, (1792, 1792), column=True),
    Shape(1, 8192, 8192, (3584,), column=False),
    Shape(1, 4096, 12288, (6144,), column=True),
    # These shapes suit the kernel badly: narrow outputs, a small k, few tokens, and samples shorter than a tile.
    Shape(1, 8192, 4096, (512, 128, 128), column=True),
    Shape(1, 8192, 4096, (512,), column=False),
    Shape(1, 1024, 4096, (1792,), column=False),
    Shape(16, 512, 4096, (1792,), column=False),
]


class _Peers:
    """Imitates the other ranks by copying their shards from pinned host memory, which always uses a copy engine.
    A copy within the GPU may run as a kernel, and the fused GEMM leaves no multiprocessor free for one."""

    def __init__(self, a: Tensor, weight: Tensor) -> None:
        self.a, self.weight = a, weight
        self.shards, self.sources = a.chunk(RANKS), a.cpu().pin_memory().chunk(RANKS)
        self.flags = torch.zeros(RANKS, dtype=torch.int32, device=a.device)
        self.stream, self.rounds = torch.cuda.Stream(), 0

    def _send(self) -> None:
        self.rounds += 1
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for shard in [(RANK - step) % RANKS for step in range(1, RANKS)]:
                self.shards[shard].copy_(self.sources[shard], non_blocking=True)
                compat.symmetric_memory().stream_write_value32(self.flags.view(torch.uint32), shard, self.rounds)

    def transfer(self) -> None:
        self._send()
        torch.cuda.current_stream().wait_stream(self.stream)

    def in_turn(self) -> Tensor:
        self.transfer()
        return self.a @ self.weight.T

    def overlapped(self) -> Tensor:
        self._send()
        return _gather(self.a, [self.weight.T], self.flags, self.rounds - 1, 1, WIDE)[0]


def _gather(
    a: Tensor, weights: list[Tensor], flags: Tensor, before: int, samples: int, tile: int, keep: bool = False
) -> list[Tensor]:
    shards, ends, biases = a.view(RANKS, samples, -1, a.size(1)), [len(a) // RANKS], [None] * len(weights)
    outs = torch.ops.fusedtp.flagged_gemm(
        shards, weights, biases, flags, RANK, ends, [before] * RANKS, TIMEOUT_MS, tile, keep
    )
    return [out.flatten(0, 2) for out in outs[: len(weights)]]


def _beside_cublas(
    bench: Bench, title: str, shape: Shape, rivals: dict[str, Call], ours: Callable[[int], Any], **parts: Call
) -> None:
    """Times both tile widths, and reports the faster as fusedtp's, since a real run's cost model chooses the width."""
    tiles = {tile: partial(ours, tile) for tile in (WIDE, NARROW)}
    best, other = sorted(tiles, key=lambda tile: bench.median(tiles[tile], 3))
    calls = rivals | {OURS: tiles[best], f"{OURS}, {other} columns": tiles[other]}
    bench.compare(title, str(shape), calls, parts=parts)


def _operands(bench: Bench, shape: Shape, features: int) -> tuple[Tensor, Tensor]:
    """Returns the input, and the concatenated weights as [hidden, sum of widths]. Every shard and sample has the same
    values, so the order in which a contender arranges them does not affect its result."""
    tokens = bench.randn(shape.length // RANKS, features).repeat(RANKS * shape.samples, 1)
    weight = bench.randn(shape.hidden, sum(shape.widths), scale=features**-0.5)
    return tokens, weight.T.contiguous().T if shape.column else weight


def _gather_with_flags_set(bench: Bench, shape: Shape) -> None:
    a, joined = _operands(bench, shape, shape.hidden)
    flags, widths = torch.ones(RANKS, dtype=torch.int32, device=a.device), list(shape.widths)
    rivals: dict[str, Call] = {"cuBLAS": lambda: (a @ joined).split(widths, 1)}
    try:
        theirs = partial(compat.async_input_mm, a, joined, flags.view(torch.uint32), RANK)
        theirs()
        rivals["torch's _async_input_mm"] = lambda: theirs().split(widths, 1)
    except (AttributeError, RuntimeError) as error:  # it is private, and not in every build
        bench.skip("torch's _async_input_mm", str(error).splitlines()[0])
    ours = partial(_gather, a, list(joined.split(widths, 1)), flags, 0, shape.samples)
    keeping = {f"{OURS}, keeping its input": partial(ours, WIDE, keep=True)}
    _beside_cublas(bench, "gather-GEMM, flags set", shape, rivals, ours, **keeping)


def _scatter(bench: Bench, shape: Shape) -> None:
    a, joined = _operands(bench, shape, sum(shape.widths))
    ins = [part.contiguous().view(shape.samples, RANKS, -1, part.size(1)) for part in a.split(list(shape.widths), 1)]
    weights, counters = (
        list(joined.T.split(list(shape.widths))),
        torch.zeros(RANKS - 1, dtype=torch.int32, device=a.device),
    )

    def ours(tile: int) -> Tensor:
        return torch.ops.fusedtp.counted_gemm(ins, weights, counters, RANK, [len(a) // RANKS], tile)[0].flatten(0, 2)

    _beside_cublas(bench, "GEMM-scatter, counting", shape, {"cuBLAS": partial(torch.mm, a, joined.T)}, ours)


def _across_ranks(bench: Bench, group: dist.ProcessGroup, shape: Shape) -> None:
    """Times the whole forward operation on the job's real ranks, against torch's symmetric-memory operator."""
    ranks = group.size()
    if shape.column:
        x = bench.randn(shape.samples, shape.length // ranks, shape.hidden)
        weights = [bench.randn(width, shape.hidden, scale=shape.hidden**-0.5) for width in shape.widths]
        ours: Call = partial(functional.all_gather_matmul, x, weights, group=group, dim=1)
        theirs = symmetric_column(x, weights)
    else:
        x = bench.randn(shape.samples, shape.length // ranks * ranks, shape.widths[0])
        weight = bench.randn(shape.hidden, shape.widths[0], scale=shape.widths[0] ** -0.5)
        ours = partial(functional.matmul_reduce_scatter, x, weight, group=group, dim=1)
        theirs = symmetric_row(x, weight)
    bench.compare("forward on peer memory", str(shape), {f"torch's {SYMMETRIC}": theirs, OURS: ours})


def _overlap(bench: Bench, a: Tensor, weight: Tensor, shape: str) -> None:
    peers = _Peers(a, weight)
    calls: dict[str, Call] = {"copy, then cuBLAS": peers.in_turn, OURS: peers.overlapped}
    balance = Balance(partial(torch.mm, a, weight.T), peers.transfer, a.nbytes // RANKS * (RANKS - 1))
    row = bench.compare("fused GEMM, peers played by a copy stream", shape, calls, balance=balance)
    if row["seconds"]["transfer"] > row["seconds"]["matmul"]:
        say("  the host's link takes longer than the matmul, so not all of it can be hidden")


def kernel(bench: Bench) -> None:
    if not bench.on_gpu or torch.cuda.get_device_capability()[0] != 9:
        return bench.skip("the fused GEMM", "it needs a Hopper GPU")
    if not builder.find_or_build().stem.endswith("-cutlass"):
        return bench.skip("the fused GEMM", "it needs CUTLASS: pip install nvidia-cutlass")
    if bench.dtype == torch.float32:
        return bench.skip("the fused GEMM", "it needs bfloat16 or float16")
    for shape in bench.shapes([], SHAPES):
        _gather_with_flags_set(bench, shape)
        _scatter(bench, shape)
    # The host's link is several times slower than NVLink, so only a wide weight gives enough work to hide it.
    for rows, depth, columns in bench.shapes([], [(8192, 4096, 28672), (4096, 8192, 28672)]):
        a, weight = bench.randn(rows, depth), bench.randn(columns, depth, scale=depth**-0.5)
        _overlap(bench, a, weight, f"{rows} x {depth} x {columns} in {RANKS} shards")
    if has_symmetric_memory(bench) and (group := bench.peer_group("the forward pass on peer memory")):
        for shape in bench.shapes([], SHAPES):
            _across_ranks(bench, group, shape)
