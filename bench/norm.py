"""Times the distributed norms against an op-by-op version, single-rank kernels on the same shard, and a plain copy."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fusedtp import functional
from fusedtp.tools.launch import say

from .harness import OURS, Bench, Call
from .model import share

EPS = 1e-5
EAGER, COMPILED = "torch, not distributed", "compiled, not distributed"
PASSES = 5  # the tensors that any norm must read or write: x and y in forward, and x, dy and dx in backward
# On one Hopper GPU, the last three shapes use the backward kernel that gives each row to a cluster of blocks.
GPU_SHAPES = [(16384, 4096), (65536, 512), (8192, 12288), (4096, 16384), (4096, 32768)]


class _Mean(torch.autograd.Function):
    """The mean over ranks. Each rank uses the result differently, so backward averages the gradients too."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        value = value / dist.get_world_size()
        dist.all_reduce(value)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Mean.apply(grad)


def _op_by_op(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None:
        x = x - _Mean.apply(x.mean(-1, keepdim=True))
    y = x * torch.rsqrt(_Mean.apply((x * x).mean(-1, keepdim=True)) + EPS) * weight
    return y if bias is None else y + bias


def _local_kernels(bench: Bench, centred: bool, width: int) -> dict[str, Callable[..., Tensor]]:
    stock: Any = F.layer_norm if centred else F.rms_norm
    kernels: dict[str, Any] = {EAGER: lambda x, *affine: stock(x, (width,), *affine, EPS)}
    if bench.on_emulated_gpu:
        bench.skip("torch.compile and Liger", "emulated GPUs do not run Triton's kernels")
        return kernels
    torch.compiler.reset()  # or torch.compile would reach its limit of recompilations after a few shapes
    kernels[COMPILED] = torch.compile(kernels[EAGER], dynamic=False, fullgraph=True)
    if not bench.on_gpu:
        bench.skip("Liger", "it needs a GPU")
    elif bench.has("liger_kernel.transformers.functional", "Liger"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        # Liger's RMSNorm would otherwise overwrite the upstream gradient, which all contenders share.
        fused = liger.liger_layer_norm if centred else partial(liger.liger_rms_norm, in_place=False)
        kernels["Liger, not distributed"] = lambda *inputs: fused(*inputs, EPS)
    return kernels


def _both_ways(function: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> list[Tensor]:
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, upstream)]


def norms(bench: Bench) -> None:
    shapes = bench.shapes([(4096, 2048), (16384, 256)], GPU_SHAPES)
    if model := bench.model:
        shapes = [(model.tokens, share(model.hidden, dist.get_world_size()))]
    for rows, width in shapes:
        x, upstream, spare = bench.randn(rows, width, grad=True), bench.randn(rows, width), bench.randn(rows, width)
        for ours in (functional.layer_norm, functional.rms_norm):
            centred = ours is functional.layer_norm
            inputs = [x, *[bench.randn(width, grad=True) for _ in range(1 + centred)]]
            timed = partial(_both_ways, inputs=inputs, upstream=upstream)
            calls: dict[str, Call] = {"op by op": partial(timed, _op_by_op)}
            calls[OURS] = partial(timed, partial(ours, eps=EPS, group=None, even=True))
            parts: dict[str, Call] = {
                name: partial(timed, f) for name, f in _local_kernels(bench, centred, width).items()
            }
            parts["copy"] = partial(spare.copy_, upstream)
            moved = {name: x.nbytes * (2 if name == "copy" else PASSES) for name in (*calls, *parts)}
            title = f"{ours.__name__}, forward and backward"
            bench.compare(
                title, f"{rows} x {width} a rank", calls, parts=parts, rivals=[EAGER] * (EAGER in parts), moved=moved
            )
            if bench.on_gpu:
                _kernels(bench, inputs, upstream, centred, parts["copy"])


def _kernels(bench: Bench, inputs: list[Tensor], upstream: Tensor, centred: bool, copy: Call) -> None:
    """Times fusedtp's single-rank norm operators directly, without autograd."""
    x, weight, bias = (*[tensor.detach() for tensor in inputs], None)[:3]
    forward = partial(torch.ops.fusedtp.norm, x, weight, bias, EPS, centred, "", [])
    backward = partial(
        torch.ops.fusedtp.norm_backward, upstream, x, weight, bias, forward()[1], [1, 1, int(centred)], centred, "", []
    )
    moved = {"forward": 2 * upstream.nbytes, "backward": 3 * upstream.nbytes, "copy": 2 * upstream.nbytes}
    parts: dict[str, Call] = {"forward": forward, "backward": backward, "copy": copy}
    row = bench.compare("its kernels", f"{list(upstream.shape)}", {}, parts=parts, moved=moved)
    rates = row["bytes_per_second"]
    row["share_of_copy"] = {name: rates[name] / rates["copy"] for name in ("forward", "backward")}
    for name, part in row["share_of_copy"].items():
        say(f"  {name} is at {part:.0%} of the copy's rate")
