"""Every private name of torch that we use. Each is in torch 2.11 to 2.16, unless its comment says otherwise.

csrc/call_key.cpp and csrc/dtensors.cpp also read a few private attributes of modules, DTensors and meshes.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._C._distributed_c10d import _register_process_group, _resolve_process_group
from torch._library.utils import lookup_op
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.modules import module as _modules
from torch.utils._pytree import keystr, tree_leaves, tree_map_only, tree_map_with_path

# Tensors and autograd

assert_async = torch._assert_async
disable_compiler = torch._disable_dynamo  # unlike torch.compiler.disable, it imports nothing until it is called
no_dispatch_modes = torch._C._DisableTorchDispatch
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast  # on every kind of device, and cheaper than torch.autocast
no_subclass_overrides = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_storage: Any = Tensor._make_wrapper_subclass
cast_operator = torch.ops.aten._to_copy.default


def aten_operators() -> list[Any]:
    return [lookup_op(name) for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator writes to."""
    given = dict(zip([each.name for each in op._schema.arguments], args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in op._schema.arguments if each.is_write])


def sequence_number(node: Any) -> int:
    """When an autograd node was made. Backward runs later nodes first."""
    return node._sequence_nr()


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], values: Any) -> Any:
    return tree_map_only(Tensor, function, values) if tensors_in(values) else values


def map_named_tensors(function: Callable[[str, Tensor], Any], values: Any) -> Any:
    """Calls `function(name, tensor)` on each tensor. Its name is its path in the containers, such as `[0]['mask']`."""
    if not tensors_in(values):
        return values
    return tree_map_with_path(lambda path, x: function(keystr(path), x) if isinstance(x, Tensor) else x, values)


def versions(tensors: Sequence[Tensor]) -> list[int] | None:
    """How often each tensor has been written to. None if one was made in inference mode, which keeps no count."""
    return None if any(map(Tensor.is_inference, tensors)) else list(map(operator.attrgetter("_version"), tensors))


def graph_break(reason: str) -> None:
    """Ends the graph that torch.compile is tracing. With `fullgraph=True` it raises, and shows the reason."""
    torch._dynamo.graph_break(msg=reason)


def at_trace_time(function: Any) -> Any:
    """Does what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True
    return function


def infers_pipeline_shapes() -> bool:
    """Whether torch's pipelining is running a stage on uninitialised inputs, to learn the shapes of its outputs."""
    frame = inspect.currentframe() if "torch.distributed.pipelining" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name in ("_shape_inference", "_forward_metadata_inference"):  # it depends on the version
            return True
        frame = frame.f_back
    return False


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def orders_backward() -> bool:
    """Whether a backward pass is running its nodes by their sequence numbers, as compiled autograd does not."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return in_backward() and not (compiler and compiler.in_compiled_autograd_region)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` when the running backward pass ends, unless an exception ends it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def frees_whole_graph() -> bool:
    """Whether the running backward pass visits every node that its outputs lead to, and frees what they saved."""
    return torch.autograd._is_checkpoint_valid() and not torch._C._autograd._get_current_graph_task_keep_graph()


def gradient_readers() -> list[str]:
    """The names of the autograd nodes that read the parameters' gradients so far, with no edge to say so. They are the
    node at the start of an FSDP unit, and that of a reentrant checkpoint, which may contain such a unit."""
    functions = [torch.utils.checkpoint.CheckpointFunction]
    if "torch.distributed.fsdp" in sys.modules:
        groups = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
        functions.append(groups.RegisterPostBackwardFunction)
    return [function._backward_cls.__name__ for function in functions]  # type: ignore[attr-defined]


def recomputing() -> bool:
    """Whether backward is running forward code again, for a checkpoint. Hooks and backward formulas run without
    gradients. So does a Function's forward, but only there is forward-mode differentiation off too."""
    return in_backward() and (torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled())


def in_selective_checkpoint() -> bool:
    """Whether a selective checkpoint is running. Its recomputation must repeat every operator of the forward pass."""
    modes = torch._C._len_torch_dispatch_stack()
    return bool(modes) and torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def saving_modes() -> tuple[Any, ...]:
    """A value that is different inside a checkpoint, reentrant or not, than outside it."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_reentrant_checkpoint(node: Any) -> bool:
    return issubclass(getattr(node, "_forward_cls", object), torch.utils.checkpoint.CheckpointFunction)


def wrap_recomputation(node: Any, wrapper: Callable[..., Any]) -> None:
    """Makes this reentrant checkpoint's node recompute by calling `wrapper(function, *inputs)`."""
    function = node.run_function
    node.run_function = lambda *inputs: wrapper(function, *inputs)


def gradient_hooks(tensor: Tensor) -> tuple[Any, Any]:
    """The tables of `register_hook` and of `register_post_accumulate_grad_hook`. Either may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


# DTensor. Its own `to_local` and `from_local` take longer than a small matmul, so these avoid them.


def unwrap(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The local tensors of DTensors, outside the autograd graph, and their specs for `wrap`. Any other value is
    returned as it is, with None for its spec."""
    tensors, specs = list(values), [None] * len(values)
    for index, value in enumerate(values):
        if type(value) is DTensor:
            tensors[index], specs[index] = value._local_tensor, value._spec  # type: ignore[call-overload]
    return tensors, specs


def wrap(grads: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """Turns the gradients of the local tensors from `unwrap` into gradients of the DTensors."""
    results = list(grads)
    for index, spec in enumerate(specs):
        if spec is not None and (grad := grads[index]) is not None:
            if grad.dtype != spec.tensor_meta.dtype:
                grad = grad.to(spec.tensor_meta.dtype)
            results[index] = DTensor.__new__(DTensor, grad.contiguous(), spec, requires_grad=False)
    return results


def dtensor(kind: Any, local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> Any:
    """Wraps `local` in an instance of `kind`, a subclass of DTensor, outside the autograd graph."""
    strides = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, local.dtype))
    return DTensor.__new__(kind, local, spec, requires_grad=False)


def local_of(tensor: DTensor) -> Tensor:
    return tensor._local_tensor


def set_local(tensor: DTensor, local: Tensor) -> None:
    tensor._local_tensor = local


def replicates_implicitly() -> bool:
    return DTensor._op_dispatcher._allow_implicit_replication


def offsets_of(tensor: DTensor) -> Sequence[int]:
    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


# Modules

WRAPPED_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")  # what a wrapper adds to the names below it
COMPILED_PREFIX = "_orig_mod."
MODULE_STATE = frozenset(vars(nn.Module())) | {"_compiled_call_impl", "_call_impl"}


def hook_state(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold the module's hooks, of every kind."""
    return {name: value for name, value in vars(module).items() if name in MODULE_STATE and "hook" in name}


def call_hooks(module: nn.Module) -> list[Any]:
    """The hooks that would see the module's inputs, its outputs or their gradients, global hooks included."""
    return [hook for table in (*_hook_tables(module), *_GLOBAL_HOOKS) if table for hook in table.values()]


HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
tables = operator.attrgetter(*MEMBER_TABLES)  # returns a module's dicts of parameters, buffers and children
_hook_tables = operator.attrgetter(*HOOK_TABLES)
_GLOBAL_HOOKS = [getattr(_modules, f"_global_{a}_{b}hooks") for a in ("forward", "backward") for b in ("pre_", "")]


def global_hook_ids() -> list[int]:
    return list(itertools.chain(*_GLOBAL_HOOKS))


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Makes a call of the module go to `wrapper`, outside all its hooks. The wrapper calls `call_with_hooks`."""
    vars(module)["_call_impl"] = wrapper


def call_with_hooks(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)


def wrapped_hook(hook: Any) -> Any:
    """The function inside the wrapper that torch puts around some hooks. None for any other hook."""
    return hook.hook if isinstance(hook, _modules._WrappedHook) else None


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def output_hooks(module: nn.Module) -> list[Any]:
    """The module's own hooks that would see its output or the output's gradient, except those of fully_shard."""
    tables = module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    hooks = [hook for table in tables for hook in table.values()]
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")]


def is_compiled(module: nn.Module) -> bool:
    """Whether its `compile()` was called, or it is the wrapper that torch.compile returns."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def share_buffers(source: nn.Module, target: nn.Module) -> None:
    target._buffers = source._buffers


def parameter_table(module: nn.Module, replacement: Any = None) -> Any:
    """The dict in which attribute access finds the module's parameters. It is first set to `replacement`, if given."""
    if replacement is not None:
        module._parameters = replacement
    return module._parameters


def fully_shard_options(unit: Any) -> dict[str, Any] | None:
    """The mesh and the policies that `fully_shard` was given for this unit. None if the unit has no parameters."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # older versions have one group at most
    if (group := state._fsdp_param_group if groups is None else next(iter(groups), None)) is None:
        return None
    return {"mesh": group.mesh_info.mesh, "mp_policy": group.mp_policy, "offload_policy": group.offload_policy}


def start_fully_shard(root: Any) -> None:
    """Does now what `fully_shard` does at the first forward pass. That includes fixing the dtypes of the gradients."""
    root._get_fsdp_state()._lazy_init()


# torchao's optimizers with quantized moments, as of torchao 0.18


def quantizes_moments(optimizer: Any) -> bool:
    return isinstance(optimizer, getattr(sys.modules.get("torchao.optim.adam"), "_AdamBase", ()))


def new_moment(optimizer: Any, parameter: Tensor, signed: bool) -> Tensor:
    """Zeros in the form in which the optimizer would keep a moment of this parameter."""
    with torch.no_grad():
        return optimizer._new_buffer(parameter, signed)


def quantized_like(optimizer: Any, block: Tensor, signed: bool, block_size: int) -> Tensor:
    return optimizer._subclass_zeros(block, signed, block_size)


# Process groups and meshes

resolve_group: Callable[[Any], dist.ProcessGroup] = _resolve_process_group
default_store = dist.distributed_c10d._get_default_store
backend_of: Callable[[dist.ProcessGroup, torch.device], Any] = dist.ProcessGroup._get_backend
root_of = DeviceMesh._get_root_mesh
unflatten = DeviceMesh._unflatten


def devices_of(group: dist.ProcessGroup) -> list[torch.device]:
    return group._device_types


def is_live(group: dist.ProcessGroup | None) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    return backend_of(group, group._device_types[0]).options._timeout


def set_timeout(options: Any, timeout: timedelta | None) -> None:
    options._timeout = timeout


def gloo_group(name: Any, store: dist.Store, backend: Any) -> dist.ProcessGroup:
    """A group that the operators can find by name, made without the rest of the job."""
    group, gloo = dist.ProcessGroup(store, backend.rank(), backend.size()), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), gloo, backend)
    group._set_default_backend(gloo)
    group._set_group_name(name)
    _register_process_group(name, group)
    return group


def unflatten_onto(
    mesh: DeviceMesh, sizes: tuple[int, ...], names: tuple[str, ...], groups: Sequence[dist.ProcessGroup]
) -> DeviceMesh:
    """Unflattens a mesh of one dimension, with these groups in place of the new ones that `unflatten` makes."""
    bare, root = copy.copy(mesh), root_of(mesh)
    bare._root_mesh = root
    del bare._dim_group_names
    result = bare._unflatten(0, sizes, names)
    result._dim_group_names = [group.group_name for group in groups]
    getattr(root, "_pg_registry", {}).update({group.group_name: group for group in groups})  # not in every version
    return result


def forget_groups(mesh: DeviceMesh) -> None:
    getattr(mesh, "_pg_registry", {}).clear()  # not in every version


def forget_meshes() -> None:
    """Clears DTensor's caches, which answer with any equal mesh that they have seen. One cache is this thread's."""
    importlib.import_module("torch.distributed.tensor.debug")._clear_sharding_prop_cache()
