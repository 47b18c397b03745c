"""Handlers for the operators on which DTensor's own rule is wrong, missing or slow for our parameters.

They extend DTensor's table of operator handlers, the one global of a library that this package changes, and they leave
tensors on other meshes to torch. A handler gets the operator, its arguments, and `by_torch`, a function that runs the
call by torch's own rule.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from fusedtp import _compat
from fusedtp.native import C

aten = torch.ops.aten
_table: Any = DTensor._op_dispatcher._custom_op_handlers
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]

_axes: set[tuple[str | None, tuple[int, ...]]] = set()  # the name and the ranks of each dimension of our meshes
_group_names: set[str] = set()  # the names of those dimensions' process groups


class _Thread(threading.local):
    declined: Any = None  # the operator that this thread has passed on to torch: see `_Entry`


_thread = _Thread()


def install(mesh: DeviceMesh) -> None:
    """Makes the handlers serve `mesh`. The first call adds them to DTensor's table, so importing changes nothing."""
    if not _axes:
        for op in _HANDLERS:
            _Entry(op)
        # To learn that `detach` keeps a placement, torch 2.14 prices every placement on the mesh, once for each shape.
        # That takes seconds for a model on three axes. Ours is native, and knows our meshes by their groups' names.
        entry = _Entry(aten.detach.default)
        by_torch = _compat.disable_compiler(entry.earlier or entry.decline)
        _table[entry] = functools.partial(C.detach_dtensor, _group_names, by_torch)
    _axes.update(_axes_of(mesh))
    _group_names.update(mesh._dim_group_names)


def rewrapped(tensor: Any, kind: Any = DTensor) -> Any:
    """A new DTensor of class `kind` around the same local tensor, outside the autograd graph."""
    return DTensor.__new__(kind, tensor._local_tensor, tensor._spec, requires_grad=False)


def _axes_of(mesh: DeviceMesh) -> Iterator[tuple[str | None, tuple[int, ...]]]:
    for dim, name in enumerate(mesh.mesh_dim_names or [None] * mesh.ndim):
        yield name, tuple(dist.get_process_group_ranks(mesh.get_group(dim)))


def _is_ours(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor whose mesh shares a dimension with one of ours, as the larger mesh of `fully_shard`
    does. The mesh's identity would not tell, since DTensor's caches give a result any equal mesh they have seen."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh.get_coordinate() is None:
        return False
    return not _axes.isdisjoint(_axes_of(tensor.device_mesh))


def _is_eager(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor around a plain tensor, which it is not while torch.compile traces."""
    return isinstance(tensor, DTensor) and type(tensor._local_tensor) is Tensor


def _unscale(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Shares GradScaler's overflow flag over the whole mesh. torch reduces it by the first gradient's placements, so
    the ranks would disagree if that gradient is replicated, as LoRA's first one is."""
    grads, found, *others = args
    by_mesh = {grad.device_mesh: grad for grad in grads if isinstance(grad, DTensor)}
    if not any(map(_is_ours, by_mesh.values())):
        return by_torch()
    op(_compat.unwrap(grads)[0], found, *others, **kwargs)
    for mesh in by_mesh:
        flag = found.to(mesh.device_type)  # fully_shard may keep the gradients on the host
        for group in mesh.get_all_groups():
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)
        found.copy_(flag)


def _item(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Refuses `item()` of a split or partial DTensor, which would return this rank's part alone. Combining the parts
    here would hang a program in which only rank 0 logs the value."""
    x = args[0]
    pairs = zip(x.placements, x.device_mesh.shape, strict=True)
    if any([size > 1 and not placement.is_replicate() for placement, size in pairs]) and _is_ours(x):
        raise ValueError(
            "item, float or bool: expected a value that is the same on all ranks, got a DTensor with placements "
            f"{x.placements}, of which this rank has only its own shard's part. Call .full_tensor() on it first, on "
            "every rank."
        )
    return by_torch()


def _reduce(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Returns a differentiable reduction of a parameter, such as its sum or its norm, as a `_Penalty`."""
    x, result = args[0], by_torch()
    if type(result) is not DTensor or not _is_eager(x):
        return result
    if x.requires_grad and torch.is_grad_enabled():
        return rewrapped(result, _Penalty) if _is_ours(x) else result
    if op is aten.linalg_vector_norm.default and _is_partial(x) and _is_partial(result) and _is_ours(x):
        # A norm of partial norms is the total gradient norm of `clip_grad_norm_`. For the infinity norm torch would
        # leave it partial, and each rank would then show a different value.
        return _replicated(result)
    return result


def _distance(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Makes `mse_loss`, the losses like it and their gradients divide by the whole tensor's size for a mean. torch's
    rule divides by the shard's size."""
    mean, total = 1, 2  # ATen's codes for the reductions
    at = [each.name for each in op._schema.arguments].index("reduction")
    x = args[at - 2]
    if (args[at] if len(args) > at else mean) == mean and _is_ours(x):
        summed = [*args[:at], total, *args[at + 1 :]]
        return _reduce(op, [x], kwargs, lambda: _Entry.decline(op, summed, kwargs) / x.numel())
    return _reduce(op, [x], kwargs, by_torch)


def _is_partial(x: DTensor) -> bool:
    return any([placement.is_partial() for placement in x.placements])


def _replicated(x: DTensor) -> DTensor:
    return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)


class _Penalty(DTensor):
    """A differentiable function of parameters, such as an L2 penalty. It is gathered into a plain tensor when an
    operator combines it with one, as in `loss + penalty`.

    By torch's rule that sum would be a DTensor, and the plain loss would get a DTensor as its gradient."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = args, kwargs or {}
        with _compat.no_subclass_overrides():
            # A plain tensor counts as the mesh None. Penalties on two meshes are gathered too: after a forward pass,
            # the outermost unit of fully_shard keeps its parameters on the grid's mesh, and the other units do not.
            meshes = {getattr(x, "device_mesh", None) for x in _compat.tensors_in(call)}
            if len(meshes) > 1 and function not in _AUTOGRAD_CALLS:
                call = _compat.map_tensors(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, call)
            result = function(*call[0], **call[1])
            if type(result) is DTensor and result.grad_fn:
                result.__class__ = cls
        return result


_AUTOGRAD_CALLS = torch.autograd.backward, torch.autograd.grad, Tensor.backward  # these need the tensors themselves


def _view(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Returns a slice along a split dimension as a `_Gathered`. torch makes it a view of a gathered copy, so a write to
    it would not reach the parameter."""
    (x, *others), result = args, by_torch()
    first = result[0] if isinstance(result, list | tuple) else result
    if not _is_eager(x) or _is_alias(x._local_tensor, first._local_tensor) or not _is_ours(x):
        return result
    # torch 2.11 never calls a DTensor subclass's `__torch_dispatch__`, and the alias is then a plain DTensor. In that
    # case every view and every write gets a handler that calls it.
    if type(aten.alias.default(_Gathered.mark(first, x, op))) is not _Gathered:
        for each in [op for op in _compat.aten_operators() if op.is_view or op._schema.is_mutable]:
            if each not in _HANDLERS:
                _Entry(each)
            _HANDLERS[each] = functools.partial(_gathered_or, _HANDLERS.get(each))
    return _Gathered.mark(result, rewrapped(x), lambda whole: op(whole, *others, **kwargs))


class _Gathered(DTensor):
    """A gathered copy that behaves as the view `replay(source)`: a write to it also reaches `source`."""

    source: DTensor
    replay: Callable[[DTensor], DTensor]

    @classmethod
    def mark(cls, result: Any, source: DTensor, view: Callable[[DTensor], Any]) -> Any:
        if isinstance(result, list | tuple):
            return [cls.mark(each, source, lambda x, i=i: view(x)[i]) for i, each in enumerate(result)]  # type: ignore[misc]
        marked = rewrapped(result, cls)
        marked.source, marked.replay = source, view
        return marked

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def run(replace: Callable[[Any], Any]) -> Any:
            call = _compat.map_tensors(lambda x: replace(x) if type(x) is cls else x, (args, kwargs))
            return op(*call[0], **call[1])

        if op.is_view:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # `to` arrives so in inference mode
                return result
            replay, others = args[0].replay, args[1:]
            return cls.mark(run(rewrapped), args[0].source, lambda whole: op(replay(whole), *others, **kwargs))
        if torch.Tag.inplace_view in op.tags:
            raise TypeError(f"{op}: expected a slice along a split dimension to keep its shape. Use a clone() of it.")
        schema = op._schema.arguments
        values = dict(zip([each.name for each in schema], args, strict=False)) | kwargs
        outputs = [values.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        written = {id(x): x for x in _compat.tensors_in(outputs) if type(x) is cls}
        # The source may have changed since it was gathered, so the write goes to a view of a fresh copy.
        views = {key: x.replay(_replicated(x.source)) for key, x in written.items()}
        result = run(lambda x: views[id(x)] if id(x) in views else rewrapped(x))
        for key, x in written.items():
            whole = _replicated(x.source)  # gathered again, since a foreach operator may write to one source twice
            x.replay(whole).copy_(views[key])
            x.source.copy_(whole)
            rewrapped(x).copy_(views[key])
        return _compat.map_tensors(lambda y: next((written[key] for key in views if views[key] is y), y), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return rewrapped(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rewrapped(self).__reduce_ex__(protocol)


def _gathered_or(other: Any, op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    if _Gathered in map(type, _compat.tensors_in((args, kwargs))):
        return _Gathered.__torch_dispatch__(op, (), args, kwargs)
    return other(op, args, kwargs, by_torch) if other else by_torch()


def _fill(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Fills a DTensor with a tensor's value, as `table.data[:2] = 0` does. torch has no rule for that."""
    x, value = args
    if not _is_ours(x) or _is_partial(x):
        return by_torch()
    op(x._local_tensor, value.full_tensor() if isinstance(value, DTensor) else value)
    return x


_DISTANCES = [aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss]
_DISTANCES += [aten.mse_loss_backward, aten.smooth_l1_loss_backward, aten.huber_loss_backward]
_HANDLERS = {
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten._local_scalar_dense.default: _item,
    aten.fill_.Tensor: _fill,
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim], _reduce),
    **dict.fromkeys([aten.linalg_vector_norm.default, aten.max.default, aten.dot.default], _reduce),
    **dict.fromkeys([each.default for each in _DISTANCES], _distance),
    **dict.fromkeys([aten.slice.Tensor, aten.select.int, aten.diagonal.default], _view),
    **dict.fromkeys([aten.split.Tensor, aten.split_with_sizes.default], _view),
}


class _Entry:
    """Enters itself in DTensor's table, as both an operator's key and the handler under that key. `earlier` is the
    handler that torch had for the operator, if any.

    The table gives a handler no way to pass a call on to torch. So `decline` calls the operator again, and meanwhile
    the key stops comparing equal to the operator, on this thread alone."""

    def __init__(self, op: Any) -> None:
        self.op, self.earlier = op, _table.pop(op, None)
        _table[self] = self

    def __hash__(self) -> int:
        return hash(self.op)

    def __eq__(self, other: object) -> bool:
        return other is self.op and _thread.declined is not other

    @_compat.disable_compiler  # or torch.compile would trace the handler when it runs after a graph break
    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        return _HANDLERS[op](op, args, kwargs, functools.partial(self.earlier or self.decline, op, args, kwargs))

    @staticmethod
    def decline(op: Any, args: Any, kwargs: Any) -> Any:
        outer, _thread.declined = _thread.declined, op
        try:
            return op(*args, **kwargs)
        finally:
            _thread.declined = outer
