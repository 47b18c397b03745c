"""A model's head (its last linear) fused with the loss, so that no rank ever holds the logits of all tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedtp._core import checks
from fusedtp._core.autograd import operands
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Cuts, Sharding, Topology, unsplit
from fusedtp._core.softmax import HeadSchedule, HeadStatistics, HeadTotal, weighted


@dataclass(frozen=True)
class Options:
    """The options of a fused loss. Its logits are `softcap * tanh(logit_scale * (x @ weight.T + bias) / softcap)`."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    softcap: float | None = None
    logit_scale: float = 1.0
    chunk_tokens: int | None = None

    def checked(self, op: str) -> list[Any]:
        """Checks the options, and returns them as a header field for the ranks to compare."""
        checks.loss_options(op, self.reduction, self.label_smoothing)
        cap, scale, chunk = self.softcap, self.logit_scale, self.chunk_tokens
        if not isinstance(self.ignore_index, int):
            raise TypeError(f"{op}: expected ignore_index to be an int, got {self.ignore_index!r}")
        if cap is not None and not (isinstance(cap, int | float) and 0 < cap < math.inf):
            raise ValueError(f"{op}: expected softcap to be None or a positive number, got {cap!r}")
        if not (isinstance(scale, int | float) and -math.inf < scale < math.inf):
            raise ValueError(f"{op}: expected logit_scale to be a finite number, got {scale!r}")
        if chunk is not None and not (isinstance(chunk, int) and chunk > 0):
            raise ValueError(f"{op}: expected chunk_tokens to be None or a positive int, got {chunk!r}")
        return [self.ignore_index, self.reduction, float(self.label_smoothing), cap and float(cap), float(scale), chunk]


@dataclass
class SplitHead:
    """The operands of a head whose classes are split over the process group named `group`.

    The methods take whole targets, and give every rank the whole result in float32 or wider.

    Attributes:
        first_class: the class of this rank's first row of `weight`.
        dim, sizes: the ranks hold `sizes` tokens each along `dim` of `x`. With no sizes, every rank has all tokens.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    first_class: int | Tensor
    group: str
    dim: int
    sizes: Sequence[int]

    def statistics(self, target: Tensor, options: Options, detailed: bool = True) -> Tensor:
        """Each token's statistics, along a new last dimension. softmax.py lists them."""
        rows = HeadStatistics.apply(*self._arguments(target, options), detailed, *self._operands())
        return self._unflatten(rows, target.shape)

    def total(self, target: Tensor, options: Options, scale: float | Tensor) -> Tensor:
        """The sum of the tokens' losses, times `scale`."""
        detailed, tensors = bool(options.label_smoothing), self._operands()
        factors = self._factors(self._flatten(target), options, scale)
        # HeadTotal computes the gradients in forward, before a GradScaler's scale is known. float16 would underflow.
        if torch.is_grad_enabled() and self.x.dtype != torch.float16:
            total = HeadTotal.apply(*self._arguments(target, options), detailed, factors, *tensors)
            # If all tokens are ignored, the caller may divide by zero. `where` keeps that infinity out of backward.
            return torch.where((target != options.ignore_index).any(), total, 0)
        rows = HeadStatistics.apply(*self._arguments(target, options), detailed, *tensors)
        return weighted(rows, factors, detailed).sum()

    def cross_entropy(self, target: Tensor, options: Options) -> Tensor:
        """The loss with `options.reduction`, in the dtype that `F.cross_entropy` would return."""
        if options.reduction == "none":
            detailed = bool(options.label_smoothing)
            rows, factors = self.statistics(target, options, detailed), self._factors(target.reshape(-1), options, 1)
            loss = weighted(rows.flatten(0, -2), factors, detailed).view(target.shape)
        elif options.reduction == "sum":
            loss = self.total(target, options, 1)
        else:
            count = (target != options.ignore_index).sum().to(self.wide)
            loss = self.total(target, options, 1 / count) + 0 / count  # NaN if all are ignored, with zero gradients
        return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(self.x.dtype)

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)

    def _flatten(self, whole: Tensor) -> Tensor:
        """Flattens a value for each token into the operator's order: all of rank 0's tokens, then rank 1's, ..."""
        if len(self.sizes) < 2 or math.prod(whole.shape[: self.dim]) == 1:
            return whole.reshape(-1)
        return torch.cat([part.reshape(-1) for part in whole.split(list(self.sizes), self.dim)])

    def _unflatten(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `_flatten`, for a row of values for each token. `shape` is that of the tokens."""
        if len(self.sizes) < 2 or math.prod(shape[: self.dim]) == 1:
            return rows.view(*shape, rows.shape[-1])
        shapes = [[*shape[: self.dim], size, *shape[self.dim + 1 :]] for size in self.sizes]
        parts = rows.split([math.prod(each) for each in shapes])
        return torch.cat([p.view(*each, rows.shape[-1]) for p, each in zip(parts, shapes, strict=True)], self.dim)

    def _factors(self, targets: Tensor, options: Options, scale: float | Tensor) -> Tensor:
        """For each token, the factors by which its three differentiable statistics add up to its loss."""
        counted = torch.where(targets != options.ignore_index, self.x.new_ones((), dtype=self.wide) * scale, 0)
        smoothing = options.label_smoothing
        return torch.stack([counted * (smoothing - 1), counted * -smoothing, torch.zeros_like(counted)], -1)

    def _arguments(self, target: Tensor, options: Options) -> tuple[HeadSchedule, Tensor]:
        each = math.prod([size for dim, size in enumerate(self.x.shape[:-1]) if dim != self.dim])
        sizes, transform = [size * each for size in self.sizes], (options.logit_scale, options.softcap or 0.0)
        plan = HeadSchedule(self.group, sizes, *transform, options.chunk_tokens or 0)
        return plan, self._flatten(target).long() - self.first_class

    def _operands(self) -> list[Any]:
        return [self.x.flatten(0, -2), *operands([self.weight, self.bias])]


class GridHead(SplitHead):
    """A `SplitHead` on a grid.

    On 2D, 2.5D and 3D, the weight is first redistributed so that each rank has whole rows of it. One axis then splits
    the classes, and the other axes, `others`, split the tokens. For few tokens all axes split the classes, which moves
    less data."""

    def __init__(self, scheme: Scheme, x: Tensor, shape: Sequence[int], held: Sharding, weight: Any, bias: Any) -> None:
        """`x` is this rank's block, in the sharding `held`, of an input of whole shape `shape`. The caller has checked
        it. `weight` and `bias` are sharded as a column-wise linear's are."""
        comm, topology, classes = scheme.comm, scheme.comm.topology, weight.shape[0]
        by_class, dim = scheme.inner.features, min(1, len(shape) - 2)
        if math.prod(shape[:-1]) * topology.size(*by_class) < classes:
            by_class = topology.names
        self.comm, self.others = comm, tuple([axis for axis in topology.names if axis not in by_class])
        batch = tuple([axis for axis in scheme.outer.batch if axis in self.others and dim])
        rest = tuple([axis for axis in self.others if axis not in batch])
        # How the other axes split the input among the groups of ranks that share out the classes.
        self.cuts: Cuts = (*(batch, rest)[1 - dim :], *unsplit(len(shape) - 1 - dim))

        sizes: list[int] = []
        if not (scheme.takes_whole and not any(held)):
            wanted = tuple([cut + by_class if index == dim else cut for index, cut in enumerate(self.cuts)])
            x = x if held == wanted else comm.redistribute(x, shape, held, wanted)
            along = Topology(by_class, tuple([topology.size(axis) for axis in by_class]))
            length = comm.extent(rest, shape[dim])
            sizes = [along.extent(by_class, length, rank) for rank in range(topology.size(*by_class))]
        if scheme.column_weight != (by_class, ()) or self.others:
            stored = scheme.column_weight
            weight, bias = self._moved(weight, stored, (by_class, ())), self._moved(bias, stored[:1], (by_class,))
        group = "" if not by_class else comm.axis_names[by_class[0]] if self.others else comm.name
        super().__init__(x, weight, bias, comm.span(by_class, classes)[0], group, dim, sizes)

    def _moved(self, parameter: Any, old: Sharding, new: Sharding) -> Any:
        if parameter is None:
            return None
        local = checks.autocast(parameter.to_local())
        return self.comm.redistribute(local, parameter.shape, old, new, diverges=self.others)

    def _own(self, target: Tensor) -> Tensor:
        for dim, cut in enumerate(self.cuts[:-1]):
            target = target.narrow(dim, *self.comm.span(cut, target.shape[dim])) if cut else target
        return target

    def statistics(self, target: Tensor, options: Options, detailed: bool = True) -> Tensor:
        rows = super().statistics(self._own(target), options, detailed)
        if not self.others:
            return rows
        return self.comm.redistribute(rows, [*target.shape, rows.shape[-1]], self.cuts, unsplit(rows.dim()))

    def total(self, target: Tensor, options: Options, scale: float | Tensor) -> Tensor:
        total = super().total(self._own(target), options, scale)
        return self.comm.all_reduce(total, self.others) if self.others else total
