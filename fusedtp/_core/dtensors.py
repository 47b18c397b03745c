"""Makes our parameters, which are DTensors, and has them saved, copied and changed as dense parameters are.

A DTensor is a wrapper without values around this rank's local tensor. Some of torch acts on the wrapper alone, so this
file keeps the two consistent. dtensor_handlers.py corrects the operators on these DTensors.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusedtp import _compat
from fusedtp._core import dtensor_handlers, state_dicts

# The storage and the shape that each parameter's wrapper should have, by the id of the parameter's local tensor.
_wrappers: dict[int, tuple[torch.UntypedStorage, torch.Size]] = {}
# Parameters of one shape, dtype and sharding share a spec. DTensor's caches then match them without a call to Python.
_specs: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_register_step_hook_once = functools.cache(register_optimizer_step_post_hook)


def parameter(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], trains: bool
) -> nn.Parameter:
    """A parameter of whole shape `shape`, of which this rank holds the shard `local`."""
    _register_step_hook_once(_count_step)
    dtensor_handlers.install(mesh)
    dense = torch.empty(tuple(shape), device="meta")
    value = DTensor.from_local(local, mesh, placements, shape=dense.shape, stride=dense.stride())
    value._spec = _specs.setdefault((id(mesh), *placements, dense.shape, local.dtype), value._spec)
    result = nn.Parameter(value, trains)
    _adopt(result)
    return result


def watch(model: nn.Module) -> None:
    """Makes a model refuse `p.data = other`, a file of another rank's shards, and DistributedDataParallel, and makes
    `copy.deepcopy` treat it as a dense model.

    This adds nothing to a forward pass. It may be called twice, and before a layer has made its parameters."""

    def visit(module: nn.Module) -> bool:
        owned = _dtensors(module._parameters.values())
        if owned or module is model:
            _ParameterGuard.install(module)
        if found := any([*map(visit, module.children()), owned, module is model]):
            state_dicts.watch(module, outermost=module is model)
        return found

    visit(model)
    vars(model)["_ddp_params_and_buffers_to_ignore"] = _NoDistributedDataParallel()


def check(op: str, parameters: Iterable[Tensor | None]) -> None:
    """Raises if a parameter was assigned with `p.data = other`, and undoes the assignment. On a DTensor it replaces
    the wrapper's storage, and silently keeps the old values."""
    if torch.compiler.is_compiling():
        return
    assigned = []
    for tensor in _dtensors(parameters):
        recorded = _wrappers.get(id(tensor._local_tensor))
        if recorded == (tensor.untyped_storage(), tensor.shape):
            continue
        if recorded or (tensor.dtype, tensor.shape) != (tensor._local_tensor.dtype, tensor._spec.shape):
            tensor.data = dtensor_handlers.rewrapped(tensor)
            assigned.append(list(tensor.shape))
        _adopt(tensor)
    if assigned:
        raise ValueError(
            f"{op}: expected parameters to be changed in place, got {len(assigned)} assigned with `p.data = other`, "
            f"the first of shape {assigned[0]}. A DTensor ignores that, so they keep their earlier "
            "values. Use `p.data.copy_(other)` for new values, and `module.to(dtype)` for another dtype."
        )


def _dtensors(values: Iterable[Tensor | None]) -> list[DTensor]:
    return [value for value in values if type(value) is DTensor]


def _adopt(tensor: Any) -> None:
    """Records a parameter's wrapper for `check`, and gives its local tensor the wrapper's version counter.

    An optimizer's step raises the wrapper's version, but our layers save the local tensor for backward. With one
    counter for both, autograd notices a step between forward and backward."""
    if type(tensor._local_tensor) is Tensor and not (tensor.is_inference() or tensor._local_tensor.is_inference()):
        with torch.inference_mode(False), _compat.no_dispatch_modes():
            local = tensor.detach()  # without dispatch, this is a plain tensor that shares the counter
            local.data = tensor._local_tensor
        tensor._local_tensor = local
    key = id(tensor._local_tensor)
    _wrappers[key] = tensor.untyped_storage(), tensor.shape
    weakref.finalize(tensor._local_tensor, _wrappers.pop, key, None)


def _count_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Raises our parameters' versions after an optimizer's step, which the foreach and fused operators may not do."""
    for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
        changed = [p for p in _dtensors(group["params"]) if id(p._local_tensor) in _wrappers and p.grad is not None]
        torch.autograd.graph.increment_version(changed)


class _ParameterGuard:
    """Runs `check` on a module's own parameters whenever the module is saved, loaded, moved or copied.

    The guard is set as the module's `_apply`, which `to` and `to_empty` call. It is the module's first attribute, so
    that `copy.deepcopy` reaches it before the parameters."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = weakref.ref(module)  # a cycle would keep a dropped layer's memory until the next collection

    @classmethod
    def install(cls, module: nn.Module) -> None:
        others = {name: value for name, value in vars(module).items() if name != "_apply"}
        vars(module).clear()
        vars(module).update(_apply=cls(module), **others)
        if _check_own not in module._state_dict_pre_hooks.values():
            module.register_state_dict_pre_hook(_check_own)
            module.register_load_state_dict_post_hook(_check_own)  # `assign=True` brings new parameters to record

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        _check_own(module := self.module())
        result = type(module)._apply(module, *args, **kwargs)
        _check_own(module)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _ParameterGuard, (self.module(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> _ParameterGuard:
        """Copies the parameters without their gradients, as `nn.Parameter` does. DTensor would copy them too."""
        for tensor in _dtensors(self.module()._parameters.values()):
            if id(tensor) not in memo:
                _check_own(self.module())
                memo[id(tensor)] = twin = nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
                vars(twin).update(copy.deepcopy(vars(tensor), memo))
                _adopt(twin)
        return _ParameterGuard(copy.deepcopy(self.module(), memo))


def _check_own(module: nn.Module, *_: Any) -> None:
    check(type(module).__name__, module._parameters.values())


class _NoDistributedDataParallel:
    """Is set as the list of names that DistributedDataParallel should ignore, and raises when that list is read."""

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "DistributedDataParallel: expected plain parameters, got a fusedtp model, whose parameters are DTensors. "
            "Use torch.distributed.fsdp.fully_shard(model, mesh=mesh['dp']) for data parallelism."
        )
