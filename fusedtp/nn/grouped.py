"""Keys and values of grouped-query attention, for query heads that are spread without regard to their groups."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from fusedtp._core.sharding import Ragged, chunk, share
from fusedtp.nn.linear import ColumnLinear


class GroupedColumnLinear(ColumnLinear):
    """Computes each head that this rank's queries read, once. If they read them unequally often, the output
    repeats heads until every copy serves `local_queries_per_head` queries."""

    def follow_queries(self, head_dim: int, queries_per_head: int) -> None:
        comm, axes = self.scheme.comm, self.scheme.inner.features
        parts, queries = comm.topology.size(*axes), self.out_features // head_dim * queries_per_head

        def heads_read(place: int) -> list[int]:
            first, count = share(queries, parts, place)
            return [query // queries_per_head for query in range(first, first + count)]

        reads = [heads_read(place) for place in range(parts)]
        spans = tuple(((heads[0] * head_dim, (heads[-1] - heads[0] + 1) * head_dim),) for heads in reads)
        if spans != tuple((chunk(self.out_features, parts, place),) for place in range(parts)):
            self.out_cut = Ragged(axes[0], spans, overlaps=True)
        runs = [len(list(run)) for _, run in itertools.groupby(reads[comm.place(axes[0]) if axes else 0])]
        self.local_queries_per_head = math.gcd(*runs)
        self._head_dim, self._copies = head_dim, [run // self.local_queries_per_head for run in runs]

    def _finish(self, output: Tensor) -> Tensor:
        if max(self._copies) == 1:
            return output
        heads = output.split(self._head_dim, -1)
        return torch.cat([head for head, count in zip(heads, self._copies, strict=True) for _ in range(count)], -1)
