"""What DoRA needs of a sharded linear: the norms of its weight's rows, and a vector's share for its output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Axes
from fusedtp.nn.linear import ColumnLinear, RowLinear


def _block(scheme: Scheme, parameter: Any, sharding: tuple[Axes, ...], diverges: Axes = ()) -> Tensor:
    """This rank's block of a parameter in another sharding."""
    if parameter.device_mesh.ndim == scheme.mesh.ndim:
        stored, local = scheme.sharding_of(parameter), parameter.to_local()
        if stored == sharding and not (diverges and local.requires_grad):
            return local
        return scheme.comm.redistribute(local, parameter.shape, stored, sharding, diverges=diverges)
    # The parameter's module is a unit of `fully_shard`, which all-gathers it only during that module's call.
    if parameter.requires_grad and torch.is_grad_enabled():
        raise ValueError("DoRA: expected a linear whose bias trains to be in its adapter's fully_shard unit")
    spans = [scheme.comm.span(axes, size) for axes, size in zip(sharding, parameter.shape, strict=True)]
    return parameter.to(scheme.device).full_tensor()[*[slice(start, start + count) for start, count in spans]]


@torch.no_grad()
def row_norms(layer: ColumnLinear | RowLinear, down: Tensor, up: Tensor, scaling: float) -> Tensor:
    """Returns the norm of every row of `weight + scaling * up @ down`, in float32 or wider.

    Each rank sums the squares of its own block of the weight. Only those sums and the narrow factors travel."""
    scheme, (rows, columns) = layer.scheme, layer._stored
    dtype = torch.promote_types(torch.promote_types(layer.weight.dtype, up.dtype), torch.float32)
    weight = _block(scheme, layer.weight, layer._stored[:: -1 if layer._transposed else 1]).to(dtype)
    up, down = _block(scheme, up, (rows, ())).to(dtype), _block(scheme, down, ((), columns)).to(dtype)
    with torch.autocast(weight.device.type, enabled=False):
        adapted = torch.addmm(weight.t() if layer._transposed else weight, up, down, alpha=scaling)
        squares = adapted.square_().sum(1)
    return scheme.comm.redistribute(squares, [layer.out_features], (rows,), ((),), columns).sqrt()


def for_output(layer: ColumnLinear | RowLinear, vector: Tensor) -> Tensor:
    """Takes the features that this rank's output has from a whole vector, in the output's order."""
    comm = layer.scheme.comm
    if isinstance(layer, RowLinear):
        return vector.narrow(0, *comm.span(layer.scheme.outer.features, layer.out_features))
    return torch.cat([vector[:0], *[vector.narrow(0, *span) for span in layer.inner_spans(comm.rank)]])


def bias_for_output(layer: ColumnLinear | RowLinear) -> Tensor:
    """The bias that this rank's output contains. Backward sums its gradient over the ranks."""
    return for_output(layer, _block(layer.scheme, layer.bias, ((),), layer._target.axes))
