"""A grid that exists only on paper. It has layouts but no ranks, which is enough to derive and check a plan."""

from __future__ import annotations

from typing import Any

import torch

from fusedtp._core.schemes import GatherScatter
from fusedtp._core.sharding import Topology
from fusedtp.grid import Grid


class _FirstRank:
    """Takes the place of rank 0's communicator."""

    rank = 0

    def __init__(self, topology: Topology) -> None:
        self.topology, self.name = topology, "paper" if topology.names else ""

    def coordinate(self, axis: str) -> int:
        return 0


class _PaperScheme(GatherScatter):
    comm: Any

    def __init__(self, sizes: dict[str, int]) -> None:
        live = {axis: size for axis, size in sizes.items() if size > 1}
        self.comm, self.device = _FirstRank(Topology(tuple(live), tuple(live.values()))), torch.device("cpu")
        self.sizes, self.sequence_parallel, self.even = sizes, True, False
        self.lay_out()


class PaperGrid(Grid):
    """A 3D grid of this shape, which is a 1D grid if `x` and `z` are 1."""

    def __init__(self, x: int, y: int, z: int) -> None:
        self.scheme, self.even, self._scheme = "3d", False, _PaperScheme({"x": x, "y": y, "z": z})
