"""An embedding lookup in this rank's shard of a table, with every option of `F.embedding`."""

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
    """The options of `F.embedding`, with `padding_idx` counted from 0."""

    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool


def padding_row(op: str, rows: int, padding_idx: int | None, sparse: bool) -> int | None:
    """Checks these two options of an embedding, and returns `padding_idx` counted from 0."""
    if sparse:
        raise ValueError(f"{op}: expected sparse=False: a sharded table has dense gradients")
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"{op}: expected padding_idx from {-rows} to {rows - 1}, got {padding_idx}")
    return None if padding_idx is None else padding_idx % rows


def look_up(
    weight: DTensor, first_row: int, ids: Tensor, options: Options, stack_features: Callable[[Tensor], Tensor]
) -> Tensor:
    """This rank's features of each embedding, or zeros for an id outside its rows, which begin at `first_row`.

    `stack_features` all-gathers a tensor's last dimension over the ranks that hold other features of the same rows.
    """
    table = _compat.local_of(weight)
    rows = table.shape[0]
    if rows == 0:  # a sum over no rows gives zeros that autograd still connects to the table
        return weight.to_local().sum(0).expand(*ids.shape, table.shape[1])
    index = ids.long() - first_row
    absent = ((index < 0) | (index >= rows)).unsqueeze(-1)
    index = index.clamp(0, rows - 1)
    if options.max_norm is not None:
        # `uses` counts the lookups of each id's row, without the absent ids that were clamped to the first or last row.
        uses = index.new_zeros(rows).index_add_(0, index.flatten(), (~absent).flatten().long())[index].unsqueeze(-1)
        _renorm(table, index, uses > 0, options, stack_features)

    table, padding = weight.to_local(), None if options.padding_idx is None else options.padding_idx - first_row
    padding = padding if padding is not None and 0 <= padding < rows else None
    if options.scale_grad_by_freq:  # absent ids go to an extra row, so that torch does not count them for a real one
        table, index = F.pad(table, (0, 0, 0, 1)), index.masked_fill(absent.squeeze(-1), rows)
    result = F.embedding(index, table, padding, scale_grad_by_freq=options.scale_grad_by_freq)
    return result.masked_fill(absent, 0)


def _renorm(
    table: Tensor, index: Tensor, used: Tensor, options: Options, stack_features: Callable[[Tensor], Tensor]
) -> None:
    """Applies `max_norm` in place to the `used` rows. A row's norm is the norm of the ranks' partial norms."""
    values, order = table[index], options.norm_type
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    if values.shape[-1]:
        parts = torch.linalg.vector_norm(wide, order, -1, keepdim=True)
    else:
        parts = wide.new_full(used.shape, 0 if order >= 0 else math.inf)
    norms = torch.linalg.vector_norm(stack_features(parts), order or 1, -1, keepdim=True)
    limit: Any = options.max_norm
    table[index] = torch.where(used & (norms > limit), wide * (limit / (norms + 1e-7)), wide).to(table.dtype)
