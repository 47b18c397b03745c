"""Autograd Functions for a softmax whose classes are split over ranks.

They start from logits, or from a head's operands, whose logits are then computed a chunk at a time. Each computes eight
statistics of every token, in float32 or wider. `RowStatistics` in csrc/kernels/cuda/softmax.h defines them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedtp._core.autograd import first_order, flags, gradients, in_dtype
from fusedtp.native import ops

# The statistics' columns. Only the first three are differentiable. Columns 1 to 4 are computed only with `detailed`.
LOG_PROB, MEAN_LOG_PROB, ENTROPY, LOG_SUM_SQUARES, IS_TOP, TOP, LOG_TOTAL, WEIGHT = range(8)
DIFFERENTIABLE = 3


class HeadSchedule(NamedTuple):
    """The options of the native `head` operator: see csrc/schedules/head.h. `sizes` has each rank's number of tokens,
    and is empty if every rank has all of them."""

    group: str
    sizes: Sequence[int]
    scale: float
    cap: float
    chunk_tokens: int


class LogitStatistics(torch.autograd.Function):
    """The statistics of given logits. Backward needs the logits in their own dtype, and no probabilities."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, weights: Tensor | None, detailed: bool, group: str
    ) -> Tensor:
        statistics = ops.softmax.default(logits, targets, weights, detailed, group)
        ctx.save_for_backward(logits, targets, weights, statistics)
        return statistics

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ops.softmax_backward.default(*ctx.saved_tensors, grad[:, :DIFFERENTIABLE]), None, None, None, None


class HeadStatistics(torch.autograd.Function):
    """The statistics of a head's logits. Backward recomputes the logits."""

    @staticmethod
    def forward(ctx: Any, plan: HeadSchedule, targets: Tensor, detailed: bool, x: Tensor, *parameters: Any) -> Tensor:
        tensors, ctx.specs = in_dtype(x.dtype, parameters)
        ctx.plan = plan
        statistics = ops.head.default(x, *tensors, targets, detailed, None, [0, 0, 0], *plan)[0]
        ctx.save_for_backward(x, *tensors, targets, statistics)
        return statistics

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        results = ops.head_backward.default(*ctx.saved_tensors, grad[:, :DIFFERENTIABLE], flags(needs), *ctx.plan)
        return None, None, None, *gradients(results, needs, ctx.specs)


def weighted(statistics: Tensor, factors: Tensor, detailed: bool) -> Tensor:
    """For each token, the sum of its differentiable statistics times their `factors`. A statistic whose factor is 0 is
    left out, since it may be infinite."""
    used = DIFFERENTIABLE if detailed else 1
    return (torch.where(factors[:, :used] != 0, statistics[:, :used], 0) * factors[:, :used]).sum(-1)


class HeadTotal(torch.autograd.Function):
    """The sum of `weighted` over the tokens. Forward already computes the gradients, so that the logits are computed
    only once. Backward multiplies them by the incoming gradient."""

    @staticmethod
    def forward(
        ctx: Any, plan: HeadSchedule, targets: Tensor, detailed: bool, factors: Tensor, x: Tensor, *parameters: Any
    ) -> Tensor:
        tensors, ctx.specs = in_dtype(x.dtype, parameters)
        needs = ctx.needs_input_grad[4:]
        statistics, *unscaled = ops.head.default(x, *tensors, targets, detailed, factors, flags(needs), *plan)
        ctx.dtypes = [each.dtype for each, needed in zip((x, *parameters), needs, strict=True) if needed]
        ctx.save_for_backward(*unscaled)
        return weighted(statistics, factors, detailed).sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        results = [ops.scaled.default(each, grad, dtype) for each, dtype in pairs]
        return None, None, None, None, *gradients(results, ctx.needs_input_grad[4:], ctx.specs)
