"""FUSEDTP_DEBUG=1: ranks compare digests of what must be equal between them, which is batches and copies."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp._core.headers import agree, name_ranks
from fusedtp._core.sharding import Axes

if TYPE_CHECKING:
    from fusedtp._core.schemes import Scheme

DIGESTS_A_HEADER = 32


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
