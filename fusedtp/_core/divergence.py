"""The divergence between two models' distributions of the next token, with the classes split over a grid.

A rank makes the logits of its own classes for one chunk of tokens at a time. Backward makes them again.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp._core import checks
from fusedtp._core.autograd import first_order
from fusedtp._core.communicator import Communicator
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Axes, unsplit

CHUNK_LOGITS = 1 << 24  # about how many logits of each model a rank holds at once


class Projection(NamedTuple):
    """Stands for the logits `cap * tanh(scale * (x @ weight.T + bias) / cap)`, where `x` is [tokens, features]."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    def logits(self, rows: slice, wide: torch.dtype) -> Tensor:
        """Half-precision operands give logits in float32, since rounding them would swamp a small divergence."""
        x, weight = self.x[rows], self.weight.T
        product = torch.mm(x, weight, wide) if x.is_cuda and x.dtype != wide else x.to(wide) @ weight.to(wide)
        scaled = (product if self.bias is None else product.add_(self.bias)).mul_(self.scale)
        return scaled if self.cap is None else self.cap * torch.tanh(scaled / self.cap)


def divergence(
    op: str, scheme: Scheme, student: Projection, teacher: Projection, beta: float, classes: int | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the sums over the tokens of the divergence and of the student's entropy, in float32 or wider.

    `beta` is 0 for KL(teacher, student), 1 for KL(student, teacher), and otherwise the teacher's share of the mixture
    in the generalized Jensen-Shannon divergence. Only the first `classes` rows of the heads count. Each `x` is whole,
    and each head is dense or sharded as a column-wise linear. Only the student gets gradients.
    """
    comm, by_class = scheme.comm, scheme.inner.features
    by_token = tuple(axis for axis in comm.topology.names if axis not in by_class)
    rows = len(student.weight)
    if len(teacher.weight) != rows:
        raise ValueError(f"{op}: expected a teacher with the student's {rows} classes, got {len(teacher.weight)}")
    first, count = comm.span(by_class, rows)
    count = max(0, min(count, (rows if classes is None else classes) - first))

    def own_rows(parameter: Any, dtype: torch.dtype) -> Any:
        if not isinstance(parameter, DTensor):
            return None if parameter is None else parameter[first : first + count].to(dtype)
        if parameter.device_mesh.size() != comm.group.size() or parameter.device_mesh.ndim != scheme.mesh.ndim:
            raise ValueError(
                f"{op}: expected each head to belong to its whole model's fully_shard unit, "
                f"got a head that is sharded as {parameter.placements}"
            )
        stored, wanted = scheme.column_weight[: parameter.dim()], (by_class, ())[: parameter.dim()]
        local = parameter.to_local().to(dtype)
        if stored != wanted or by_token:
            local = comm.redistribute(local, parameter.shape, stored, wanted, diverges=by_token)
        return local[:count]

    def own(head: Projection) -> Projection:
        x = checks.autocast(head.x)
        if comm.name:
            x = comm.redistribute(x, x.shape, unsplit(2), (by_token, ()), diverges=by_class)
        return Projection(x, own_rows(head.weight, x.dtype), own_rows(head.bias, x.dtype), head.scale, head.cap)

    with torch.no_grad():
        teacher = own(teacher)
    student, chunk = own(student), max(1, CHUNK_LOGITS * comm.topology.size(*by_class) // rows)
    sums = _Divergence.apply(_Options(comm, by_class, beta, chunk, teacher), *student)
    total, entropy = comm.all_reduce(sums, by_token)
    return total, entropy.detach()


class _Options(NamedTuple):
    comm: Communicator
    by_class: Axes
    beta: float
    chunk: int  # in tokens, and equal on all ranks
    teacher: Projection


def _log_totals(comm: Communicator, axes: Axes, *logits: Tensor) -> Tensor:
    """The `logsumexp` over all ranks' classes for each of `logits`. Each rank fills its own row of a sum."""
    ranks = comm.topology.size(*axes)
    table = logits[0].new_zeros(ranks, len(logits), len(logits[0]))
    table[comm.span(axes, ranks)[0]] = torch.stack([each.logsumexp(-1) for each in logits])
    return comm.all_reduce(table, axes).logsumexp(0)


def _mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The log-probabilities that both models' are compared with."""
    if beta in (0, 1):
        return teacher if beta else student
    return torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))


def _weights(beta: float) -> tuple[float, float]:
    """The weights of KL(student, mixture) and KL(teacher, mixture) in the divergence."""
    return (beta, 1 - beta) if beta in (0, 1) else (1 - beta, beta)


def _expectation(log_probs: Tensor, values: Tensor) -> Tensor:
    return (log_probs.exp() * values).sum(-1)


class _Divergence(torch.autograd.Function):
    """Returns the divergence and the entropy, each summed over this rank's tokens and all classes."""

    @staticmethod
    def forward(ctx: Any, options: _Options, *operands: Any) -> Tensor:
        student, (comm, axes, beta, chunk, teacher) = Projection(*operands), options
        wide = torch.promote_types(student.x.dtype, torch.float32)
        totals, terms = (student.x.new_empty(count, len(student.x), dtype=wide) for count in (2, 3))
        with torch.autocast(student.x.device.type, enabled=False):
            for rows in (slice(start, start + chunk) for start in range(0, len(student.x), chunk)):
                ours, theirs = student.logits(rows, wide), teacher.logits(rows, wide)
                totals[:, rows] = _log_totals(comm, axes, ours, theirs)
                ours, theirs = ours.sub_(totals[0, rows, None]), theirs.sub_(totals[1, rows, None])
                mixture = _mixture(ours, theirs, beta)
                terms[0, rows] = _expectation(ours, ours - mixture)
                terms[1, rows] = _expectation(theirs, theirs - mixture)
                terms[2, rows] = -_expectation(ours, ours)
        of_student, of_teacher, entropy = comm.all_reduce(terms, axes)
        ctx.options, ctx.transform = options, operands[3:]
        ctx.save_for_backward(*operands[:3], totals, of_student)
        weights = _weights(beta)
        return torch.stack([(weights[0] * of_student + weights[1] * of_teacher).sum(), entropy.sum()])

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, totals, of_student = ctx.saved_tensors
        student, (_, _, beta, chunk, teacher) = Projection(*tensors, *ctx.transform), ctx.options
        x, weight, wide = student.x, student.weight, totals.dtype
        needs = ctx.needs_input_grad[1:4]
        for_x = torch.empty_like(x) if needs[0] else None
        for_weight = torch.zeros_like(weight, dtype=wide) if needs[1] else None
        for_bias = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None
        with torch.autocast(x.device.type, enabled=False):
            for rows in (slice(start, start + chunk) for start in range(0, len(x), chunk)):
                logits = student.logits(rows, wide)
                ours, theirs = logits - totals[0, rows, None], teacher.logits(rows, wide) - totals[1, rows, None]
                if beta == 0:
                    slope = ours.exp() - theirs.exp()
                else:
                    centred = ours - _mixture(ours, theirs, beta) - of_student[rows, None]
                    slope = _weights(beta)[0] * ours.exp() * centred
                if student.cap is not None:
                    slope *= 1 - (logits / student.cap).square()
                slope *= grad[0] * student.scale
                narrow = slope.to(x.dtype)
                if for_x is not None:
                    for_x[rows] = narrow @ weight
                if for_weight is not None:
                    for_weight += narrow.T @ x[rows]
                if for_bias is not None:
                    for_bias += slope.sum(0)
        return None, for_x, for_weight, for_bias, None, None
