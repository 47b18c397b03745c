"""Sums the gradients of a model's replicated parameters in a few all-reduces, and not in one for each parameter.

The first such parameter that a forward pass uses makes one autograd node for a whole bucket of them, so that node runs
after the last of their gradients. FSDP reads a unit's gradients as soon as the unit's inputs have theirs, so no bucket
spans two units. Torch calls a parameter's hooks even if the node gives it no gradient, so a bucket takes only the
parameters that the previous pass used.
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

_LARGEST = 1 << 18  # elements of a parameter that joins a bucket. A larger gradient would only be held for longer
# Modules that run whole, such as a vision tower, have hundreds of larger gradients. Those share buckets of about this
# many elements, at which an all-reduce's fixed cost no longer matters.
_BUCKET = 1 << 25


def fsdp_unit() -> Any:
    """The class of the modules that `fully_shard` was called on, for `isinstance`. Importing it would be slow."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())


class Buckets:
    """Says which of a model's modules may share a bucket. `members` has each module whose own parameters are
    replicated, with the axes over which their gradients are summed."""

    def __init__(self, model: nn.Module, members: Mapping[nn.Module, Axes]) -> None:
        self.model, self.members, self.modules = model, members, list(model.modules())
        self.classes: tuple[type, ...] = ()  # of `modules`, when `units` was made
        self.units: dict[nn.Module, list[nn.Module]] = {}  # for each member, all the members of its FSDP unit
        self.expected: set[nn.Module] = set()  # the members that the previous pass with gradients used

    def reset(self, members: Mapping[nn.Module, Axes]) -> None:
        """Call this after modules were added to the model or removed from it."""
        self.members, self.modules, self.classes, self.units = members, list(self.model.modules()), (), {}
        self.expected = self.expected.intersection(members)

    def open(self, comm: Communicator) -> OpenBuckets:
        if self.classes != (classes := tuple(map(type, self.modules))):  # fully_shard changes a module's class
            self.classes, self.units = classes, {}
            self._group(self.model, [])
        return OpenBuckets(self, comm)

    def _group(self, module: nn.Module, unit: list[nn.Module]) -> None:
        unit = [] if isinstance(module, fsdp_unit()) else unit
        if module in self.members and module not in self.units:
            self.units[module] = unit
            unit.append(module)
        for child in module.children():
            self._group(child, unit)


class OpenBuckets:
    """The buckets of one forward pass."""

    def __init__(self, buckets: Buckets, comm: Communicator) -> None:
        self.buckets, self.comm, self.unfilled = buckets, comm, dict(buckets.units)
        # By a parameter's id: the parameter, which keeps that id in use, its local tensor, and the axes of its sum.
        self.views: dict[int, tuple[Tensor, Tensor, Axes]] = {}
        self.used: set[nn.Module] = set()

    def find(self, owner: nn.Module, parameters: Sequence[Tensor | None], axes: Axes) -> list[Any] | None:
        """The local tensors of these parameters of `owner`, or None unless all are in a bucket for these axes."""
        if owner not in self.buckets.units or not torch.is_grad_enabled() or _compat.in_selective_checkpoint():
            return None
        self.used.add(owner)
        if owner in self.unfilled:
            self._fill(self.unfilled[owner])
        found = []
        for parameter in parameters:
            entry = (None, None, axes) if parameter is None else self.views.get(id(parameter))
            if entry is None or entry[2] != axes:
                return None
            found.append(entry[1])
        return found

    def close(self) -> None:
        if torch.is_grad_enabled():
            self.buckets.expected = self.used

    def _fill(self, unit: Sequence[nn.Module]) -> None:
        kinds: dict[tuple[Axes, torch.dtype], dict[int, Tensor]] = {}
        for module in unit:
            del self.unfilled[module]
            axes = self.buckets.members[module]
            for p in _compat.parameter_table(module).values() if module in self.buckets.expected else ():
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
