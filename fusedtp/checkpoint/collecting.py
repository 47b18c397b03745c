"""Brings a DTensor's whole value into the host memory of the job's rank 0, one piece at a time.

An all-gather would need room for the whole tensor on every device, and twice that if it is not split by rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp.checkpoint.model_state import own_block

PIECE_BYTES = 16 << 20  # a piece is a run of whole rows, so it is larger if one row is


def _row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.element_size()


def _rows_of_a_piece(tensor: Tensor) -> int:
    return max(1, min(len(tensor), PIECE_BYTES // max(1, _row_bytes(tensor))))


def _route(tensor: DTensor) -> list[tuple[dist.ProcessGroup, int]] | None:
    """Returns the group and the receiver of each step that this rank takes part in, or None if it is not needed.

    A piece travels along one split axis of the mesh after the other, each time to the rank with rank 0's coordinate."""
    mesh, own = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if own is None or not (first := (mesh.mesh == 0).nonzero().tolist()):
        return None
    split = [axis for axis, each in enumerate(tensor.placements) if not each.is_replicate() and mesh.size(axis) > 1]
    apart = [axis for axis in range(mesh.ndim) if own[axis] != first[0][axis]]
    if not set(apart) <= set(split):
        return None
    return [
        (mesh.get_group(axis), int(mesh.mesh[(*first[0][: axis + 1], *own[axis + 1 :])]))
        for axis in split
        if not apart or axis <= apart[0]
    ]


class Collector:
    """Allocates the one buffer that `tensors` will pass through, so that no rank can fail between two collectives."""

    def __init__(self, tensors: Sequence[DTensor]) -> None:
        self.tensors, self.routes = tensors, list(map(_route, tensors))
        sizes: dict[torch.device, int] = {}
        for tensor, route in zip(tensors, self.routes, strict=True):
            if route:
                sizes[tensor.device] = max(sizes.get(tensor.device, 0), _rows_of_a_piece(tensor) * _row_bytes(tensor))
        self.buffers = {device: torch.empty(size, dtype=torch.uint8, device=device) for device, size in sizes.items()}

    @torch.no_grad()
    def collect(self, number: int, whole: Tensor | None = None) -> None:
        """Every rank calls this for `tensors[number]`. Rank 0 passes the tensor to fill."""
        tensor, route = self.tensors[number], self.routes[number]
        if not tensor.numel():
            return
        if not route:  # rank 0 has all of it, and any other rank is not needed
            if whole is not None:
                whole.copy_(tensor.to_local())
            return
        block, (rows, *others) = own_block(tensor)
        for start in range(0, len(tensor), step := _rows_of_a_piece(tensor)):
            stop = min(start + step, len(tensor))
            raw = self.buffers[tensor.device][: (stop - start) * _row_bytes(tensor)].zero_()
            piece = raw.view(tensor.dtype).view(stop - start, *tensor.shape[1:])
            low, high = max(start, rows.start), min(stop, rows.stop)
            if low < high and block.numel():
                piece[(slice(low - start, high - start), *others)] = block[low - rows.start : high - rows.start]
            for group, target in route:  # each byte is zero on all ranks but one, so its sum keeps every bit
                dist.reduce(raw, target, group=group)
            if whole is not None:
                whole[start:stop] = piece
