"""Rival implementations of a 1D linear. Activations are [batch, sequence, features], split along the sequence."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from . import compat
from .harness import Bench, Call

SYMMETRIC = "symmetric memory"
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _rank_major(whole: Tensor) -> Tensor:
    """Views a tensor [B, S, F] as [ranks, B, S / ranks, F]."""
    return whole.unflatten(1, (dist.get_world_size(), -1)).transpose(0, 1)


def _start_gather(x: Tensor) -> tuple[Tensor, Any]:
    stacked = x.new_empty(dist.get_world_size(), *x.shape)
    return stacked, all_gather_flat(stacked.flatten(0, 1), x, async_op=True)


def gather(x: Tensor) -> Tensor:
    stacked, work = _start_gather(x)
    work.wait()
    return stacked.transpose(0, 1).flatten(1, 2)


def gather_then_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(gather(x), weight)


def local_first(x: Tensor, weight: Tensor) -> Tensor:
    """Starts one asynchronous all-gather, and overlaps it with the matmul of this rank's own shard only."""
    stacked, work = _start_gather(x)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    out = x.new_empty(x.shape[0], ranks, x.shape[1], weight.shape[0])

    def multiply(shard: Tensor, source: int) -> None:
        for sample in range(x.shape[0]):
            torch.mm(shard[sample], weight.t(), out=out[sample, source])

    multiply(x, rank)
    work.wait()
    for source in range(ranks):
        if source != rank:
            multiply(stacked[source], source)
    return out.flatten(1, 2)


def exchange(parts: Tensor, group: Any = None) -> Tensor:
    """A reduce-scatter of [ranks, ...] as an all-to-all and a sum. Gloo's own reduce-scatter sends more bytes."""
    received = torch.empty_like(parts, memory_format=torch.contiguous_format)
    dist.all_to_all_single(received, parts.contiguous(), group=group)
    return functools.reduce(Tensor.add_, received)


def matmul_then_exchange(x: Tensor, weight: Tensor) -> Tensor:
    return exchange(_rank_major(F.linear(x, weight)))


def matmul_then_collective(x: Tensor, weight: Tensor) -> Tensor:
    parts = _rank_major(F.linear(x, weight)).contiguous()
    out = torch.empty_like(parts[0])
    reduce_scatter_flat(out, parts.flatten(0, 1))
    return out


def matmul_then_all_reduce(x: Tensor, weight: Tensor) -> Tensor:
    out = F.linear(x, weight)
    dist.all_reduce(out)
    return out


def has_symmetric_memory(bench: Bench) -> bool:
    """Whether torch's symmetric-memory matmuls can run here. All ranks must call this."""
    what = f"torch's {SYMMETRIC}"
    if not bench.on_gpu or bench.on_emulated_gpu or not 1 < dist.get_world_size() <= torch.cuda.device_count():
        bench.skip(what, "it needs two or more real GPUs on one host, with a rank on each")
        return False
    compat.symmetric_memory()  # this import registers the operators
    return bench.peer_group(what) is not None


def symmetric_gather(x: Tensor, rights: list[Tensor], keep: bool = True) -> tuple[Any, list[Tensor]]:
    """All-gathers `x` along dimension 0. Returns the gathered tensor if `keep`, and its product with each matrix."""
    world: Any = dist.group.WORLD
    return torch.ops.symm_mem.fused_all_gather_matmul(x, rights, 0, world.group_name, return_A=keep)


def symmetric_scatter(x: Tensor, right: Tensor) -> Tensor:
    world: Any = dist.group.WORLD
    return torch.ops.symm_mem.fused_matmul_reduce_scatter(x, right, "sum", 0, world.group_name)


def symmetric_column(x: Tensor, weights: list[Tensor]) -> Call:
    """Moves the sequence to dimension 0 outside the timed call. That saves torch a copy, and lets it use multicast."""
    x, rights = x.transpose(0, 1).contiguous(), [weight.T for weight in weights]
    return lambda: [y.transpose(0, 1) for y in symmetric_gather(x, rights, keep=False)[1]]


def symmetric_row(x: Tensor, weight: Tensor) -> Call:
    x = x.transpose(0, 1).contiguous()
    return lambda: symmetric_scatter(x, weight.T).transpose(0, 1)
