"""The differentiable collectives of a grid's ranks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fusedtp import _compat
from fusedtp._core.autograd import Partition, first_order, joined, operands
from fusedtp._core.claims import claim
from fusedtp._core.sharding import Axes, Cut, Ragged, Sharding, Span, Topology, chunk_sizes
from fusedtp.native import ops

_cached_route = functools.lru_cache(maxsize=1024)(Topology.route)
# In place of axes for `replicated`: every rank uses the tensor in the same way, and all take the mean gradient. Kernels
# with atomics give gradients that differ in their last bits, and an optimizer such as Adam would drive the replicas
# apart. `hf/towers.py` relies on its being the mean.
ALIKE: Axes = ("alike",)
_BROADCAST_BYTES = 64 << 20  # the most that a rank holds of a parameter at set-up, besides its own shard


def _broadcast(dense: Tensor, group: dist.ProcessGroup) -> None:
    if dense.numel() and group.size() > 1:
        with claim(group):
            dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=0)


class Communicator:
    """`group` holds all the ranks of `topology`, in its order. For each axis, `axis_groups` has the group of the ranks
    that differ from this one along that axis alone."""

    alive: ClassVar[weakref.WeakSet[Communicator]] = weakref.WeakSet()

    def __init__(self, topology: Topology, group: dist.ProcessGroup, axis_groups: dict[str, dist.ProcessGroup]) -> None:
        self.topology, self.group, self.rank, self.axis_groups = topology, group, group.rank(), axis_groups
        self.name: str = group.group_name if group.size() > 1 else ""
        self.axis_names: dict[str, str] = {axis: line.group_name for axis, line in axis_groups.items()}
        # These count the tensors that all ranks hold and that code which is not ours may use (see partial.py), the
        # tensors that were split, and the forward passes of parallelized models.
        self.sources = self.splits = self.passes = 0
        self.alive.add(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "cannot pickle a parallelized model or its grid: this rank holds only a part of the weights, and its "
            "connections to the other ranks. Call fusedtp.save(folder, model) on every rank, or pass "
            "fusedtp.full_state_dict(model) to torch.save."
        )

    def coordinate(self, axis: str) -> int:
        return self.topology.coordinate(self.rank, axis)

    def span(self, cut: Axes, size: int) -> Span:
        return self.topology.spans(cut, size, self.rank)[0]

    def extent(self, cut: Cut, size: int) -> int:
        return self.topology.extent(cut, size, self.rank)

    def partition(self, axis: str, dim: int, size: int) -> Partition:
        """Describes a dimension of this size that is split along `axis`, in `torch.chunk`'s sizes."""
        parts = self.topology.size(axis)
        return Partition(self.axis_names[axis], dim, chunk_sizes(size, parts)) if parts > 1 else Partition()

    def all_reduce(self, x: Tensor, axes: Axes) -> Tensor:
        """The sum over `axes`. All ranks must use the result in the same way, since backward passes its gradient on
        unchanged."""
        if x.requires_grad and torch.is_grad_enabled():
            return _AllReduce.apply(x, self, axes)
        if not axes:
            return x.clone(memory_format=torch.contiguous_format)
        dtype = x.dtype
        if len(axes) > 1 and x.is_floating_point():
            x = x.to(torch.promote_types(dtype, torch.float32))  # so that half types are rounded once
        for axis in axes:
            x = ops.all_reduce.default(x, self.axis_names[axis])
        return x.to(dtype)

    def redistribute(
        self, x: Tensor, shape: Sequence[int], old: Sharding, new: Sharding, partial: Axes = (), diverges: Axes = ()
    ) -> Tensor:
        """Moves a tensor of whole shape `shape` from one sharding to another, and sums it over the `partial` axes.

        Ranks that get the same block are taken to use it in the same way, so each has its whole gradient. The ranks
        along the `diverges` axes use it differently, and backward adds their gradients.
        """
        if x.requires_grad and torch.is_grad_enabled():
            return _Redistribute.apply(x, self, list(shape), old, new, partial, diverges)
        if partial and old == new and not any([isinstance(cut, Ragged) for cut in old]):
            return self.all_reduce(x, partial)
        plan = Topology.route if torch.compiler.is_compiling() else _cached_route
        return ops.route.default(x, self.name, *plan(self.topology, self.rank, tuple(shape), old, new, partial))

    def replicated(self, tensors: Sequence[Any], axes: Axes) -> Sequence[Any]:
        """The local tensors of replicated tensors that the ranks along `axes` use differently.

        Backward sums all their gradients in one all-reduce. Each gradient gets memory of its own: a DTensor would hide
        from autograd that two are views of one another, and clipping would then scale them twice."""
        tensors = operands(tensors)
        live = [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []
        outputs = list(_Replicated.apply(self, axes, *live)) if live else []
        idle = _compat.unwrap(tensors)[0]
        return [
            outputs.pop(0) if outputs and t is not None and t.requires_grad else idle[i] for i, t in enumerate(tensors)
        ]

    def from_rank_0(self, dense: Tensor, sharding: Sequence[Axes], device: torch.device) -> Tensor:
        """This rank's block of rank 0's tensor. On the other ranks, `dense` only gives the shape.

        It broadcasts, because a send to each rank would open NCCL connections that keep gigabytes for this one use.
        """
        if dense.dim() == 0:
            return self.from_rank_0(dense.detach()[None], [()], device)[0].clone()
        shard = dense.new_empty(self.topology.local_shape(tuple(sharding), dense.shape, self.rank), device=device)
        step = max(_BROADCAST_BYTES * len(dense) // max(dense.nbytes, 1), 1)
        for index, rows in enumerate(dense.detach().split(step)):
            block = rows.new_empty(rows.shape, device=device)
            _broadcast(block.copy_(rows) if self.rank == 0 else block, self.group)
            self.keep_own(shard, sharding, dense.shape, block, index * step)
        return shard

    def keep_own(self, shard: Tensor, sharding: Sequence[Axes], shape: Sequence[int], rows: Tensor, start: int) -> None:
        """`rows` are the whole tensor's rows from `start` on. Copies those parts of them that belong to this rank into
        `shard`."""
        (first, count), *others = [self.span(axes, size) for axes, size in zip(sharding, shape, strict=True)]
        low, high = max(start, first), min(start + len(rows), first + count)
        if low < high:
            columns = [slice(at, at + length) for at, length in others]
            shard[low - first : high - first] = rows[low - start : high - start, *columns]

    def equalize(self, shard: Tensor, sharding: Sequence[Axes]) -> None:
        """Gives all ranks that hold the same block the values of the first of them."""
        dense = shard.contiguous()
        for axis in self.topology.names:
            if not any([axis in axes for axes in sharding]):
                _broadcast(dense, self.axis_groups[axis])
        shard.copy_(dense)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, axes: Axes) -> Tensor:
        return comm.all_reduce(x.detach(), axes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, shape: list[int], *how: Any) -> Tensor:
        old, new, partial, diverges = how
        ctx.comm, ctx.back = comm, (shape, new, old, diverges)
        return comm.redistribute(x.detach(), shape, old, new, partial)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.comm.redistribute(grad, *ctx.back), None, None, None, None, None, None


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, comm: Communicator, axes: Axes, *parameters: Tensor) -> tuple[Tensor, ...]:
        tensors, ctx.specs = _compat.unwrap(parameters)
        ctx.comm, ctx.axes = comm, axes
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # an unused parameter's gradient stays None
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        flat = [grad.reshape(-1) for grad in grads if grad is not None]
        comm, axes = ctx.comm, ctx.axes
        if axes == ALIKE:
            flat, axes = [each / comm.group.size() for each in flat], comm.topology.names
        parts = list(comm.all_reduce(joined(flat), axes).split([each.shape[0] for each in flat])) if flat else []
        sums = [None if grad is None else parts.pop(0).view(grad.shape).to(grad.dtype) for grad in grads]
        return None, None, *_compat.wrap(sums, ctx.specs)
