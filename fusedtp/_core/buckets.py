"""Sums the gradients of a model's copied parameters in a few all-reduces, not in one each.

The first of them that a forward pass uses makes one autograd node for all, so that node runs after the last of their
gradients. FSDP reads a unit's gradients as soon as its inputs have theirs, so no bucket spans two units.
Torch calls a parameter's hooks even if that node gives it nothing, so a bucket takes only what the last pass used.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.communicator import ALIKE, Communicator
from fusedtp._core.sharding import Axes

_LARGEST = 1 << 18  # elements. A larger gradient would only be held for longer
# Modules that run whole, such as a vision tower, have hundreds of larger gradients. Those share buckets of about this
# many elements, at which an all-reduce's fixed cost no longer matters.
_BUCKET = 1 << 25


def fsdp_unit() -> Any:
    """The class of the modules that `fully_shard` was called on, for `isinstance`. Importing it would be slow."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())


class Buckets:
    """`members` has each module whose own parameters are copies, with the axes over which to sum."""

    def __init__(self, model: nn.Module, members: Mapping[nn.Module, Axes]) -> None:
        self.model, self.members = model, members
        self.modules, self.classes = list(model.modules()), ()  # type: list[nn.Module], tuple[type, ...]
        self.units: dict[nn.Module, list[nn.Module]] = {}
        self.views: dict[int, tuple[Tensor, Tensor, Axes]] = {}
        self.used: set[nn.Module] = set()
        self.expected: set[nn.Module] = set()

    def open(self, comm: Communicator) -> None:
        if self.classes != (classes := tuple(map(type, self.modules))):  # fully_shard changes a module's class
            self.classes, self.units = classes, {}
            self._group(self.model, [], fsdp_unit())
        self.comm, self.outer, self.waiting, comm.buckets = comm, comm.buckets, dict(self.units), self

    def close(self) -> None:
        self.comm.buckets, self.views = self.outer, {}
        del self.comm, self.outer
        if torch.is_grad_enabled():
            self.expected, self.used = self.used, set()

    def _group(self, module: nn.Module, unit: list[nn.Module], boundary: Any) -> None:
        unit = [] if isinstance(module, boundary) else unit
        if module in self.members and module not in self.units:
            self.units[module] = unit
            unit.append(module)
        for child in module.children():
            self._group(child, unit, boundary)

    def find(self, owner: nn.Module | None, parameters: Sequence[Any], axes: Axes) -> list[Any] | None:
        if owner not in self.units or not torch.is_grad_enabled() or _compat.in_selective_checkpoint():
            return None
        self.used.add(owner)
        if owner in self.waiting:
            self._fill(self.units[owner])
        found = [self.views.get(id(p), (p, None, None)) if p is not None else (p, p, axes) for p in parameters]
        return [view for _, view, _ in found] if all([each == axes for _, _, each in found]) else None

    def _fill(self, unit: Sequence[nn.Module]) -> None:
        kinds: dict[tuple[Axes, torch.dtype], dict[int, Tensor]] = {}
        for module in unit:
            del self.waiting[module]
            for p in _compat.parameter_table(module).values() if module in self.expected else ():
                axes = self.members[module]
                if isinstance(p, DTensor) and p.requires_grad and p.numel() <= (_BUCKET if axes == ALIKE else _LARGEST):
                    kinds.setdefault((axes, p.dtype), {})[id(p)] = p
        for (axes, _), parameters in kinds.items():
            for bucket in _in_buckets(parameters.values()):
                views = self.comm.replicated(bucket, axes)
                self.views |= {id(p): (p, view, axes) for p, view in zip(bucket, views, strict=True)}


def _in_buckets(parameters: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    buckets: dict[int, list[Tensor]] = {}
    start = 0
    for parameter in parameters:
        buckets.setdefault(start // _BUCKET, []).append(parameter)
        start += parameter.numel()
    return buckets.values()
