"""Gradients of the native operators. Sizes are settled before this point, and backward reuses them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import deferral
from fusedtp.native import ops

REPLICATED = -1


class Partition(NamedTuple):
    """How one group shares a tensor: split along `dim` in these sizes, or `REPLICATED`. No name: not shared."""

    group: str = ""
    dim: int = REPLICATED
    sizes: Sequence[int] = ()


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, paid for only by a backward pass that builds a graph."""
    guarded = once_differentiable(backward)
    return lambda ctx, *grads: (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)


def operands(parameters: Sequence[Any]) -> Sequence[Any]:
    """Our Functions unwrap DTensors themselves, which torch.compile cannot follow."""
    if not torch.compiler.is_compiling():
        return parameters
    return [p.to_local() if isinstance(p, DTensor) else p for p in parameters]


class LinearSchedule(NamedTuple):
    """See csrc/schedules/linear.h. `features` and `everyone` are for the cost model: see `Pieces` there."""

    input: Partition = Partition()
    output: Partition = Partition()
    weight: Partition = Partition()
    regather: bool = False
    pieces: int | None = None
    features: tuple[int, int] = (0, 0)
    everyone: str = ""  # needed where there are several groups
    defers: bool = False  # its weight gradients may wait: see deferral.py. It needs `features`

    def arguments(self) -> tuple[Any, ...]:
        a, b, c = self.input, self.output, self.weight
        pieces = -1 if self.pieces is None else self.pieces
        groups = [a.group, b.group, c.group, self.everyone or a.group or b.group]
        return groups, [a.dim, b.dim], a.sizes, b.sizes, c.sizes, pieces, self.features

    def run(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """The parameters may be DTensors, and are cast to x's dtype."""
        if len(weights) > 1 and (self.output.group or self.weight.group):  # that schedule takes one weight
            return _as_one(self, x, weights, biases)
        if torch.is_grad_enabled():
            if not self.defers or torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
                return _Linear.apply(self, x, *weights, *biases)
            signal = None
            if any([weight.requires_grad for weight in weights]):
                *weights, signal = _Ticket.apply(*weights)
            deferral.reserve_numbers()
            return _DeferringLinear.apply(self, x, *weights, *biases, signal)
        tensors = in_dtype(x.dtype, [*weights, *biases])[0]
        return ops.linear.default(x, tensors[: len(weights)], tensors[len(weights) :], False, *self.arguments())


class SummaSchedule(NamedTuple):
    """See csrc/schedules/summa.h. `scale` is the largest block's (m, k, n), for the cost model."""

    groups: list[str]  # along the row, the column and the depth, then the whole grid
    form: int
    sizes: list[int]
    weight: bool
    pieces: int
    scale: list[int]

    def run(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if len(weights) > 1:
            return _as_one(self, x, weights, biases)
        y = _Summa.apply(self, x.flatten(0, -2), *weights, *biases)
        return [y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def in_dtype(dtype: torch.dtype, parameters: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    tensors, specs = _compat.unwrap(parameters)
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors], specs


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *parameters: Tensor) -> Tensor:
        tensors, ctx.specs = in_dtype(dtype, parameters)
        ctx.rows = [tensor.shape[0] for tensor in tensors]
        return torch.cat(tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_compat.wrap(grad.split(ctx.rows), ctx.specs)


def _as_one(plan: Any, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    rows, bias = [weight.shape[0] for weight in _compat.unwrap(weights)[0]], None
    if any([each is not None for each in biases]):
        bias = _Join.apply(x.dtype, *[x.new_zeros(n) if b is None else b for n, b in zip(rows, biases, strict=True)])
    return plan.run(x, [_Join.apply(x.dtype, *weights)], [bias])[0].split(rows, -1)


def flags(needs: Sequence[bool]) -> list[int]:
    return [int(needed) for needed in needs]


def with_gaps(values: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """The operators return only the gradients that were asked for. This puts None in the gaps."""
    remaining = list(values)
    return [remaining.pop(0) if needed else None for needed in needs]


class _Linear(torch.autograd.Function):
    """Forward gathers the input and sums the output. Backward gathers the output's gradient and sums the
    input's, under the weight-gradient matmul. The gathered input is saved, unless the plan regathers."""

    @staticmethod
    def forward(ctx: Any, plan: LinearSchedule, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        tensors, ctx.specs = in_dtype(x.dtype, parameters)
        ctx.plan, count = plan, len(parameters) // 2
        needs_x = any(ctx.needs_input_grad[2 : 2 + count])
        keep = needs_x and plan.input.dim != REPLICATED and not plan.regather
        outputs = ops.linear.default(x, tensors[:count], tensors[count:], keep, *plan.arguments())
        weights = tensors[:count]
        if not ctx.needs_input_grad[1] and not torch.compiler.is_compiling():
            weights = [weight.data for weight in weights]  # backward reads only their shapes, so they may change
        ctx.save_for_backward(outputs[-1] if keep else x if needs_x else None, *weights)
        return tuple(outputs[:count])

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), plan, needs = ctx.saved_tensors, ctx.plan, ctx.needs_input_grad[1:]
        results = ops.linear_backward.default(grads, x, weights, plan.regather, flags(needs), *plan.arguments())
        dx, *others = with_gaps(results, needs)
        return None, dx, *_compat.wrap(others, ctx.specs)


class _Ticket(torch.autograd.Function):
    """Gives a call its local weights, and gives autograd the weight gradients that the call has deferred.

    Its last output has no elements. Its gradient says that the others are in the queue, and on which device."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        tensors, ctx.specs = _compat.unwrap(weights)
        aliases = [tensor.detach() for tensor in tensors]
        ctx.mark_non_differentiable(*[t for t, needed in zip(aliases, ctx.needs_input_grad, strict=True) if not needed])
        ctx.set_materialize_grads(False)
        return *aliases, tensors[0].new_empty(0)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        *gradients, signal = grads
        if signal is not None:
            queued = ops.weight_gradients.default(signal, ctx.turn.queue, ctx.turn.key)
            gradients = with_gaps(queued, ctx.needs_input_grad)
        return tuple(_compat.wrap(gradients, ctx.specs))


class _DeferringLinear(torch.autograd.Function):
    """`_Linear`, whose transfer in backward travels under waiting weight gradients. Its last argument is the last
    output of its ticket, or None if all its weights are frozen."""

    @staticmethod
    def forward(ctx: Any, plan: LinearSchedule, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *parameters, signal = rest
        ctx.ticket, ctx.signal = (None, None) if signal is None else (signal.grad_fn, signal.detach())
        return _Linear.forward(ctx, plan, x, *parameters)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), plan, needs = ctx.saved_tensors, ctx.plan, list(ctx.needs_input_grad[1:-1])
        of_weights, unneeded, turn = slice(1, 1 + len(weights)), [False] * len(weights), None
        if not torch.compiler.is_compiling() and _compat.orders_backward():
            ticket = ctx.ticket if ctx.ticket and _compat.will_run(ctx.ticket) else None
            turn = deferral.take_turn(plan.everyone, ctx, ticket)
            if ticket is None:  # as in autograd.grad(loss, x)
                needs[of_weights] = unneeded
        results = ops.linear_backward.default(grads, x, weights, False, flags(needs), *plan.arguments(), turn or ())
        if defers := turn is not None and turn.due != turn.position:
            needs[of_weights] = unneeded
        dx, *others = with_gaps(results, needs)
        return None, dx, *_compat.wrap(others, ctx.specs), ctx.signal if defers else None


class _Summa(torch.autograd.Function):
    """The bias's gradient covers this rank's rows alone."""

    @staticmethod
    def forward(ctx: Any, plan: SummaSchedule, a: Tensor, *parameters: Any) -> Tensor:
        (b, bias), ctx.specs = in_dtype(a.dtype, parameters)
        ctx.plan = plan
        ctx.save_for_backward(a if ctx.needs_input_grad[2] else None, b if ctx.needs_input_grad[1] else None)
        return ops.summa.default(a, b, bias, *plan)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:3]
        da, db = with_gaps(ops.summa_backward.default(grad, *ctx.saved_tensors, flags(needs), *ctx.plan), needs)
        return None, da, *_compat.wrap([db, grad.sum(0) if ctx.needs_input_grad[3] else None], ctx.specs)


class _Norm(torch.autograd.Function):
    """Each way, the ranks share two numbers a row. Only those and the inputs are saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, centred: bool, features: Partition) -> Tensor:
        affine, ctx.specs = _compat.unwrap((weight, bias))
        ctx.options = centred, features.group, features.sizes
        y, statistics = ops.norm.default(x, *affine, eps, *ctx.options)
        ctx.save_for_backward(x, *affine, statistics)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[:3]
        dx, *affine = with_gaps(ops.norm_backward.default(grad, *ctx.saved_tensors, flags(needs), *ctx.options), needs)
        return dx, *_compat.wrap(affine, ctx.specs), None, None, None


def norm(x: Tensor, weight: Any, bias: Any, eps: float | None, centred: bool, features: Partition) -> Tensor:
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _Norm.apply(x, weight, bias, eps, centred, features)


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, partition: Partition) -> Tensor:
        ctx.partition = partition
        return ops.all_gather.default(x, *partition)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ReduceScatter.apply(grad, ctx.partition), None


class ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, partition: Partition) -> Tensor:
        ctx.partition = partition
        return ops.reduce_scatter.default(x, *partition)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return AllGather.apply(grad, ctx.partition), None
