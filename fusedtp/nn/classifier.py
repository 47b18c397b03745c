"""Output heads."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import checks, lazy, whole_results
from fusedtp._core.claims import claims_grid
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.linear import ColumnLinear, WeightAndBias, check_and_project, enter
from fusedtp.nn.logits import as_dtensor
from fusedtp.nn.module import Device, Initializer, local


class Classifier(WeightAndBias):
    """`nn.Linear` from the outer layout to whole logits on every rank, for few classes. It ties to `Embedding`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid: Grid,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        super().__init__(grid)
        self._initializers, self._stored = (weight_init, bias_init), self.scheme.feature_table
        self._allocate(in_features, out_features, bias, device, dtype)
        self.reset_parameters()

    @classmethod
    def from_dense(cls, module: nn.Linear, grid: Grid, **options: Any) -> Self:
        dense.expect(f"{cls.__name__}.from_dense", module, nn.Linear)
        layer = cls(module.in_features, module.out_features, module.bias is not None, "meta", grid=grid, **options)
        return layer._take(module)

    @claims_grid
    def forward(self, x: Tensor) -> Tensor:
        comm, outer, x = self.scheme.comm, self.scheme.outer, checks.autocast(x)
        size, features = (self.out_features, self.in_features), (self.in_features, outer.features)
        shape = outer.enter("Classifier", x, features, lambda: {"the layer": self._checked(x)}, least_dims=2)
        weight = comm.redistribute(local(self.weight), size, self._stored, ((), outer.features), diverges=outer.tokens)
        source, whole = outer.sharding(x.dim(), ()), ((),) * x.dim()
        logits = comm.redistribute(
            F.linear(x, weight), [*shape[:-1], self.out_features], source, whole, partial=outer.features
        )
        logits = logits if self.bias is None else logits + checks.autocast(local(self.bias))
        return whole_results.note_whole(self.scheme.whole.leave(logits))


@dataclasses.dataclass(frozen=True)
class HeadMode:
    """What a call of a head returns."""

    gathers: bool = True  # `WholeHead` returns whole logits. Otherwise they stay split, as a DTensor
    fuses_loss: bool = False  # its model makes no logits when it is given labels
    reader: Callable[..., Tensor] | None = None  # gets the head's input, and returns something in place of logits


class VocabClassifier(ColumnLinear):
    """`nn.Linear` from the outer layout to logits in the inner one. It ties to `VocabEmbedding`."""

    _is_table = True
    mode = HeadMode()

    def forward(self, x: Tensor) -> Any:
        reader = self.mode.reader
        return super().forward(x) if reader is None else reader(checks.autocast(x), self.scheme.outer)


@contextlib.contextmanager
def in_mode(model: nn.Module, **changes: bool) -> Iterator[None]:
    """Changes the mode of each head in the model, for the time of the context."""
    before = {head: head.mode for head in model.modules() if isinstance(head, VocabClassifier)}
    try:
        for head, mode in before.items():
            head.mode = dataclasses.replace(mode, **changes)  # type: ignore[arg-type]
        yield
    finally:
        for head, mode in before.items():
            head.mode = mode


class WholeHead(VocabClassifier):
    """A model's head that takes a whole input. That tells every size, so it needs no header even for uneven tokens."""

    # What the model does to the logits after the head, or a phrase that says why that is not known.
    transform: Any = "was parallelized with a plan of its own, and without fused_loss=True"

    def forward(self, x: Any) -> Tensor:
        scheme, part = self.scheme, checks.autocast(x.part) if lazy.unread(x) and not x.partial else None
        x = checks.autocast(x) if part is None else lazy.lazy_whole(scheme.whole, part, x.shape, x.sharding)
        if self.mode.reader is not None:
            return self.mode.reader(x, scheme.whole, part)
        shape, whole = enter([self], x, scheme.whole), part is None and scheme.takes_whole
        if part is None:
            old, new = scheme.whole.sharding(x.dim()), scheme.outer.sharding(x.dim())
            part = x if whole else scheme.comm.redistribute(x, shape, old, new)
        logits, shape = check_and_project([self], part, shape, whole)[0], [*shape[:-1], self.out_features]
        return scheme.inner.to_whole(logits, shape) if self.mode.gathers else as_dtensor(scheme, logits, shape)
