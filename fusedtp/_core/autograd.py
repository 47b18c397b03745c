"""The autograd Functions of the native operators. All sizes are settled before a call gets here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp.native import C, ops

REPLICATED = -1
# A weight gradient waits for at most this many linears, which bounds the queue. Two reach from a layer's attention to
# the first all-gather of the layer before it. See csrc/deferral.h.
LAG = 2


class Partition(NamedTuple):
    """How the ranks of the process group with this name hold a tensor: split along `dim` in these sizes, or
    `REPLICATED`. Without a name, the tensor is on one rank."""

    group: str = ""
    dim: int = REPLICATED
    sizes: Sequence[int] = ()


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, whose cost only a backward pass with `create_graph=True` pays."""
    guarded = once_differentiable(backward)
    return lambda ctx, *grads: (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)


def operands(parameters: Sequence[Any]) -> Sequence[Any]:
    """Prepares parameters for our Functions. Those unwrap DTensors themselves, which torch.compile cannot follow."""
    if not torch.compiler.is_compiling():
        return parameters
    return [p.to_local() if isinstance(p, DTensor) else p for p in parameters]


class LinearSchedule(NamedTuple):
    """How a 1D or 3D linear moves its input, its output and its weight. See csrc/schedules/linear.h."""

    input: Partition = Partition()
    output: Partition = Partition()
    weight: Partition = Partition()
    regather: bool = False
    pieces: int | None = None
    features: tuple[int, int] = (0, 0)  # a typical rank's input and output widths, for the cost model
    everyone: str = ""  # the group of all ranks that must choose one form, if there are several groups
    deferring: Any = None  # a C.DeferringLinear of `arguments()`, if the weight gradients may wait for later transfers

    def arguments(self) -> tuple[Any, ...]:
        a, b, c = self.input, self.output, self.weight
        pieces = -1 if self.pieces is None else self.pieces
        groups = [a.group, b.group, c.group, self.everyone or a.group or b.group]
        return groups, [a.dim, b.dim], a.sizes, b.sizes, c.sizes, pieces, self.features

    def run(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """One output for each weight. The parameters may be DTensors, and are cast to the dtype of `x`."""
        if self.deferring is not None and type(x) is Tensor and not x.is_meta:
            if not torch.is_grad_enabled():
                return self.deferring.forward(x, (*weights, *biases), ())[0]
            signal = None
            if True in [weight.requires_grad for weight in weights]:
                *weights, signal = _Ticket.apply(*weights)
            C.skip_sequence_numbers(LAG)
            return _DeferringLinear.apply(self, x, *weights, *biases, signal)
        if len(weights) > 1 and (self.output.group or self.weight.group):  # those schedules take one weight
            return _as_one(self, x, weights, biases)
        if torch.is_grad_enabled():
            return _Linear.apply(self, x, *weights, *biases)
        tensors = in_dtype(x.dtype, [*weights, *biases])[0]
        return ops.linear.default(x, tensors[: len(weights)], tensors[len(weights) :], False, *self.arguments())


class SummaSchedule(NamedTuple):
    """One product of a 2D or 2.5D grid. See csrc/schedules/summa.h."""

    groups: list[str]  # along the row, the column and the depth, then the whole grid
    form: int  # 0 for AB, 1 for AB^T and 2 for A^TB
    sizes: list[int]  # of the panels
    weight: bool  # B is a linear's [out, in] weight
    pieces: int
    scale: list[int]  # the largest block's (m, k, n), for the cost model

    def run(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if len(weights) > 1:
            return _as_one(self, x, weights, biases)
        y = _Summa.apply(self, x.flatten(0, -2), *weights, *biases)
        return [y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])]


Schedule = LinearSchedule | SummaSchedule


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def in_dtype(dtype: torch.dtype, parameters: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """`_compat.unwrap`, with the local tensors cast to `dtype`."""
    tensors, specs = _compat.unwrap(parameters)
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors], specs


def flags(needs: Sequence[bool]) -> list[int]:
    return list(map(int, needs))


def gradients(values: Sequence[Tensor], needs: Sequence[bool], specs: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """The gradient of an operator's input, and those of its parameters as DTensors with these `specs`. The operator
    returns only the `values` that were asked for, and None takes the place of the others."""
    results: list[Tensor | None] = []
    taken = 0
    for needed in needs:
        results += [values[taken] if needed else None]
        taken += needed
    return results[0], *_compat.wrap(results[1:], specs)


class _Join(torch.autograd.Function):
    """Concatenates the local tensors of several parameters along their rows."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *parameters: Tensor) -> Tensor:
        tensors, ctx.specs = in_dtype(dtype, parameters)
        ctx.rows = [tensor.shape[0] for tensor in tensors]
        return torch.cat(tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_compat.wrap(grad.split(ctx.rows), ctx.specs)


def _as_one(
    schedule: Schedule, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Runs several linears on one input as a single linear."""
    rows, bias = [weight.shape[0] for weight in _compat.unwrap(weights)[0]], None
    if any([each is not None for each in biases]):
        bias = _Join.apply(x.dtype, *[x.new_zeros(n) if b is None else b for n, b in zip(rows, biases, strict=True)])
    return schedule.run(x, [_Join.apply(x.dtype, *weights)], [bias])[0].split(rows, -1)


class _Linear(torch.autograd.Function):
    """Forward gathers the input and sums the output. Backward gathers the output's gradient, and sums the input's
    under the weight-gradient matmul. The gathered input is saved, unless the schedule gathers it again."""

    @staticmethod
    def forward(ctx: Any, schedule: LinearSchedule, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        tensors, ctx.specs = in_dtype(x.dtype, parameters)
        count = len(parameters) // 2
        ctx.schedule, weights = schedule, tensors[:count]
        needs_x = True in ctx.needs_input_grad[2 : 2 + count]
        keep = needs_x and schedule.input.dim != REPLICATED and not schedule.regather
        outputs = ops.linear.default(x, weights, tensors[count:], keep, *schedule.arguments())
        if not ctx.needs_input_grad[1] and not torch.compiler.is_compiling():
            weights = [weight.data for weight in weights]  # backward reads only their shapes, so they may change
        ctx.save_for_backward(outputs[-1] if keep else x if needs_x else None, *weights)
        return tuple(outputs[:count])

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), schedule = ctx.saved_tensors, ctx.schedule
        needs = ctx.needs_input_grad[1 : 2 + 2 * len(weights)]
        results = ops.linear_backward.default(grads, x, weights, schedule.regather, flags(needs), *schedule.arguments())
        return None, *gradients(results, needs, ctx.specs)


class _Ticket(torch.autograd.Function):
    """Gives a linear its local weights, and gives autograd the weight gradients that the linear has deferred.

    Its last output, the signal, has no elements. A gradient for it says that the others are in the queue."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.specs = C.ticket_forward(weights)
        if False in (needs := ctx.needs_input_grad):
            ctx.mark_non_differentiable(*[alias for alias, needed in zip(outputs, needs, strict=False) if not needed])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if grads[-1] is None:
            return tuple(_compat.wrap(grads[:-1], ctx.specs))
        return C.ticket_backward(grads[-1], ctx.needs_input_grad, ctx.specs)


class _DeferringLinear(torch.autograd.Function):
    """A `_Linear` that leaves its weight gradients in the queue, and whose transfer in backward travels under those
    that wait there. Its last argument is its ticket's signal, or None if all its weights are frozen."""

    @staticmethod
    def forward(ctx: Any, schedule: LinearSchedule, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        outputs, saved, ctx.specs = schedule.deferring.forward(x, parameters, ctx.needs_input_grad)
        ctx.schedule = schedule
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling() or not _compat.orders_backward():
            return *_Linear.backward(ctx, *grads), None
        barriers = _compat.gradient_readers
        return ctx.schedule.deferring.backward(grads, ctx.saved_tensors, ctx.needs_input_grad, ctx.specs, LAG, barriers)


class _Summa(torch.autograd.Function):
    """The bias's gradient covers this rank's tokens alone, and the caller sums it."""

    @staticmethod
    def forward(ctx: Any, schedule: SummaSchedule, a: Tensor, *parameters: Any) -> Tensor:
        (b, bias), ctx.specs = in_dtype(a.dtype, parameters)
        ctx.schedule = schedule
        ctx.save_for_backward(a if ctx.needs_input_grad[2] else None, b if ctx.needs_input_grad[1] else None)
        return ops.summa.default(a, b, bias, *schedule)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:4]
        results = ops.summa_backward.default(grad, *ctx.saved_tensors, flags(needs[:2]), *ctx.schedule)
        return None, *gradients([*results, grad.sum(0)] if needs[2] else results, needs, ctx.specs)


class _Norm(torch.autograd.Function):
    """In each direction the ranks share two numbers for each row. Only those and the inputs are saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, centred: bool, features: Partition) -> Tensor:
        affine, ctx.specs = _compat.unwrap((weight, bias))
        ctx.options = centred, features.group, features.sizes
        operator = ops.norm.default if torch.compiler.is_compiling() else C.norm  # see csrc/direct_call.h
        y, statistics = operator(x, *affine, eps, *ctx.options)
        ctx.save_for_backward(x, *affine, statistics)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[:3]
        operator = ops.norm_backward.default if torch.compiler.is_compiling() else C.norm_backward
        results = operator(grad, *ctx.saved_tensors, flags(needs), *ctx.options)
        return *gradients(results, needs, ctx.specs), None, None, None


def norm(x: Tensor, weight: Any, bias: Any, eps: float | None, centred: bool, features: Partition) -> Tensor:
    """A LayerNorm if `centred`, and otherwise an RMSNorm, over a last dimension that is split as `features` says."""
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _Norm.apply(x, weight, bias, eps, centred, features)


class Collective(torch.autograd.Function):
    """The operator "all_gather" or "reduce_scatter". Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, partition: Partition) -> Tensor:
        ctx.partition, ctx.other = partition, "reduce_scatter" if name == "all_gather" else "all_gather"
        return getattr(ops, name).default(x, *partition)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, Collective.apply(ctx.other, grad, ctx.partition), None
