"""Dropout whose masks differ between shards and agree between replicas."""

from __future__ import annotations

from typing import Any, Self

from torch import Tensor, nn

from fusedtp._core import checks
from fusedtp._core.layout import Layout
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.module import GridModule


class Dropout(GridModule):
    """`nn.Dropout` for activations in `layout`, by default the outer one. Recomputation repeats the mask."""

    def __init__(self, p: float = 0.5, inplace: bool = False, *, grid: Grid, layout: Layout | None = None) -> None:
        super().__init__(grid)
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: expected p from 0 to 1, got {p}")
        if layout is not None and not (isinstance(layout, Layout) and layout.comm is self.scheme.comm):
            raise ValueError(f"Dropout: expected layout to be grid.outer or grid.inner, got {layout!r}")
        self.p, self.inplace, self.layout = p, inplace, layout or grid.outer

    @classmethod
    def from_dense(cls, module: nn.Dropout, grid: Grid, **options: Any) -> Self:
        dense.expect(f"{cls.__name__}.from_dense", module, nn.Dropout)
        return cls(module.p, module.inplace, grid=grid, **options)._take(module)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        checks.tensor("Dropout", "the input", x)
        self.layout.consume(x)
        mask = self.scheme.random.mask(x, 1 - self.p, self.layout.axes)
        return (x.mul_(mask) if self.inplace else x * mask).mul_(1 / (1 - self.p) if self.p < 1 else 0)

    def extra_repr(self) -> str:
        return f"p={self.p}, in {self.layout}"
