"""The DTensors that are our parameters, and what makes them behave as dense parameters do where DTensor would not.

A DTensor is a wrapper without values around this rank's local tensor. The first half of this file keeps the two in
step. The second half extends DTensor's table of operator handlers, for the meshes of our parameters alone.
"""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusedtp import _compat
from fusedtp._core import state_dicts

aten = torch.ops.aten
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def parameter(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], trains: bool
) -> nn.Parameter:
    _take_over(mesh)
    dense = torch.empty(tuple(shape), device="meta")
    result = nn.Parameter(DTensor.from_local(local, mesh, placements, shape=dense.shape, stride=dense.stride()), trains)
    _adopt(result)
    return result


def watch(model: nn.Module) -> None:
    """Guards a model against `p.data = other`, files of other ranks' shards and DDP, and has it copied as a dense
    model is. It adds nothing to a forward pass, and may be called again, or before a layer has made its parameters."""

    def visit(module: nn.Module) -> bool:
        owned = _dtensors(module._parameters.values())
        if owned or module is model:
            _Owner.install(module)
        if found := any([*map(visit, module.children()), owned, module is model]):
            state_dicts.watch(module, outermost=module is model)
        return found

    visit(model)
    vars(model)["_ddp_params_and_buffers_to_ignore"] = _NoDistributedDataParallel()


def check(op: str, parameters: Iterable[Any]) -> None:
    """Refuses `p.data = other`, which replaces the wrapper's storage and leaves the values as they were."""
    if torch.compiler.is_compiling():
        return
    assigned = []
    for tensor in _dtensors(parameters):
        before, now = _wrappers.get(id(tensor._local_tensor)), _describe(tensor)
        if before == now:
            continue
        if before or (tensor.dtype, tensor.shape) != (tensor._local_tensor.dtype, tensor._spec.shape):
            tensor.data = _rewrapped(tensor)
            assigned.append(list(tensor.shape))
        _adopt(tensor)
    if assigned:
        raise ValueError(
            f"{op}: expected parameters to be changed in place, got {len(assigned)} assigned with `p.data = other`, "
            f"the first of shape {assigned[0]}. A DTensor ignores that, so they keep their earlier "
            "values. Use `p.data.copy_(other)` for new values, and `module.to(dtype)` for another dtype."
        )


# The wrapper and its local tensor

_wrappers: dict[int, tuple[Any, torch.Size]] = {}  # a parameter's storage and shape, by the id of its local tensor


def _dtensors(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) is DTensor]


def _describe(tensor: Tensor) -> tuple[Any, torch.Size]:
    return tensor.untyped_storage(), tensor.shape


def _rewrapped(tensor: Any, kind: Any = DTensor) -> Any:
    """A new wrapper around the same local tensor, outside the autograd graph."""
    return DTensor.__new__(kind, tensor._local_tensor, tensor._spec, requires_grad=False)


def _adopt(tensor: Any) -> None:
    """Records a parameter's wrapper for `check`, and gives its local tensor the wrapper's version counter.

    An optimizer's step counts on the wrapper, and our layers save the local tensor for backward. With one counter for
    both, autograd notices a step between forward and backward."""
    if type(tensor._local_tensor) is Tensor and not (tensor.is_inference() or tensor._local_tensor.is_inference()):
        with torch.inference_mode(False), _compat.no_dispatch_modes():
            local = tensor.detach()  # a plain tensor, which shares the counter
            local.data = tensor._local_tensor
        tensor._local_tensor = local
    key = id(tensor._local_tensor)
    _wrappers[key] = _describe(tensor)
    weakref.finalize(tensor._local_tensor, _wrappers.pop, key, None)


def _count_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """The foreach and fused operators may change a DTensor without counting it."""
    for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
        changed = [p for p in _dtensors(group["params"]) if id(p._local_tensor) in _wrappers and p.grad is not None]
        torch.autograd.graph.increment_version(changed)


class _Owner:
    """Follows a module's own parameters through the methods that read or replace them.

    It stands in for the module's `_apply`, which serves `to` and `to_empty`. It is the module's first attribute, so
    `copy.deepcopy` reaches it before the parameters."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = weakref.ref(module)  # no cycle, so that a layer is freed at once

    @classmethod
    def install(cls, module: nn.Module) -> None:
        others = {name: value for name, value in vars(module).items() if name != "_apply"}
        vars(module).clear()
        vars(module).update(_apply=cls(module), **others)
        if _check_own not in module._state_dict_pre_hooks.values():
            module.register_state_dict_pre_hook(_check_own)
            module.register_load_state_dict_post_hook(_check_own)  # `assign=True` brings new parameters

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        _check_own(module := self.module())
        result = type(module)._apply(module, *args, **kwargs)
        _check_own(module)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, (self.module(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Owner:
        """Copies the parameters without their gradients, as `nn.Parameter` does and DTensor does not."""
        for tensor in _dtensors(self.module()._parameters.values()):
            if id(tensor) not in memo:
                _check_own(self.module())
                memo[id(tensor)] = twin = nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
                vars(twin).update(copy.deepcopy(vars(tensor), memo))
                _adopt(twin)
        return _Owner(copy.deepcopy(self.module(), memo))


def _check_own(module: nn.Module, *_: Any) -> None:
    check(type(module).__name__, module._parameters.values())


class _NoDistributedDataParallel:
    """Stands where DDP looks for the names that it should ignore, and raises when they are read."""

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "DistributedDataParallel: expected plain parameters, got a fusedtp model, whose parameters are DTensors. "
            "Use torch.distributed.fsdp.fully_shard(model, mesh=mesh['dp']) for data parallelism."
        )


# Operator handlers. Each gets the operator, its arguments, and a function that runs it by torch's own rule.

_axes: set[tuple[str | None, tuple[int, ...]]] = set()  # the name and the ranks of each dimension of our meshes
_thread = threading.local()


def _axes_of(mesh: DeviceMesh) -> Iterator[tuple[str | None, tuple[int, ...]]]:
    for dim, name in enumerate(mesh.mesh_dim_names or [None] * mesh.ndim):
        yield name, tuple(dist.get_process_group_ranks(mesh.get_group(dim)))


def _is_ours(tensor: Any) -> bool:
    """By one dimension, since `fully_shard` puts ours inside a larger mesh. Not by the mesh's identity, since
    DTensor's caches answer with any equal mesh."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh.get_coordinate() is None:
        return False
    return not _axes.isdisjoint(_axes_of(tensor.device_mesh))


def _is_eager(tensor: Any) -> bool:
    """While torch.compile traces, local tensors are of its own classes."""
    return isinstance(tensor, DTensor) and type(tensor._local_tensor) is Tensor


def _unscale(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Shares GradScaler's flag over the whole mesh. torch goes by the first gradient's placement, so a rank would
    keep its flag to itself if that gradient is replicated, as LoRA's first is."""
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
    """Refuses to read one rank's term of a result. To combine the terms here would hang if rank 0 alone logs it."""
    x = args[0]
    pairs = zip(x.placements, x.device_mesh.shape, strict=True)
    if any([size > 1 and not place.is_replicate() for place, size in pairs]) and _is_ours(x):
        raise ValueError(
            "item, float or bool: expected a value that is the same on all ranks, got a DTensor with placements "
            f"{x.placements}, of which this rank has only its own shard's part. Call .full_tensor() on it first, on "
            "every rank."
        )
    return by_torch()


def _reduce(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Marks a differentiable sum, mean or norm of a parameter as a `_Penalty`."""
    x, result = args[0], by_torch()
    if type(result) is not DTensor or not _is_eager(x):
        return result
    if x.requires_grad and torch.is_grad_enabled():
        return _rewrapped(result, _Penalty) if _is_ours(x) else result
    if op is aten.linalg_vector_norm.default and _is_partial(x) and _is_partial(result) and _is_ours(x):
        return _replicated(result)  # the total of `clip_grad_norm_`, which torch completes for all but the inf norm
    return result


def _distance(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Takes the mean of `mse_loss` and its kin, and of their gradients, over the whole tensor. torch's is a shard's."""
    at, mean, total = [each.name for each in op._schema.arguments].index("reduction"), 1, 2
    x = args[at - 2]
    if (args[at] if len(args) > at else mean) == mean and _is_ours(x):
        summed = [*args[:at], total, *args[at + 1 :]]
        return _reduce(op, [x], kwargs, lambda: _Entry.decline(op, summed, kwargs) / x.numel())
    return _reduce(op, [x], kwargs, by_torch)


def _is_partial(x: DTensor) -> bool:
    return any([place.is_partial() for place in x.placements])


def _replicated(x: DTensor) -> DTensor:
    return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)


class _Penalty(DTensor):
    """A differentiable function of parameters, which becomes a plain tensor when it meets one, such as the loss.

    By torch's rule their sum would be a DTensor, and the loss would get a DTensor for its gradient."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = args, kwargs or {}
        with _compat.no_subclass_overrides():
            # Two meshes meet under fully_shard, whose outermost unit stays gathered after a forward pass.
            meshes = {getattr(x, "device_mesh", None) for x in _compat.tensors_in(call)}
            if len(meshes) > 1 and function not in _OF_AUTOGRAD:
                call = _compat.map_tensors(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, call)
            result = function(*call[0], **call[1])
            if type(result) is DTensor and result.grad_fn:
                result.__class__ = cls
        return result


_OF_AUTOGRAD = torch.autograd.backward, torch.autograd.grad, Tensor.backward  # these name tensors, and read none


def _view(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """Along a split dimension, torch's "view" is a view of a gathered copy, and a write to it would be lost."""
    (x, *others), result = args, by_torch()
    first = result[0] if isinstance(result, list | tuple) else result
    if not _is_eager(x) or _is_alias(x._local_tensor, first._local_tensor) or not _is_ours(x):
        return result
    return _Gathered.mark(result, _rewrapped(x), lambda whole: op(whole, *others, **kwargs))


class _Gathered(DTensor):
    """A gathered copy that stands for the view `replay(source)`. A write to it also reaches `source`."""

    source: DTensor
    replay: Callable[[DTensor], DTensor]

    @classmethod
    def mark(cls, result: Any, source: DTensor, view: Callable[[DTensor], Any]) -> Any:
        if isinstance(result, list | tuple):
            return [cls.mark(each, source, lambda x, i=i: view(x)[i]) for i, each in enumerate(result)]  # type: ignore[misc]
        marked = _rewrapped(result, cls)
        marked.source, marked.replay = source, view
        return marked

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def run(replace: Callable[[Any], Any]) -> Any:
            call = _compat.map_tensors(lambda x: replace(x) if type(x) is cls else x, (args, kwargs))
            return op(*call[0], **call[1])

        if op.is_view:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # as `to` is, in inference mode
                return result
            replay, others = args[0].replay, args[1:]
            return cls.mark(run(_rewrapped), args[0].source, lambda whole: op(replay(whole), *others, **kwargs))
        if torch.Tag.inplace_view in op.tags:
            raise TypeError(f"{op}: expected a slice along a split dimension to keep its shape. Use a clone() of it.")
        schema = op._schema.arguments
        values = dict(zip([each.name for each in schema], args, strict=False)) | kwargs
        outputs = [values.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        written = {id(x): x for x in _compat.tensors_in(outputs) if type(x) is cls}
        # The source may have changed since the copy was made, so the write goes to a fresh one.
        views = {key: x.replay(_replicated(x.source)) for key, x in written.items()}
        result = run(lambda x: views[id(x)] if id(x) in views else _rewrapped(x))
        for key, x in written.items():
            whole = _replicated(x.source)  # again, since a foreach operator may write to one source twice
            x.replay(whole).copy_(views[key])
            x.source.copy_(whole)
            _rewrapped(x).copy_(views[key])
        return _compat.map_tensors(lambda y: next((written[key] for key in views if views[key] is y), y), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _rewrapped(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rewrapped(self).__reduce_ex__(protocol)


def _fill(op: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any]) -> Any:
    """`table.data[:2] = 0` comes here, and torch has no rule for it."""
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
    """An operator's key in DTensor's table, and its handler there.

    The table gives a handler no way to decline. So the key stops matching, on this thread alone, while the handler
    calls the operator again."""

    def __init__(self, op: Any, earlier: Any) -> None:
        self.op, self.earlier = op, earlier

    def __hash__(self) -> int:
        return hash(self.op)

    def __eq__(self, other: object) -> bool:
        return other is self.op and getattr(_thread, "declined", None) is not other

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        return _HANDLERS[op](op, args, kwargs, functools.partial(self.earlier or self.decline, op, args, kwargs))

    @staticmethod
    def decline(op: Any, args: Any, kwargs: Any) -> Any:
        outer, _thread.declined = getattr(_thread, "declined", None), op
        try:
            return op(*args, **kwargs)
        finally:
            _thread.declined = outer


def _take_over(mesh: DeviceMesh) -> None:
    """Nothing is registered with torch before the first parameter is made."""
    table: Any = DTensor._op_dispatcher._custom_op_handlers
    if not _axes:
        register_optimizer_step_post_hook(_count_step)
        for op in _HANDLERS:
            entry = _Entry(op, table.pop(op, None))
            table[entry] = entry
    _axes.update(_axes_of(mesh))
