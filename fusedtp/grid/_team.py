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
from fusedtp.grid._blocks import Axes, Dealt, Lattice, Sharding, Span, chunk_sizes
from fusedtp.ops._autograd import Leg, SummaPlan, joined

_cached_route = functools.lru_cache(maxsize=1024)(Lattice.route)
_BROADCAST_BYTES = 64 << 20  # what a rank holds of a parameter besides its own block


def _broadcast(dense: Tensor, group: dist.ProcessGroup) -> None:
    if dense.numel() and group.size() > 1:
        dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=0)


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

    def route(self, x: Tensor, shape: Sequence[int], source: Sharding, target: Sharding, partial: Axes = ()) -> Tensor:
        """Not differentiable. See `Lattice.route`."""
        if len(partial) == 1 and source == target and all([isinstance(cut, tuple) for cut in source]):
            return self.total(x, partial)
        plan = Lattice.route if torch.compiler.is_compiling() else _cached_route
        r = plan(self.lattice, self.rank, tuple(shape), source, target, partial)
        return ops.route.default(x, self.name, r.shape, r.sends, r.receives, r.summed, r.pair_numel)

    def from_rank_0(self, dense: Tensor, sharding: Sequence[Axes], device: torch.device) -> Tensor:
        """This rank's block of rank 0's tensor. The others' give the shape alone.

        Set-up broadcasts, since sends would open NCCL connections, which keep gigabytes, for this one use."""
        dense, local = dense.detach(), self.lattice.local_shape(tuple(sharding), dense.shape, self.rank)
        if dense.dim() == 0:
            return self.from_rank_0(dense[None], [()], device)[0].clone()
        (first, count), *others = [self.span(axes, size) for axes, size in zip(sharding, dense.shape, strict=True)]
        shard, start = dense.new_empty(local, device=device), 0
        for rows in dense.split(max(_BROADCAST_BYTES * len(dense) // max(dense.nbytes, 1), 1)):
            block = rows.new_empty(rows.shape, device=device)
            _broadcast(block.copy_(rows) if self.rank == 0 else block, self.group)
            low, high = max(start, first), min(start + len(rows), first + count)
            if low < high:
                columns = [slice(at, at + length) for at, length in others]
                shard[low - first : high - first] = block[low - start : high - start, *columns]
            start += len(rows)
        return shard

    def equalize(self, shard: Tensor, sharding: Sequence[Axes]) -> None:
        """Overwrites each copy of a block with the first."""
        dense = shard.contiguous()
        for axis in self.lattice.names:
            if not any([axis in axes for axes in sharding]):
                _broadcast(dense, self.axis_groups[axis])
        shard.copy_(dense)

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
