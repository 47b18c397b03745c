"""A Llama's layers on torch's own collectives and matmuls, with Megatron's design: sequence parallelism, concatenated
weights, a fused norm, and a reduce-scatter that overlaps the weight gradient. Activations are [tokens, features]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .contenders import all_gather_flat, reduce_scatter_flat

Linear = Callable[[Tensor], Tensor]
# Takes this rank's weight shard and whether it is column-wise. Returns the layer and the tensor that gets the gradient.
MakeLinear = Callable[[Tensor, bool], tuple[Linear, Tensor]]


def _gathered(x: Tensor) -> Tensor:
    whole = x.new_empty(dist.get_world_size() * len(x), x.size(1))
    all_gather_flat(whole, x.contiguous())
    return whole


def _start_scatter(x: Tensor, talks: bool) -> tuple[Tensor, Callable[[], Any]]:
    """Starts a reduce-scatter. Returns the output tensor, and a function that waits until it is filled."""
    if not talks:
        return x[: len(x) // dist.get_world_size()], lambda: None
    part = x.new_empty(len(x) // dist.get_world_size(), x.size(1))
    work: Any = reduce_scatter_flat(part, x, async_op=True)
    return part, work.wait


class Column(torch.autograd.Function):
    """A column linear. It saves the gathered input for backward, whereas Megatron's gathers it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gather: Linear | None) -> Tensor:
        whole = gather(x) if gather else _gathered(x)
        ctx.save_for_backward(whole, weight)
        ctx.talks = gather is None
        return F.linear(whole, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        whole, weight = ctx.saved_tensors
        dx, wait = _start_scatter(dy @ weight, ctx.talks)
        dw = dy.t() @ whole
        wait()
        return dx, dw, None


class Row(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gather: Linear | None) -> Tensor:
        y, wait = _start_scatter(F.linear(x, weight), gather is None)
        wait()
        ctx.save_for_backward(x, weight)
        ctx.gather = gather
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        whole = ctx.gather(dy) if ctx.gather else _gathered(dy)
        return whole @ weight, whole.t() @ x, None


def linear(weight: Tensor, column: bool, gather: Linear | None = None) -> tuple[Linear, Tensor]:
    """With `gather`, nothing is sent: that function replaces the all-gather, and a slice the reduce-scatter."""
    function: Any = Column if column else Row
    return lambda x: function.apply(x, weight, gather), weight


def _shard(linears: list[nn.Linear], dim: int) -> Tensor:
    parts = [each.weight.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()] for each in linears]
    return torch.cat(parts).requires_grad_()


class Layer:
    """This rank's share of a dense Transformers layer. Tokens are ordered by position, and then by sample."""

    def __init__(self, dense: Any, make: MakeLinear, attend: Callable[..., Tensor]) -> None:
        attention, mlp = dense.self_attn, dense.mlp
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        shards = [_shard(qkv, 0), _shard([attention.o_proj], 1)]
        shards += [_shard([mlp.gate_proj, mlp.up_proj], 0), _shard([mlp.down_proj], 1)]
        self.linears, weights = zip(*[make(shard, index % 2 == 0) for index, shard in enumerate(shards)], strict=True)
        norms = dense.input_layernorm, dense.post_attention_layernorm
        self.norms = [norm.weight.detach().clone().requires_grad_() for norm in norms]
        self.parameters, self.eps = [*weights, *self.norms], norms[0].variance_epsilon
        self.widths = [each.out_features // dist.get_world_size() for each in qkv]
        self.head_dim, self.attend = attention.head_dim, attend

    def __call__(self, x: Tensor, batch: int, rotate: Callable[[Tensor, Tensor], Any]) -> Tensor:
        (qkv, out, up, down), shape = self.linears, x.shape[1:]
        parts = qkv(F.rms_norm(x, shape, self.norms[0], self.eps)).split(self.widths, 1)
        q, k, v = (
            each.unflatten(0, (-1, batch)).unflatten(2, (-1, self.head_dim)).permute(1, 2, 0, 3) for each in parts
        )
        x = x + out(self.attend(*rotate(q, k), v).permute(2, 0, 1, 3).reshape(-1, self.widths[0]))
        gate, values = up(F.rms_norm(x, shape, self.norms[1], self.eps)).chunk(2, 1)
        return x + down(F.silu(gate) * values)
