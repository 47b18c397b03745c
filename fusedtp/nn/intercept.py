"""Routes stock `F.embedding` calls on sharded weights."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from fusedtp._core import checks
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import agree
from fusedtp._core.sharding import Topology, chunk
from fusedtp.nn.lookup import Options, look_up


def _embedding(
    input: Any,
    weight: DTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    op, mesh, ids = "F.embedding", weight.device_mesh, input.full_tensor() if isinstance(input, DTensor) else input
    if weight.dim() != 2 or any(type(placement) not in (Shard, Replicate) for placement in weight.placements):
        raise ValueError(f"{op}: expected a 2-D weight placed by Shard and Replicate, got {weight.placements}")
    options = Options.checked(op, weight.shape[0], padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)

    def describe() -> tuple[dict[str, Any], list[int]]:
        checks.tensor(op, "ids", ids, floating=False)
        checks.indices(op, "ids", ids, weight.shape[0])
        return {"the shape of ids": list(ids.shape)}, []

    # The weight may come from any mesh, so each of its dimensions has a communicator of its own.
    by_rows: list[Communicator] = []
    by_features: list[tuple[Communicator, int]] = []
    first_row, (rows, width) = 0, weight.shape
    for index, placement in enumerate(weight.placements):
        group = mesh.get_group(index)
        agree(group, op, describe)
        comm = Communicator(Topology(("line",), (group.size(),)), group, {"line": group})
        if placement.is_shard(0):
            offset, rows = chunk(rows, group.size(), comm.rank)
            first_row += offset
            by_rows.append(comm)
        elif placement.is_shard(1):
            by_features.insert(0, (comm, width))
            width = chunk(width, group.size(), comm.rank)[1]

    def join(part: Tensor, comm: Communicator, total: int) -> Tensor:
        whole = ((),) * ids.dim()
        return comm.redistribute(part, [*ids.shape, total], (*whole, ("line",)), (*whole, ()))

    def stack_features(part: Tensor) -> Tensor:
        for comm, _ in by_features:
            part = join(part, comm, part.shape[-1] * comm.group.size())
        return part

    result = look_up(weight, first_row, ids, options, stack_features)
    for comm in by_rows:
        result = comm.all_reduce(result, ("line",))
    for comm, total in by_features:
        result = join(result, comm, total)
    return result


class _Intercept(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding and isinstance(args[1] if len(args) > 1 else kwargs.get("weight"), DTensor):
            return _embedding(*args, **kwargs)
        return function(*args, **kwargs)


def intercept() -> torch.overrides.TorchFunctionMode:
    """A context in which `F.embedding` on a DTensor weight, sharded by rows, by features or both, returns the whole
    dense result on every rank. All ranks pass the same ids and use the result alike."""
    return _Intercept()
