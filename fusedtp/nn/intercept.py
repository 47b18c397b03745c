"""Makes stock `F.embedding` and `F.linear` calls work on a sharded DTensor weight and a whole input."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from fusedtp import _compat
from fusedtp._core import checks, whole_results
from fusedtp._core.claims import claiming, names_of
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import Describe, Description
from fusedtp._core.hosts import Hosts
from fusedtp._core.sharding import Topology, unsplit
from fusedtp.nn.lookup import Options, look_up, padding_row

_AXIS = ("axis",)


class _Split(NamedTuple):
    """An axis of the weight's mesh that splits a dimension of the weight. The mesh need not be a grid's, so each axis
    has a communicator of its own."""

    comm: Communicator
    size: int  # of the dimension before this axis splits it, and after the earlier axes have


def _splits(op: str, weight: DTensor, describe: Describe) -> tuple[list[_Split], list[_Split]]:
    """Compares the ranks' headers. Returns the axes that split the weight's rows, and those that split its columns."""
    if weight.dim() != 2 or any(type(placement) not in (Shard, Replicate) for placement in weight.placements):
        raise ValueError(
            f"{op}: expected a 2-D weight placed by Shard and Replicate, got {weight.placements} and shape "
            f"{list(weight.shape)}"
        )
    groups = weight.device_mesh.get_all_groups()
    Hosts(*groups).agree(op, describe)
    splits: tuple[list[_Split], list[_Split]] = [], []
    sizes = list(weight.shape)
    for group, placement in zip(groups, weight.placements, strict=True):
        if isinstance(placement, Shard) and group.size() > 1:
            comm = Communicator(Topology(_AXIS, (group.size(),)), group, dict.fromkeys(_AXIS, group))
            splits[placement.dim].append(_Split(comm, sizes[placement.dim]))
            sizes[placement.dim] = comm.extent(_AXIS, sizes[placement.dim])
    return splits


def _combine(part: Tensor, summed: list[_Split], gathered: list[_Split]) -> Tensor:
    """All-reduces `part` over the `summed` axes, and all-gathers its last dimension over the `gathered` axes."""
    for comm, _ in summed:
        part = comm.all_reduce(part, _AXIS)
    for comm, size in reversed(gathered):
        part = comm.redistribute(part, [*part.shape[:-1], size], (*unsplit(part.dim() - 1), _AXIS), unsplit(part.dim()))
    return part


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

    def describe() -> Description:
        checks.tensor(op, "ids", ids, floating=False)
        checks.indices(op, "ids", ids, weight.shape[0])
        return {"the shape of ids": list(ids.shape)}, []

    by_rows, by_columns = _splits(op, weight, describe)
    options = Options(padding_row(op, weight.shape[0], padding_idx, sparse), max_norm, norm_type, scale_grad_by_freq)

    def stack_features(part: Tensor) -> Tensor:
        for comm, _ in reversed(by_columns):
            part = _combine(part, [], [_Split(comm, part.shape[-1] * comm.group.size())])
        return part

    first_row = sum([comm.span(_AXIS, size)[0] for comm, size in by_rows])
    return _combine(look_up(weight, first_row, ids, options, stack_features), by_rows, by_columns)


@_claims_mesh
def _linear(input: Any, weight: DTensor, bias: Any = None) -> Tensor:
    """The weight stays where it is: each rank multiplies by its shard, and the results are summed and gathered."""
    op, x = "F.linear", checks.autocast(input)

    def describe() -> Description:
        checks.tensor(op, "input", x, least_dims=1)
        if x.shape[-1] != weight.shape[1]:
            raise ValueError(f"{op}: expected a whole input of {weight.shape[1]} features, got shape {list(x.shape)}")
        checks.alike(op, "weight", weight, x)
        if bias is not None:
            checks.alike(op, "bias", bias, x)
            if bias.shape not in ((), (1,), weight.shape[:1]):
                raise ValueError(f"{op}: expected a bias of shape [{weight.shape[0]}], got {list(bias.shape)}")
        shapes = {"the shape of input": list(x.shape), "the shape of weight": list(weight.shape)}
        return shapes | {"dtype": x.dtype, "requires_grad": checks.gradients([x, weight, bias])}, []

    by_rows, by_columns = _splits(op, weight, describe)
    for comm, _ in by_columns:
        x = comm.redistribute(x, x.shape, unsplit(x.dim()), (*unsplit(x.dim() - 1), _AXIS))
    for comm, _ in by_rows:
        x = comm.replicated([x], _AXIS)[0]  # backward sums the input's gradient over this axis
    result = _combine(F.linear(x, weight.to_local()), by_columns, by_rows)
    if bias is not None:
        result = result + checks.autocast(bias.full_tensor() if isinstance(bias, DTensor) else bias)
    return whole_results.note_whole(result)


class intercept(TorchFunctionMode):
    """A context manager in which `F.embedding`, and `F.linear` of a plain input, accept a DTensor weight that is
    sharded by rows, by features or both. They return the whole dense result on every rank. All ranks must pass the same
    ids or the same whole input, and compute the same thing from the result."""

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
