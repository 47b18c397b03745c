"""Column linears for the keys and values of grouped-query attention, and for blocks that gather their own input."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fusedtp._core import checks
from fusedtp._core.sharding import Ragged, Span, chunk, grouped_heads
from fusedtp.nn.linear import ColumnLinear


def _runs(heads: list[int], head_dim: int) -> tuple[Span, ...]:
    """The features of these heads, with each head once and neighbouring heads in one span."""
    starts, ends = ([head for head in dict.fromkeys(heads) if head + step not in heads] for step in (-1, 1))
    return tuple((start * head_dim, (end - start + 1) * head_dim) for start, end in zip(starts, ends, strict=True))


class GroupedColumnLinear(ColumnLinear):
    """Computes the key or value heads that this rank's query heads read. If some are read by more queries than
    others, the output repeats them until each serves as many queries."""

    _spans: Sequence[tuple[Span, ...]] = ()  # the output's features, for each rank along the inner layout's axis

    def follow_queries(self, head_dim: int, queries_per_head: int, fused: bool = False) -> None:
        """Chooses this rank's heads. With `fused`, the layer's outputs are queries, keys and values, in that order."""
        comm, axes, count = self.scheme.comm, self.scheme.inner.features, self.out_features // head_dim
        parts, queries = comm.topology.size(*axes), count // (queries_per_head + 2 if fused else 1) * queries_per_head
        reads = [grouped_heads(queries, queries_per_head, parts, index, fused) for index in range(parts)]
        spans = tuple(_runs(heads, head_dim) for heads, _ in reads)
        if spans != tuple((chunk(self.out_features, parts, index),) for index in range(parts)):
            self.out_cut = Ragged(axes[0], spans, overlaps=True)
        own, _ = reads[self.scheme.inner.feature_rank]
        self.head_dim, self._repeats = head_dim, tuple(collections.Counter(own).values())
        self._spans = [tuple((head * head_dim, head_dim) for head in heads) for heads, _ in reads]

    def inner_spans(self, rank: int) -> tuple[Span, ...]:
        if not (self._spans and (axes := self.scheme.inner.features)):
            return super().inner_spans(rank)
        return self._spans[self.scheme.comm.topology.coordinate(rank, axes[0])]


class LocalColumnLinear(GroupedColumnLinear):
    """A 1D column linear whose input is whole already. The module around it sums that input's gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return self._repeat_heads(F.linear(checks.autocast(x), *self._recut()))
