"""Puts the parameters that no entry converted on the grid's mesh, as copies.

One plain Parameter among DTensors would make stock clipping and foreach optimizers raise. A module's own
code expects plain tensors, so during its forward the attribute is shadowed by the local tensor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import partial
from fusedtp._core.communicator import ALIKE
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Axes


class Part(NamedTuple):
    rows: tuple[int, ...] = ()  # of a copy: those that this rank uses
    stored: Any = None  # the sharding of one that is no copy. Its module's rule then does the rest


@dataclasses.dataclass(frozen=True)
class ReplicatedParameter:
    owner: nn.Module
    attribute: str
    name: str
    axes: Axes | None  # that split the activations it meets; None if the autograd graph must tell
    caller: nn.Module  # whose forward reads it
    part: Part
    # Only if it is taken to meet whole tensors for want of any use. It then gets an item if a hook uses it on shards.
    misplaced: list[bool] | None = dataclasses.field(compare=False)

    def local(self, scheme: Scheme, parameter: Tensor) -> Tensor:
        if self.misplaced == [] and scheme.current.is_split:
            self.misplaced.append(True)
        if self.axes is None or self.misplaced:
            return partial.source(scheme.comm, self.name, parameter)
        axes = (
            () if scheme.current.in_hook not in (None, self.caller) else self.axes
        )  # a hook calls it on whole tensors
        value, rows = scheme.replicated(self.owner, [parameter], axes or ALIKE)[0], self.part.rows
        if not rows or len(set(rows)) == len(rows):
            return value[rows[0] : rows[-1] + 1] if rows else value
        return torch.stack([value[row] for row in rows])


def find(
    model: nn.Module, stated: Mapping[nn.Module, Axes], replaced: Any, parts: Mapping[Any, Part], axes: Axes | None
) -> list[ReplicatedParameter]:
    """`stated` holds the plan's Copied entries, and `axes` are those of any other module."""
    found: dict[tuple[nn.Module, str, nn.Module], ReplicatedParameter] = {}

    def visit(module: nn.Module, path: str, caller: nn.Module, axes: Axes | None, assumed: bool) -> None:
        axes, assumed = stated.get(module, axes), assumed and module not in stated
        # Containers are never called, and neither is the output projection inside torch's attention.
        if not (isinstance(module, nn.ParameterList | nn.ParameterDict) or isinstance(caller, nn.MultiheadAttention)):
            caller = module
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(parameter, DTensor) or module in replaced:
                continue
            item = ReplicatedParameter(
                module, name, path + name, axes, caller, parts.get((module, name), Part()), [] if assumed else None
            )
            item = found.setdefault((module, name, caller), item)
            if item.axes != axes:
                raise ValueError(f"parallelize: expected one layout for {path + name!r}, under each of its names")
        for name, child in module.named_children():
            visit(child, f"{path}{name}.", caller, axes, assumed)

    visit(model, "", model, axes, axes == ())
    return list(found.values())


def with_readers(
    leftovers: list[ReplicatedParameter], readers: Iterable[tuple[nn.Module, nn.Module]]
) -> list[ReplicatedParameter]:
    """`readers` has pairs of an owner, and another module that reads its parameters, in any order. A reader gets its
    parameters in the model's order, because that is the order of their gradients' all-reduces on every rank."""
    by_owner: dict[nn.Module, list[nn.Module]] = {}
    for owner, reader in readers:
        by_owner.setdefault(owner, []).append(reader)
    more = [dataclasses.replace(item, caller=reader) for item in leftovers for reader in by_owner.get(item.owner, ())]
    return list(dict.fromkeys(leftovers + more))


def shadow(scheme: Scheme, model: nn.Module, leftovers: Sequence[ReplicatedParameter]) -> None:
    """Unless the scheme is trusted, any module may read any of them, and any code may be recomputed."""
    by_caller: dict[nn.Module, list[ReplicatedParameter]] = {}
    for item in leftovers:
        if not item.part.stored:
            by_caller.setdefault(item.caller, []).append(item)
    if not scheme.trusted:
        by_caller[model] = list(leftovers)
        for owner in {item.owner for item in leftovers}:
            table = _Recomputing(_compat.parameter_table(owner))
            table.scheme, table.leftovers = scheme, {item.attribute: item for item in leftovers if item.owner is owner}
            _compat.parameter_table(owner, table)
    running: list[list[Any]] = []
    for caller, items in by_caller.items():
        _Shadow(scheme, caller, items, running)


class _Shadow:
    def __init__(
        self, scheme: Scheme, module: nn.Module, leftovers: Sequence[ReplicatedParameter], running: list[Any]
    ) -> None:
        self.scheme, self.leftovers, self.running = scheme, leftovers, running  # a stack, of what each call has hidden
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, always_call=True)

    def enter(self, module: nn.Module, args: Any) -> None:
        self.running.append((self, [item.owner.__dict__.get(item.attribute) for item in self.leftovers]))
        for item in self.leftovers:
            if isinstance(parameter := _compat.parameter_table(item.owner).get(item.attribute), DTensor):
                item.owner.__dict__[item.attribute] = item.local(self.scheme, parameter)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self.running or self.running[-1][0] is not self:  # an earlier hook has raised
            return
        for item, value in zip(self.leftovers, self.running.pop()[1], strict=True):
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
    """A module's table of parameters. A checkpointed function may read one in backward, when no hook has run."""

    scheme: Scheme
    leftovers: dict[str, ReplicatedParameter]

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if torch.compiler.is_compiling() or not _compat.recomputing():
            return value
        ours = isinstance(value, DTensor) and name in self.leftovers
        return self.leftovers[name].local(self.scheme, value) if ours else value
