"""Measures the time and the peak memory of a language model's head and loss, forward and backward."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

import fusedtp as tp
from fusedtp.tools.launch import say

from . import contenders
from .harness import OURS, Balance, Bench, Call
from .memory import peak_bytes
from .model import share

# Tokens, features, classes.
CPU_SHAPES = [(2048, 1024, 8192), (4096, 256, 65536)]
GPU_SHAPES = [(8192, 4096, 128256), (1024, 4096, 128256), (16384, 2048, 151936)]
DTENSOR, GEMMS = "DTensor's loss_parallel", "three bare GEMMs"
MOST_EMULATED_LOGITS = 2**30


def _whole_head_losses(bench: Bench) -> dict[str, Callable[..., Tensor]]:
    """The rival losses that need an unsharded head. Each takes (x, weight, targets) and returns the summed loss."""
    found: dict[str, Callable[..., Tensor]] = {}
    if bench.modelled:
        bench.skip("torch's linear_cross_entropy and Liger", "the emulator would hold a whole head for every rank")
        return found
    if chunked := getattr(torch.nn, "LinearCrossEntropyOptions", None):

        def stock(x: Tensor, *others: Tensor) -> Tensor:
            """Uses fusedtp's chunk size. torch's default can be so small that the loss takes eight times as long."""
            options = chunked(batch_chunk_size=min(max(x.shape[1], 256), 4096), chunking_method=None)
            return vars(F)["linear_cross_entropy"](x, *others, reduction="sum", options=options)

        found["torch's linear_cross_entropy"] = stock
    else:
        bench.skip("torch's linear_cross_entropy", f"torch {torch.__version__} has no chunked one")
    if not bench.on_gpu:
        bench.skip("Liger", "it needs a GPU")
    elif bench.has("liger_kernel.transformers", "Liger"):
        liger = importlib.import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss
        module = liger(reduction="sum", accum_dtype=torch.float32)
        found["Liger"] = lambda x, weight, target: module(weight, x, target)
    return found


def _with_a_gathered_head(loss: Callable[..., Tensor], x: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    """Runs a loss that needs the unsharded head on each rank's own tokens, so its matmuls are as large as ours."""
    ranks, whole = dist.get_world_size(), contenders.gather(weight.detach()[None])[0].requires_grad_()
    share = loss(x, whole, target.chunk(ranks)[dist.get_rank()]) / len(target)
    dx, dwhole = torch.autograd.grad(share, (x, whole))
    if x.is_cuda:
        contenders.reduce_scatter_flat(dweight := torch.empty_like(weight), dwhole)
    else:
        dweight = contenders.exchange(dwhole.unflatten(0, (ranks, -1)))
    dist.all_reduce(total := share.detach())
    return [total, dx, dweight]


def _contenders(bench: Bench, grid: tp.Grid, x: Tensor, weight: Tensor, target: Tensor) -> dict[str, Call]:
    classes = len(weight) * dist.get_world_size()
    unfused = tp.CrossEntropyLoss(grid=grid, num_classes=classes)

    def with_gradients(loss: Tensor) -> list[Tensor]:
        return [loss.detach(), *torch.autograd.grad(loss, (x, weight))]

    def dtensor() -> list[Tensor]:
        tokens, head = (DTensor.from_local(each, grid.mesh, [Shard(0)]) for each in (x, weight))
        with loss_parallel():
            loss: Any = F.cross_entropy(F.linear(tokens.redistribute(placements=[Replicate()]), head), target)
            return with_gradients(loss.to_local())

    return {
        DTENSOR: dtensor,
        "our unfused loss": lambda: with_gradients(
            unfused(tp.functional.all_gather_matmul(x, weight, group=bench.group), target)
        ),
        OURS: lambda: with_gradients(tp.functional.linear_cross_entropy(x, weight, target, group=bench.group)),
    }


def _bare_products(bench: Bench, weight: Tensor, tokens: int) -> list[Call]:
    x, weight = bench.randn(tokens, weight.shape[1]), weight.detach()
    logits, dx, dweight = bench.randn(tokens, len(weight)), torch.empty_like(x), torch.empty_like(weight)
    return [
        partial(torch.mm, x, weight.t(), out=logits),
        partial(torch.mm, logits, weight, out=dx),
        partial(torch.mm, logits.t(), x, out=dweight),
    ]


def _add_memory(bench: Bench, row: dict[str, Any], calls: dict[str, Call]) -> None:
    row["peak_bytes"] = {name: peak_bytes(call, bench.device.type)[0] for name, call in calls.items()}
    for name, peak in row["peak_bytes"].items():
        say(f"  {name:28}{peak / 2**20:10.0f} MiB at the peak, with the gradients")


def loss(bench: Bench) -> None:
    shapes = bench.shapes(CPU_SHAPES, GPU_SHAPES)
    if model := bench.model:
        if not model.vocabulary:
            return bench.skip("the loss", "the model has no vocabulary")
        shapes = [(model.tokens, model.hidden, model.vocabulary)]
    grid, ranks, others = tp.Grid(), dist.get_world_size(), _whole_head_losses(bench)
    for sizes in shapes:
        tokens, features, classes = share(sizes[0], ranks) * ranks, sizes[1], share(sizes[2], ranks) * ranks
        x = bench.randn(tokens // ranks, features, grad=True)
        weight = bench.randn(classes // ranks, features, grad=True, scale=features**-0.5)
        target = torch.randint(classes, (tokens,), generator=torch.Generator().manual_seed(0)).to(bench.device)
        split, products = _contenders(bench, grid, x, weight, target), _bare_products(bench, weight, tokens)
        if bench.modelled and tokens * classes > MOST_EMULATED_LOGITS:
            bench.skip(f"{DTENSOR} at {tokens} tokens", "the emulator would hold its eight copies of the logits")
            del split[DTENSOR]
        calls = split | {name: partial(_with_a_gathered_head, each, x, weight, target) for name, each in others.items()}

        shape, parts = (
            f"{tokens} x {features} x {classes}",
            {GEMMS: lambda products=products: [each() for each in products]},
        )
        row = bench.compare("head and loss, no limit", shape, calls, parts=parts, burst=1)
        row["over_gemms"] = row["seconds"][OURS] / row["seconds"][GEMMS]
        say(f"  {OURS} takes {row['over_gemms']:.2f} times the GEMMs")
        _add_memory(bench, row, calls)
        if bench.emulated:  # rivals that all-gather the head are left out, since that transfer would dwarf the rest
            transfer = partial(contenders.gather, x.detach()[None])
            balance = Balance(products[0], transfer, x.nbytes * ranks * (ranks - 1), matmuls=3)
            bench.compare("head and loss", shape, split, balance=balance)
