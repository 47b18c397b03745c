"""A job as a trainer sees it: grids that each hold a replica of the model, and each get batches of their own."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fusedtp import _compat
from fusedtp._core import objects, random
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme

T = TypeVar("T")


def from_first(group: dist.ProcessGroup, op: str, action: Callable[[], T]) -> T:
    """Runs `action` on the group's first rank. All get its result, or raise. Only the hosts talk."""
    if group.size() == 1:
        return action()
    data, message, result, failure = b"", "", None, None  # type: bytes, str, Any, Exception | None
    if group.rank() == 0:
        try:
            result = action()
            data = pickle.dumps(result)  # which may fail too
        except Exception as error:
            message, failure = f"{type(error).__name__}: {error}", error
    data, message = objects.broadcast(group, op, (data, message))
    if failure is not None:
        raise failure
    if message:
        raise RuntimeError(f"{op} failed on rank {dist.get_global_rank(group, 0)} with {message}")
    return result if group.rank() == 0 else pickle.loads(data)


class Replicas:
    """Every rank of the job makes one.

    Attributes:
        job, grid: the groups of all ranks, and of this rank's grid.
        count, index: how many grids there are, and which is this rank's.
        across: one rank of each grid, in their order. None if there is one grid.
    """

    def __init__(self, scheme: Scheme) -> None:
        job: Any = dist.group.WORLD
        self.job, self.grid, self.device = job, scheme.comm.group, scheme.device
        self.count, self.index, self.across = self.job.size() // self.grid.size(), 0, None  # type: int, int, Any
        if self.count > 1:
            places = agree(self.job, "Trainer", lambda: ({}, [self.grid.rank()]))
            lines = [[rank for rank, row in enumerate(places) if row == [place]] for place in range(self.grid.size())]
            self.across = dist.new_subgroups_by_enumeration(lines, _compat.timeout_of(self.grid))[0]
            self.index = self.across.rank()

    def meet(self, op: str) -> None:
        agree(self.job, op, lambda: ({}, []))

    def share_generators(self) -> None:
        """Noise on a whole tensor, as from NEFTune or a head's dropout, must be the same on a grid's ranks."""
        generators = dict.fromkeys([torch.default_generator, random.default_generator(self.device)])
        states = from_first(
            self.grid, "Trainer: sharing generators", lambda: [each.get_state().numpy() for each in generators]
        )
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(torch.from_numpy(state))

    def gather(self, tensor: Tensor) -> Tensor:
        """Each grid's tensor once, joined along the first dimension, in which they may differ."""
        if self.count == 1:
            return tensor
        tensor = torch.atleast_1d(tensor.detach())
        shared = {"the dtype": tensor.dtype, "the shape of a row": list(tensor.shape[1:])}
        rows = [row[0] for row in agree(self.across, "gather", lambda: (shared, [len(tensor)]))]
        padded = F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, max(rows) - len(tensor))).to(self.device).contiguous()
        parts = [torch.empty_like(padded) for _ in rows]
        dist.all_gather(parts, padded, self.across)
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)]).to(tensor.device)

    def gather_lists(self, items: Any) -> Any:
        if self.count == 1:
            return items
        lists: list[Any] = [None] * self.count
        dist.all_gather_object(lists, items, self.across)
        return [item for each in lists for item in each]
