"""Moves tokens to and from a model's own code, such as its experts. In backward, each transfer travels under the weight
gradients that the linears have deferred. See token_transfers.h and routed_rows.h in csrc/schedules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat
from fusedtp._core.autograd import Partition, first_order
from fusedtp._core.lazy import LazyWhole
from fusedtp._core.sharding import Span
from fusedtp.native import C, ops


def gather(x: Tensor, tokens: Partition) -> Tensor:
    """An all-gather of tokens that the ranks use differently, so backward sums the gradient."""
    return _Transfer.apply(True, x, tokens)


def scatter(x: Tensor, tokens: Partition) -> Tensor:
    return _Transfer.apply(False, x, tokens)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gathers: bool, x: Tensor, tokens: Partition) -> Tensor:
        ctx.gathers, ctx.tokens = gathers, tokens
        return (ops.all_gather if gathers else ops.scatter_tokens).default(x, *tokens)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        queue = 0 if torch.compiler.is_compiling() else C.waiting_gradients(ctx.tokens.group)
        return None, (ops.scatter_tokens if ctx.gathers else ops.all_gather).default(grad, *ctx.tokens, queue), None


class LazyTokens(LazyWhole):
    """What `gather` would return, with the all-gather put off until its values are read."""

    tokens: Partition
    projected: dict[Any, Any]  # the column linears that will read it, with their outputs once those are computed

    def gathered(self) -> Tensor:
        return ops.all_gather.default(self.part.detach(), *self.tokens)

    def with_part(self, part: Tensor) -> Tensor:
        return gather_lazily(part, self.tokens)


def gather_lazily(x: Tensor, tokens: Partition) -> LazyTokens:
    result = _LazyGather.apply(True, x, tokens)
    result.part, result.tokens, result.projected = x, tokens, {}
    return result


class _LazyGather(_Transfer):
    @staticmethod
    def forward(ctx: Any, gathers: bool, x: Tensor, tokens: Partition) -> Tensor:
        ctx.gathers, ctx.tokens = gathers, tokens
        shape = [sum(tokens.sizes) if dim == tokens.dim else size for dim, size in enumerate(x.shape)]
        return _compat.without_storage(LazyTokens, shape, dtype=x.dtype, device=x.device)


class PickRows(torch.autograd.Function):
    """Returns the three arguments of this rank's `experts`, and then three tensors that say where their rows are from.

    Those three are kept on the node and not saved. Checkpointing recomputes a layer up to the last tensor that it
    saves, and so skips the sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, choices: Tensor, weights: Tensor, experts: Span, tokens: Partition) -> Any:
        results = ops.pick_rows.default(x, choices, weights, *experts, tokens.group, tokens.sizes)
        ctx.how = results[3:], choices.shape[1], tokens.group, tokens.sizes
        ctx.mark_non_differentiable(*[results[at] for at in (0, 2) if not ctx.needs_input_grad[at]])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, of_x: Tensor | None, _: None, of_weights: Tensor | None, *rest: None) -> Any:
        of_x, of_weights = ops.pick_rows_backward.default(of_x, of_weights, *ctx.how, C.waiting_gradients(ctx.how[2]))
        return of_x, None, of_weights, None, None


class SumRows(torch.autograd.Function):
    """Sums the experts' results by token. `rows` are the last three results of `PickRows`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: list[Tensor], tokens: Partition) -> Tensor:
        ctx.how = rows, tokens.group, tokens.sizes
        return ops.sum_rows.default(y, *ctx.how)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ops.sum_rows_backward.default(grad, *ctx.how, C.waiting_gradients(ctx.how[1])), None, None
