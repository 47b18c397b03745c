"""Replicates the parameters that no plan entry converted, as DTensors on the grid's mesh.

One plain Parameter among DTensors would make torch's clipping and foreach optimizers raise. A module's own code expects
plain tensors, so during its forward the local tensor *shadows* the parameter: it is set as an instance attribute of the
same name.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import partial
from fusedtp._core.communicator import ALIKE
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Axes, Span
from fusedtp.derive.shares import own_part


class Part(NamedTuple):
    spans: tuple[Span, ...] = ()  # the rows of a replicated parameter that this rank uses; empty for all
    # The sharding of a parameter that is not replicated after all, and that its module's wrapper handles.
    stored: Any = None


@dataclasses.dataclass(unsafe_hash=True)
class ReplicatedParameter:
    owner: nn.Module
    attribute: str
    name: str
    axes: Axes | None  # those that split the activations which it meets; None if the autograd graph must tell
    caller: nn.Module  # the module whose forward reads it
    part: Part
    assumed: bool = dataclasses.field(compare=False)  # it is taken to meet whole tensors only because nothing used it
    met_shards: bool = dataclasses.field(default=False, compare=False)  # a hook has then used it on shards after all

    def local(self, scheme: Scheme, parameter: Tensor) -> Tensor:
        if self.assumed and scheme.current.is_split:
            self.met_shards = True
        if self.axes is None or self.met_shards:
            return partial.source(scheme.comm, self.name, parameter)
        # Another module's hook would call it on whole tensors.
        axes = self.axes if scheme.current.in_hook in (None, self.caller) else ()
        value = scheme.replicated(self.owner, [parameter], axes or ALIKE)[0]
        return own_part(self.owner, value, self.part.spans) if self.part.spans else value


def find(
    model: nn.Module,
    stated: Mapping[nn.Module, Axes],
    replaced: Container[nn.Module],
    parts: Mapping[tuple[nn.Module, str], Part],
    axes: Axes | None,
) -> list[ReplicatedParameter]:
    """The model's parameters that no layer of ours takes over. `stated` has the axes from the plan's `Copied` entries,
    which hold for a module and its children, and `axes` are the default."""
    found: dict[tuple[nn.Module, str, nn.Module], ReplicatedParameter] = {}

    def visit(module: nn.Module, path: str, caller: nn.Module, axes: Axes | None, assumed: bool) -> None:
        axes, assumed = stated.get(module, axes), assumed and module not in stated
        # Containers are never called, and neither is the output projection inside torch's attention.
        if not (isinstance(module, nn.ParameterList | nn.ParameterDict) or isinstance(caller, nn.MultiheadAttention)):
            caller = module
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(parameter, DTensor) or module in replaced:
                continue
            part = parts.get((module, name), Part())
            item = ReplicatedParameter(module, name, path + name, axes, caller, part, assumed)
            item = found.setdefault((module, name, caller), item)
            if item.axes != axes:
                raise ValueError(f"parallelize: expected one layout for {path + name!r}, under each of its names")
        for name, child in module.named_children():
            visit(child, f"{path}{name}.", caller, axes, assumed)

    visit(model, "", model, axes, axes == ())
    return list(found.values())


def with_readers(
    items: list[ReplicatedParameter], readers: Iterable[tuple[nn.Module, nn.Module]]
) -> list[ReplicatedParameter]:
    """Adds an item for each module that reads another module's parameter. `readers` has pairs of owner and reader, in
    any order. A reader gets its parameters in the model's order, because that must be the order of their gradients'
    all-reduces on every rank."""
    by_owner: dict[nn.Module, list[nn.Module]] = {}
    for owner, reader in readers:
        by_owner.setdefault(owner, []).append(reader)
    more = [dataclasses.replace(item, caller=reader) for item in items for reader in by_owner.get(item.owner, ())]
    return list(dict.fromkeys(items + more))


def shadow(scheme: Scheme, model: nn.Module, items: Sequence[ReplicatedParameter]) -> None:
    """Has each module see local tensors in place of the replicated parameters that it reads. Unless a trial has
    verified the model, any code may read any of them, also while it is recomputed."""
    by_caller: dict[nn.Module, list[ReplicatedParameter]] = {}
    for item in items:
        if not item.part.stored:
            by_caller.setdefault(item.caller, []).append(item)
    if not scheme.trusted:
        by_caller[model] = list(items)
    # Transformers recomputes a layer by its `forward`, without the hooks that shadow the layer's own parameters.
    unhooked = [i for i in items if not scheme.trusted or (not i.part.stored and list(i.caller.children()))]
    for item in unhooked:
        table = _Recomputing(earlier := _compat.parameter_table(item.owner))
        table.scheme, table.replicated = scheme, getattr(earlier, "replicated", {}) | {item.attribute: item}
        _compat.parameter_table(item.owner, table)
    running: list[list[Any]] = []
    for caller, read in by_caller.items():
        _Shadow(scheme, caller, read, running)


class _Shadow:
    def __init__(
        self, scheme: Scheme, module: nn.Module, items: Sequence[ReplicatedParameter], running: list[Any]
    ) -> None:
        # `running` is a stack of the running calls, with the attributes that each has covered.
        self.scheme, self.items, self.running = scheme, items, running
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, always_call=True)

    def enter(self, module: nn.Module, args: Any) -> None:
        self.running.append((self, [item.owner.__dict__.get(item.attribute) for item in self.items]))
        for item in self.items:
            if isinstance(parameter := _compat.parameter_table(item.owner).get(item.attribute), DTensor):
                item.owner.__dict__[item.attribute] = item.local(self.scheme, parameter)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self.running or self.running[-1][0] is not self:  # an earlier hook has raised
            return
        for item, value in zip(self.items, self.running.pop()[1], strict=True):
            if value is None:
                item.owner.__dict__.pop(item.attribute, None)
            else:
                item.owner.__dict__[item.attribute] = value
        if not (self.scheme.trusted or torch.compiler.is_compiling()) and torch.is_grad_enabled():
            last = not self.running and not _compat.in_backward()
            # A module may also keep a result, such as an auxiliary loss, in an attribute.
            owners = module.modules() if last else [module]
            kept = [value for m in owners for name, value in vars(m).items() if name not in _compat.MODULE_STATE]
            partial.returned(self.scheme.comm, _compat.tensors_in([output, kept]), last=last)


class _Recomputing(dict[str, Any]):
    """A module's table of parameters that returns local tensors during recomputation. A checkpointed function may read
    a parameter in backward, when no hook has shadowed it."""

    scheme: Scheme
    replicated: dict[str, ReplicatedParameter]

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if torch.compiler.is_compiling() or not _compat.recomputing():
            return value
        ours = isinstance(value, DTensor) and name in self.replicated
        return self.replicated[name].local(self.scheme, value) if ours else value
