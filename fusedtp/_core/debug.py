"""Ranks compare digests of what must be equal between them: batches now and then, and with FUSEDTP_DEBUG=1 every batch
and every copy."""

from __future__ import annotations

import collections
import hashlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import partial, random
from fusedtp._core.headers import agree, name_ranks
from fusedtp._core.sharding import Axes

if TYPE_CHECKING:
    from fusedtp._core.schemes import Scheme

DIGESTS_A_HEADER = 32
FIRST_CHECKS, CHECK_EVERY = 3, 1000  # calls. A digest waits for the device


def wanted() -> bool:
    value = os.environ.get("FUSEDTP_DEBUG") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"Grid: expected FUSEDTP_DEBUG to be 0 or 1, got {value!r}")
    return value == "1"


def _digest(tensor: Tensor) -> int:
    if tensor.is_meta:
        return 0
    data = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return int.from_bytes(hashlib.sha256(data.view(-1).view(torch.uint8).numpy().data).digest()[:5])


def _differing(scheme: Scheme, op: str, tensors: Mapping[str, tuple[Tensor, Axes]]) -> str | None:
    """Each tensor comes with the axes that split it. Describes the first whose copies are not bit-equal."""
    topology, names = scheme.comm.topology, list(tensors)
    for start in range(0, len(names), DIGESTS_A_HEADER):
        some = names[start : start + DIGESTS_A_HEADER]
        header = {"the number of tensors": len(names)}, [_digest(tensors[name][0]) for name in some]
        table = agree(scheme.comm.group, op, lambda: header)  # noqa: B023
        for name, digests in zip(some, zip(*table, strict=True), strict=True):
            blocks: dict[tuple[int, ...], dict[int, list[int]]] = {}
            for rank, digest in enumerate(digests):
                place = tuple(topology.place(rank, axis) for axis in tensors[name][1])
                blocks.setdefault(place, {}).setdefault(digest, []).append(rank)
            if camps := next((camps for camps in blocks.values() if len(camps) > 1), None):
                return f"{name} differs between {' and '.join(map(name_ranks, camps.values()))}"
    return None


def check_batch(scheme: Scheme, op: str, named: Mapping[str, Any]) -> None:
    if not scheme.debug or torch.compiler.is_compiling():
        return
    tensors = {name: (value, ()) for name, value in named.items() if isinstance(value, Tensor)}
    if found := _differing(scheme, op, tensors):
        raise ValueError(f"{op}: expected the same batch on every rank of the grid, but {found}")


class BatchCheck:
    """Compares whole inputs on the first calls, and rarely after. Call it once the ranks agree on their shapes."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme, self.calls = scheme, collections.Counter[bool]()  # evaluation has a loader of its own

    def __call__(self, op: str, named: Mapping[str, Any]) -> None:
        scheme = self.scheme
        if torch.compiler.is_compiling() or scheme.debug or not scheme.comm.name:
            return
        if _compat.in_backward() or random.capturing(scheme.device):
            return
        self.calls[torch.is_grad_enabled()] = count = self.calls[torch.is_grad_enabled()] + 1
        if count > FIRST_CHECKS and count % CHECK_EVERY:
            return
        tensors: Any = {name: (value, ()) for name, value in sorted(named.items()) if type(value) is Tensor}
        with _compat.no_dispatch_modes(), torch.no_grad():  # a selective checkpoint would expect this again
            for name, (value, _) in tensors.items() if _differing(scheme, op, tensors) else ():
                found = _differing(scheme, op, {name: tensors[name]})
                # Ranks that compute a whole input may round it differently.
                if found and (not value.is_floating_point() or partial.varying_axes(scheme.comm, value)):
                    self.calls.clear()
                    raise ValueError(
                        f"{op}: expected the same batch on every rank of the grid, but {found}. Seed the ranks' "
                        "loaders alike, and give a DistributedSampler the data-parallel rank alone."
                    )


class WatchCopies:
    """Before each forward of a module, compares the copies of its parameters."""

    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        self.scheme = scheme
        module.register_forward_pre_hook(self)

    def __call__(self, module: nn.Module, args: Any) -> None:
        scheme, op, copied = self.scheme, type(module).__name__, {}
        if not scheme.debug or torch.compiler.is_compiling():
            return
        for name, parameter in module.named_parameters():
            if isinstance(parameter, DTensor) and _lives_on(parameter, scheme):
                # fully_shard puts its own axes in front of the grid's.
                pairs = zip(reversed(scheme.mesh_axes), reversed(parameter.placements), strict=False)
                split = tuple(axis for axis, placement in pairs if not placement.is_replicate())
                if len(split) < len(scheme.mesh_axes):
                    copied[name] = parameter.to_local(), split
        if found := _differing(scheme, op, copied):
            raise ValueError(f"{op}: expected bit-equal copies of each parameter, but {found}")


def _lives_on(parameter: DTensor, scheme: Scheme) -> bool:
    """A model may hold layers of several grids. Each layer watches its own parameters too."""
    mesh = parameter.device_mesh
    return mesh == scheme.mesh or (
        mesh.ndim > scheme.mesh.ndim and mesh.shape[-scheme.mesh.ndim :] == scheme.mesh.shape
    )
