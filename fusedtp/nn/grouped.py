"""Column linears whose heads several ranks may share, and those of blocks that gather their own input."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fusedtp._core import checks
from fusedtp._core.sharding import Ragged, Span, chunk, merged
from fusedtp.nn.linear import ColumnLinear


class GroupedColumnLinear(ColumnLinear):
    """Computes the key or value heads that this rank's query heads read. If some are read by more queries than
    others, the output repeats them until each serves as many queries."""

    _spans: Sequence[tuple[Span, ...]] = ()  # the output's features, for each rank along the inner layout's axis

    def compute(self, spans: Sequence[tuple[Span, ...]]) -> None:
        """Sets the features that each rank computes. Equal spans of one rank must follow one another."""
        distinct = tuple(merged(dict.fromkeys(own)) for own in spans)
        if distinct != tuple((chunk(self.out_features, len(spans), index),) for index in range(len(spans))):
            overlaps = sum(length for own in distinct for _, length in own) > self.out_features
            self.out_cut = Ragged(self.scheme.inner.features[0], distinct, overlaps)
        counts = collections.Counter(spans[self.scheme.inner.feature_rank])
        self._spans, self._repeats, self._lengths = spans, tuple(counts.values()), [length for _, length in counts]

    def inner_spans(self, rank: int) -> tuple[Span, ...]:
        if not (self._spans and (axes := self.scheme.inner.features)):
            return super().inner_spans(rank)
        return self._spans[self.scheme.comm.topology.coordinate(rank, axes[0])]


class LocalColumnLinear(GroupedColumnLinear):
    """A 1D column linear whose input is whole already. The module around it sums that input's gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return self._repeat_heads(F.linear(checks.autocast(x), *self._recut()))
