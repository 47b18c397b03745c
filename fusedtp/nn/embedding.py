"""Embeddings, from whole ids to the outer layout."""

from __future__ import annotations

import functools
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp._core import checks, lazy
from fusedtp._core.claims import claims_grid
from fusedtp._core.sharding import unsplit
from fusedtp.grid import Grid
from fusedtp.native import ops
from fusedtp.nn import dense
from fusedtp.nn.batch_of_one import BatchOfOne
from fusedtp.nn.lookup import Options, look_up, padding_row
from fusedtp.nn.module import Device, GridModule, Initializer, local


class Embedding(GridModule):
    """`nn.Embedding` with the table split by features. It ties to `Classifier`. `sparse` is refused."""

    _splits_rows = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid: Grid,
        weight_init: Initializer | None = None,
    ) -> None:
        super().__init__(grid)
        op, shape = type(self).__name__, (num_embeddings, embedding_dim)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_row(op, num_embeddings, padding_idx, sparse)
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self._initializer, self.target = weight_init, self.scheme.outer
        self._stored = self.scheme.column_weight if self._splits_rows else self.scheme.feature_table
        self.weight = self._empty(shape, self._stored, device if _weight is None else "meta", dtype)
        if _weight is None:
            self.reset_parameters()
        elif _weight.shape != shape:
            raise ValueError(f"{op}: expected _weight of shape {list(shape)}, got {list(_weight.shape)}")
        else:
            self.weight = self.scheme.distribute(op, "weight", _weight, self._stored)
        self.weight.requires_grad_(not _freeze)

    def reset_parameters(self) -> None:
        self._fill(self.weight, self._initializer, nn.init.normal_, in_blocks=self._splits_rows)
        first, rows = self.scheme.comm.span(self._stored[0], self.num_embeddings)
        if self.padding_idx is not None and 0 <= self.padding_idx - first < rows:
            with torch.no_grad():
                local(self.weight)[self.padding_idx - first] = 0

    @classmethod
    def from_dense(cls, module: nn.Embedding, grid: Grid, **options: Any) -> Self:
        dense.expect(f"{cls.__name__}.from_dense", module, nn.Embedding)
        return cls._like(module, grid, **options)

    @classmethod
    def _like(cls, m: nn.Embedding, grid: Grid, **options: Any) -> Self:
        sizes = m.num_embeddings, m.embedding_dim, m.padding_idx, m.max_norm, m.norm_type, m.scale_grad_by_freq
        return cls(*sizes, m.sparse, device="meta", grid=grid, **options)._take(m)

    @claims_grid
    def forward(self, ids: Tensor) -> Tensor:
        """Each rank looks all the ids up in its own block of the table, and the results are summed and moved into the
        layout."""
        op, comm, target = type(self).__name__, self.scheme.comm, self.target
        row_axes, feature_axes = self._stored

        def check() -> dict[str, Any]:
            self._check_stored("weight", (self.num_embeddings, self.embedding_dim), self._stored)
            checks.indices(op, "ids", ids, self.num_embeddings)
            return {"the layer": [self.num_embeddings, self.embedding_dim, checks.gradients([self.weight])]}

        shape = [*self.scheme.whole.enter(op, ids, check=check, floating=False), self.embedding_dim]

        def stack_features(part: Tensor) -> Tensor:
            for axis in feature_axes:
                part = ops.all_gather(part, *comm.partition(axis, ids.dim(), part.shape[-1] * comm.topology.size(axis)))
            return part

        options = Options(self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)
        first_row = comm.span(row_axes, self.num_embeddings)[0]
        block = look_up(cast(DTensor, self.weight), first_row, ids, options, stack_features)
        source = (*unsplit(ids.dim()), feature_axes)
        if self in self.scheme.current.lazy:
            return lazy.lazy_whole(target, block, shape, source, row_axes)
        result = target.receive(op, block, shape, source, row_axes)
        one = ids.dim() > 1 and shape[0] == 1 and target.batch and not torch.compiler.is_compiling()
        return BatchOfOne.of(result, target, len(shape), fresh=True) if one else result

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, padding_idx={self.padding_idx}, grid={self.grid}"


class VocabEmbedding(Embedding):
    """`nn.Embedding` with the table split by rows too, as a `ColumnLinear`'s weight. It ties to `VocabClassifier`."""

    _splits_rows = True


class _Table(VocabEmbedding, nn.Embedding):  # type: ignore[misc]
    """Goes between a subclass of `nn.Embedding` and that class in the order of bases, so that the subclass's
    `super().forward` is our sharded lookup."""


@functools.cache
def _sharded_class(kind: type[nn.Embedding]) -> type[Any]:
    return type(f"Vocab{kind.__name__}", (kind, _Table), {})


def with_own_forward(module: nn.Embedding, grid: Grid) -> VocabEmbedding:
    """Converts a subclass of `nn.Embedding` whose forward adds to the stock one, as by scaling its result. That forward
    is kept."""
    table = VocabEmbedding._like(module, grid)
    table.__class__ = _sharded_class(type(module))  # type: ignore[arg-type]
    return table
