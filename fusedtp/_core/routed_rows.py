"""Brings each rank the rows of its own experts, and sums their results by token. A row is one choice of one token."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedtp._core.sharding import Span


class Rows(NamedTuple):
    """The rows of one rank, in the order of their tokens."""

    tokens: Tensor  # the token of each row
    starts: Tensor  # for each token, the number of rows before it


def pick(x: Tensor, choices: Tensor, weights: Tensor, experts: Span) -> tuple[list[Tensor], Rows]:
    """Returns the arguments for these experts, with each of their rows as a token that has one choice. If they have
    no row, one of zeros is added, since Transformers' experts need a row to return a tensor with a graph."""
    first, count = experts
    own = (choices >= first) & (choices < first + count)
    tokens, slots = own.nonzero(as_tuple=True)
    rows = Rows(tokens, own.sum(1).cumsum(0) - own.sum(1))
    picked = [_Pick.apply(x, rows), choices[tokens, slots, None] - first, weights[tokens, slots, None]]
    return picked if len(tokens) else [F.pad(each, (0, 0, 0, 1)) for each in picked], rows


def sum_by_token(y: Tensor, rows: Rows) -> Tensor:
    return _Sum.apply(y if len(rows.tokens) else y[:0], rows)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        return x.index_select(0, rows.tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.rows), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        return F.embedding_bag(torch.arange(len(y), device=y.device), y.contiguous(), rows.starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Pick.apply(grad, ctx.rows), None
