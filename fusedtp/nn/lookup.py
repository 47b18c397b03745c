"""An embedding lookup in one block of a table, with every option of `F.embedding`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp import _compat


@dataclass
class Options:
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool

    @classmethod
    def checked(
        cls,
        op: str,
        rows: int,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        by_freq: bool,
        sparse: bool,
    ) -> Options:
        if sparse:
            raise ValueError(f"{op}: expected sparse=False: a sharded table has dense gradients")
        if padding_idx is not None and not -rows <= padding_idx < rows:
            raise ValueError(f"{op}: expected padding_idx from {-rows} to {rows - 1}, got {padding_idx}")
        return cls(None if padding_idx is None else padding_idx % rows, max_norm, norm_type, by_freq)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.saved_tensors[0], None


def look_up(
    weight: DTensor, first_row: int, ids: Tensor, options: Options, stack_features: Callable[[Tensor], Tensor]
) -> Tensor:
    """This block's part of each embedding, and zeros for the rows that it lacks.

    `stack_features` joins, along the last dimension, the tensors of the ranks that share these rows.
    """
    table = _compat.unwrap([weight])[0][0]
    rows = table.shape[0]
    if rows == 0:  # the sum of nothing: zeros that still lead back to the table
        return weight.to_local().sum(0).expand(*ids.shape, table.shape[1])
    index = ids.long() - first_row
    absent = ((index < 0) | (index >= rows)).unsqueeze(-1)
    index = index.clamp(0, rows - 1)
    # An absent id lands on the first or the last row. These counts leave it out.
    if options.max_norm is not None or options.scale_grad_by_freq:
        uses = index.new_zeros(rows).index_add_(0, index.flatten(), (~absent).flatten().long())[index].unsqueeze(-1)
    if options.max_norm is not None:
        _renorm(table, index, uses > 0, options, stack_features)

    padding = None if options.padding_idx is None else options.padding_idx - first_row
    result = F.embedding(index, weight.to_local(), padding if padding is not None and 0 <= padding < rows else None)
    if options.scale_grad_by_freq:
        result = _ScaleGradient.apply(result, uses.clamp(min=1))
    return result.masked_fill(absent, 0)


def _renorm(
    table: Tensor, index: Tensor, used: Tensor, options: Options, stack_features: Callable[[Tensor], Tensor]
) -> None:
    values, order = table[index], options.norm_type
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    if values.shape[-1]:
        parts = torch.linalg.vector_norm(wide, order, -1, keepdim=True)
    else:
        parts = wide.new_full(used.shape, 0 if order >= 0 else math.inf)
    norms = torch.linalg.vector_norm(stack_features(parts), order or 1, -1, keepdim=True)
    limit: Any = options.max_norm
    table[index] = torch.where(used & (norms > limit), wide * (limit / (norms + 1e-7)), wide).to(table.dtype)
