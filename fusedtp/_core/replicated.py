"""Compares the parameters and buffers of which several ranks hold a copy."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.comparisons import Subject, comparable
from fusedtp._core.headers import agree
from fusedtp._core.sharding import Axes

if TYPE_CHECKING:
    from fusedtp._core.schemes import Scheme

COPIES = Subject(
    "equal copies of each replicated parameter and buffer",
    "Change them on all ranks alike. After adding a module, call tp.parallelize(model, grid, plan={}) to give it rank "
    "0's values.",
)


def split_axes(scheme: Scheme, tensor: Tensor) -> Axes | None:
    """The axes of the grid that split the tensor. None if no two of the grid's ranks hold the same block."""
    if not isinstance(tensor, DTensor):
        return ()
    mesh, ours = tensor.device_mesh, scheme.mesh
    # A model may hold layers of several grids, and fully_shard puts its own axes in front of the grid's.
    if not (mesh == ours or (mesh.ndim > ours.ndim and mesh.shape[-ours.ndim :] == ours.shape)):
        return None
    pairs = zip(reversed(scheme.mesh_axes), reversed(tensor.placements), strict=False)
    split = tuple(axis for axis, placement in pairs if not placement.is_replicate())
    return split if len(split) < len(scheme.mesh_axes) else None


def compare(scheme: Scheme, op: str, tensors: Mapping[str, Tensor]) -> None:
    split = {name: axes for name, tensor in tensors.items() if (axes := split_axes(scheme, tensor)) is not None}
    blocks = dict(zip(split, _compat.unwrap([tensors[name] for name in split])[0], strict=True))
    kinds = [(name, tensors[name].shape, block.dtype) for name, block in blocks.items() if comparable(block)]
    digest = zlib.crc32(repr(kinds).encode())
    agree(scheme.comm.group, op, lambda: ({"the names and shapes of its parameters and buffers": digest}, []))
    scheme.comparisons.compare(op, COPIES, blocks, split)


def debugging() -> bool:
    value = os.environ.get("FUSEDTP_DEBUG") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"Grid: expected FUSEDTP_DEBUG to be 0 or 1, got {value!r}")
    return value == "1"


def compare_before_call(layer: Any, args: Any) -> None:
    """With FUSEDTP_DEBUG=1, this pre-hook compares a layer's parameters, also outside a parallelized model."""
    if layer.scheme.comparisons.possible():
        compare(layer.scheme, type(layer).__name__, dict(layer.named_parameters()))
