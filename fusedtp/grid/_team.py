"""The ranks of a grid at work: differentiable moves between shardings, and sums of copied parameters."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from fusedtp._native import ops
from fusedtp.grid._blocks import Axes, Dealt, Lattice, Sharding, Span, axes_of, chunk_sizes
from fusedtp.ops._autograd import Leg, SummaPlan, joined

_cached_route = functools.lru_cache(maxsize=1024)(Lattice.route)


class Team:
    """`group` holds all the ranks of `lattice`, in its order. `axis_groups` has this rank's line along each axis."""

    def __init__(self, lattice: Lattice, group: dist.ProcessGroup, axis_groups: dict[str, dist.ProcessGroup]) -> None:
        self.lattice, self.group, self.rank = lattice, group, group.rank()
        self.axis_groups = axis_groups
        self.labels_graph = False  # see _provenance.py
        self.name: str = group.group_name if group.size() > 1 else ""
        self._axis_names: dict[str, str] = {axis: line.group_name for axis, line in axis_groups.items()}

    def axis_name(self, axis: str) -> str:
        return self._axis_names.get(axis, "")

    def leg(self, axis: str, dim: int, size: int) -> Leg:
        """`size` in chunks along `axis`."""
        parts = self.lattice.size(axis)
        return Leg(self.axis_name(axis), dim, chunk_sizes(size, parts)) if parts > 1 else Leg()

    def summa_plan(
        self, form: int, stepped: int, whole: Sequence[int], pieces: int | None, *, weight: bool
    ) -> SummaPlan:
        """`stepped` is the dimension that the panels step through, and `whole` is one layer's (m, k, n)."""
        q = self.lattice.size("col")
        groups = [self.axis_name("col"), self.axis_name("row"), self.axis_name("depth") if weight else "", self.name]
        scale = [(size + q - 1) // q for size in whole]
        return SummaPlan(groups, form, chunk_sizes(stepped, q), weight, -1 if pieces is None else pieces, scale)

    def sum(self, x: Tensor, axes: Axes) -> Tensor:
        """`total`, for a result that all ranks use alike."""
        return _Sum.apply(x, self, axes)

    def place(self, axis: str) -> int:
        return self.lattice.place(self.rank, axis)

    def span(self, cut: Axes, size: int) -> Span:
        return self.lattice.spans(cut, size, self.rank)[0]

    def extent(self, cut: Axes | Dealt, size: int) -> int:
        return self.lattice.extent(cut, size, self.rank)

    def route(
        self,
        x: Tensor,
        shape: Sequence[int],
        source: Sharding,
        target: Sharding,
        partial: Axes = (),
        first_copy: bool = False,
    ) -> Tensor:
        """Not differentiable. See `Lattice.route`. `first_copy` is for set-up, so it leaves no buffers behind."""
        if len(partial) == 1 and source == target and all([isinstance(cut, tuple) for cut in source]):
            return self.total(x, partial)
        if first_copy and x.is_cuda:
            x, first_copy = self._broadcast(x, shape, source), False
        plan = Lattice.route if torch.compiler.is_compiling() else _cached_route
        r = plan(self.lattice, self.rank, tuple(shape), source, target, partial, first_copy)
        return ops.route.default(x, self.name, r.shape, r.sends, r.receives, r.summed, r.pair_numel, first_copy)

    def _broadcast(self, x: Tensor, shape: Sequence[int], sharding: Sharding) -> Tensor:
        """The copy at place 0. Sends would open NCCL connections, which keep gigabytes, for this one use."""
        local = self.lattice.local_shape(sharding, shape, self.rank)
        x = x.detach().clone(memory_format=torch.contiguous_format) if list(x.shape) == local else x.new_empty(local)
        for axis in self.lattice.names:
            if x.numel() and not any([axis in axes_of(cut) for cut in sharding]):
                dist.broadcast(x.view(-1).view(torch.uint8), group=self.axis_groups[axis], group_src=0)
        return x

    def move(
        self,
        x: Tensor,
        shape: Sequence[int],
        source: Sharding,
        target: Sharding,
        *,
        partial: Axes = (),
        diverges: Axes = (),
    ) -> Tensor:
        """Re-shards a tensor of whole shape `shape`, adding up its terms over the `partial` axes.

        Copies of the result are taken to be used alike, so each has the whole gradient. Along the
        `diverges` axes they are used differently, and backward adds their gradients.
        """
        return _Move.apply(x, self, list(shape), source, target, partial, diverges)

    def total(self, x: Tensor, axes: Axes) -> Tensor:
        """Not differentiable. The sum over `axes` of tensors that have one shape along them."""
        if not axes:
            return x.clone(memory_format=torch.contiguous_format)
        dtype = x.dtype
        if len(axes) > 1 and x.is_floating_point():
            x = x.to(torch.promote_types(dtype, torch.float32))  # so that half types are rounded once
        for axis in axes:
            x = ops.all_reduce.default(x, self.axis_name(axis))
        return x.to(dtype)

    def copied(self, tensors: Sequence[Tensor | None], axes: Axes) -> list[Any]:
        """The same tensors, for uses that differ along `axes`. Backward sums all their gradients together."""
        live = [t for t in tensors if t is not None and t.requires_grad]
        if not axes or not live or not torch.is_grad_enabled():
            return list(tensors)
        outputs = list(_Copied.apply(self, axes, *live))
        return [outputs.pop(0) if t is not None and t.requires_grad else t for t in tensors]

    def for_foreign_code(self, parameter: DTensor, axes: Axes) -> Tensor:
        """`copied`, for code that is not ours. Its gradients may be views of one another, which a DTensor would
        hide from autograd, and clipping would then scale twice. So this makes a new one even with no axes."""
        tensor = parameter.to_local()
        return _Copied.apply(self, axes, tensor)[0] if tensor.requires_grad else tensor


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, team: Team, axes: Axes) -> Tensor:
        return team.total(value, axes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        team: Team,
        shape: list[int],
        source: Sharding,
        target: Sharding,
        partial: Axes,
        diverges: Axes,
    ) -> Tensor:
        ctx.team, ctx.back = team, (shape, target, source, diverges)
        return team.route(x, shape, source, target, partial)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.team.route(grad, *ctx.back), None, None, None, None, None, None


class _Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, team: Team, axes: Axes, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.team, ctx.axes = team, axes
        return tuple([tensor.view_as(tensor) for tensor in tensors])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.team.total(joined([grad.reshape(-1) for grad in grads]), ctx.axes)
        parts = total.split([grad.numel() for grad in grads])
        return None, None, *[part.view(grad.shape).to(grad.dtype) for part, grad in zip(parts, grads, strict=True)]
