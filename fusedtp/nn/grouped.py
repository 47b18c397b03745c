"""Column linears for attention whose keys and values do not simply follow its query heads."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedtp._core import checks
from fusedtp._core.sharding import Ragged, Span, chunk, grouped_heads
from fusedtp.nn.linear import ColumnLinear


def _runs(heads: list[int], head_dim: int) -> tuple[Span, ...]:
    starts, ends = ([head for head in dict.fromkeys(heads) if head + step not in heads] for step in (-1, 1))
    return tuple((start * head_dim, (end - start + 1) * head_dim) for start, end in zip(starts, ends, strict=True))


class GroupedColumnLinear(ColumnLinear):
    """Computes each head that this rank's queries read, once. If they read them unequally often, the output
    repeats heads until every copy serves `local_queries_per_head` queries."""

    _copies: tuple[int, ...] = (1,)
    _spans: Sequence[tuple[Span, ...]] = ()  # of the output, for each rank along the features

    def follow_queries(self, head_dim: int, queries_per_head: int, fused: bool = False) -> None:
        """With `fused`, it computes queries, keys and values, one after another."""
        comm, axes, count = self.scheme.comm, self.scheme.inner.features, self.out_features // head_dim
        parts, queries = comm.topology.size(*axes), count // (queries_per_head + 2 if fused else 1) * queries_per_head
        reads = [grouped_heads(queries, queries_per_head, parts, place, fused) for place in range(parts)]
        spans = tuple(_runs(heads, head_dim) for heads, _ in reads)
        if spans != tuple((chunk(self.out_features, parts, place),) for place in range(parts)):
            self.out_cut = Ragged(axes[0], spans, overlaps=True)
        own, self.local_queries_per_head = reads[self.scheme.inner.feature_rank]
        self.head_dim, self._copies = head_dim, tuple(collections.Counter(own).values())
        self._spans = [tuple((head * head_dim, head_dim) for head in heads) for heads, _ in reads]

    def inner_spans(self, rank: int) -> tuple[Span, ...]:
        if not (self._spans and (axes := self.scheme.inner.features)):
            return super().inner_spans(rank)
        return self._spans[self.scheme.comm.topology.coordinate(rank, axes[0])]

    def _finish(self, output: Tensor) -> Tensor:
        if max(self._copies) == 1:
            return output
        heads = output.split(self.head_dim, -1)
        return torch.cat([head for head, count in zip(heads, self._copies, strict=True) for _ in range(count)], -1)


class LocalColumnLinear(GroupedColumnLinear):
    """For 1D. Its input is whole already, and the module around it sums that input's gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return self._finish(F.linear(checks.autocast(x), *self._recut()))
