"""Data parallelism for a trainer. Each grid of the job holds a replica of the model, and gets batches of its own."""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fusedtp import _compat
from fusedtp._core.hosts import Hosts
from fusedtp._core.schemes import Scheme


class Replicas:
    """Locates this rank's grid among the grids of the job. All ranks of the job make one together.

    Attributes:
        job, grid: the groups of all ranks, and of this rank's grid.
        count, index: how many grids there are, and which is this rank's.
        across: the group of this rank and of the same rank of every other grid. It exists only with several grids.
    """

    def __init__(self, scheme: Scheme) -> None:
        job: Any = dist.group.WORLD
        self.random = scheme.random
        self.job, self.grid, self.device = job, scheme.comm.group, scheme.device
        self.count: int = job.size() // self.grid.size()
        self.index = 0
        if self.count > 1:
            grid_ranks = Hosts(job).agree("Trainer", lambda: ({}, [self.grid.rank()]))
            groups = [[rank for rank, row in enumerate(grid_ranks) if row == [own]] for own in range(self.grid.size())]
            across, _ = dist.new_subgroups_by_enumeration(groups, _compat.timeout_of(self.grid))
            self.across = cast(dist.ProcessGroup, across)
            self.index = self.across.rank()

    def gather(self, tensor: Tensor) -> Tensor:
        """Concatenates one tensor from each grid along the first dimension, whose size may differ between grids."""
        if self.count == 1:
            return tensor
        tensor = torch.atleast_1d(tensor.detach())
        shared = {"the dtype": tensor.dtype, "the shape of a row": list(tensor.shape[1:])}
        rows = [row[0] for row in Hosts(self.across).agree("gather", lambda: (shared, [len(tensor)]))]
        padded = F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, max(rows) - len(tensor))).to(self.device).contiguous()
        parts = [torch.empty_like(padded) for _ in rows]
        dist.all_gather(parts, padded, self.across)
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)]).to(tensor.device)

    def gather_lists(self, items: Any) -> Any:
        if self.count == 1:
            return items
        return [item for each in Hosts(self.across).all_gather("gather_for_metrics", items) for item in each]
