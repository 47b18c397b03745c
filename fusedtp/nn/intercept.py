"""Routes stock `F.embedding` and `F.linear` calls on sharded weights."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from fusedtp import _compat
from fusedtp._core import checks, whole_results
from fusedtp._core.claims import claiming, names_of
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import Describe
from fusedtp._core.hosts import Hosts
from fusedtp._core.sharding import Topology, chunk
from fusedtp.nn.lookup import Options, look_up


def _check_placed(op: str, weight: DTensor) -> None:
    if weight.dim() != 2 or any(type(placement) not in (Shard, Replicate) for placement in weight.placements):
        raise ValueError(
            f"{op}: expected a 2-D weight placed by Shard and Replicate, got {weight.placements} and shape "
            f"{list(weight.shape)}"
        )


def _communicators(op: str, weight: DTensor, describe: Describe) -> list[Communicator]:
    """Compares the ranks' headers. The weight may come from any mesh, so each axis gets a communicator of its own."""
    groups = weight.device_mesh.get_all_groups()
    Hosts(*groups).agree(op, describe)
    return [Communicator(Topology(("line",), (group.size(),)), group, {"line": group}) for group in groups]


def _join(part: Tensor, comm: Communicator, total: int) -> Tensor:
    whole = ((),) * (part.dim() - 1)
    return comm.redistribute(part, [*part.shape[:-1], total], (*whole, ("line",)), (*whole, ()))


_claims_mesh = claiming(lambda input, weight, *_, **__: names_of(*weight.device_mesh.get_all_groups()))


@_claims_mesh
def _embedding(
    input: Any,
    weight: DTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    op, ids = "F.embedding", input.full_tensor() if isinstance(input, DTensor) else input
    _check_placed(op, weight)
    options = Options.checked(op, weight.shape[0], padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)

    def describe() -> tuple[dict[str, Any], list[int]]:
        checks.tensor(op, "ids", ids, floating=False)
        checks.indices(op, "ids", ids, weight.shape[0])
        return {"the shape of ids": list(ids.shape)}, []

    by_rows: list[Communicator] = []
    by_features: list[tuple[Communicator, int]] = []
    first_row, (rows, width) = 0, weight.shape
    for comm, placement in zip(_communicators(op, weight, describe), weight.placements, strict=True):
        group = comm.group
        if placement.is_shard(0):
            offset, rows = chunk(rows, group.size(), comm.rank)
            first_row += offset
            by_rows.append(comm)
        elif placement.is_shard(1):
            by_features.insert(0, (comm, width))
            width = chunk(width, group.size(), comm.rank)[1]

    def stack_features(part: Tensor) -> Tensor:
        for comm, _ in by_features:
            part = _join(part, comm, part.shape[-1] * comm.group.size())
        return part

    result = look_up(weight, first_row, ids, options, stack_features)
    for comm in by_rows:
        result = comm.all_reduce(result, ("line",))
    for comm, total in by_features:
        result = _join(result, comm, total)
    return result


@_claims_mesh
def _linear(input: Any, weight: DTensor, bias: Any = None) -> Tensor:
    """The weight stays where it is: each rank multiplies its block, and the results are summed and joined."""
    op, x, line = "F.linear", checks.autocast(input), ("line",)
    _check_placed(op, weight)

    def describe() -> tuple[dict[str, Any], list[int]]:
        checks.tensor(op, "input", x, least_dims=1)
        if x.shape[-1] != weight.shape[1]:
            raise ValueError(f"{op}: expected a whole input of {weight.shape[1]} features, got shape {list(x.shape)}")
        for name, value in {"weight": weight, **({} if bias is None else {"bias": bias})}.items():
            checks.same_device(op, name, value, x)
            if checks.autocast_dtype(value) != x.dtype:
                raise TypeError(f"{op}: expected an input of the {name}'s dtype {value.dtype}, got {x.dtype}")
        if bias is not None and bias.shape not in ((), (1,), weight.shape[:1]):
            raise ValueError(f"{op}: expected a bias of shape [{weight.shape[0]}], got {list(bias.shape)}")
        shapes = {"the shape of input": list(x.shape), "the shape of weight": list(weight.shape)}
        return shapes | {"dtype": x.dtype, "requires_grad": checks.gradients([x, weight, bias])}, []

    lines = list(zip(_communicators(op, weight, describe), weight.placements, strict=True))
    by_rows: list[tuple[Communicator, int]] = []
    by_features = [comm for comm, placement in lines if placement.is_shard(1) and comm.name]
    rows, whole = weight.shape[0], ((),) * (x.dim() - 1)
    for comm in by_features:
        x = comm.redistribute(x, x.shape, (*whole, ()), (*whole, line))
    for comm, placement in lines:
        if placement.is_shard(0) and comm.name:
            by_rows.insert(0, (comm, rows))
            x, rows = comm.replicated([x], line)[0], comm.extent(line, rows)
    result = F.linear(x, weight.to_local())
    for comm in by_features:
        result = comm.all_reduce(result, line)
    for comm, total in by_rows:
        result = _join(result, comm, total)
    if bias is not None:
        result = result + checks.autocast(bias.full_tensor() if isinstance(bias, DTensor) else bias)
    return whole_results.note_whole(result)


class _Intercept(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding and isinstance(args[1] if len(args) > 1 else kwargs.get("weight"), DTensor):
            return _embedding(*args, **kwargs)
        if function is F.linear:
            named = dict(zip(("input", "weight"), args, strict=False)) | kwargs
            mixed = type(named["weight"]) is DTensor and not isinstance(named["input"], DTensor)
            if mixed and not _compat.replicates_implicitly():
                return _linear(*args, **kwargs)
        return function(*args, **kwargs)


def intercept() -> torch.overrides.TorchFunctionMode:
    """A context in which `F.embedding`, and `F.linear` of a plain input, take a DTensor weight that is sharded by
    rows, by features or both. They return the whole dense result on every rank. All ranks pass the same ids or the
    same whole input, and use the result alike."""
    return _Intercept()
