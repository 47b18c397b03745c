"""Dropout whose masks differ between shards and agree between copies."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import checks, random
from fusedtp._core.headers import agree
from fusedtp.grid import Grid, Layout, spec_of
from fusedtp.nn import dense
from fusedtp.nn.module import GridModule

# An operator, so that torch.compile passes over the generator and the exchange of seeds.
torch.library.define("fusedtp::dropout_mask", "(Tensor like, Tensor seed, float keep, int shard, str group) -> Tensor")


@torch.library.impl("fusedtp::dropout_mask", "CompositeExplicitAutograd")
def _mask(like: Tensor, seed: Tensor, keep: float, shard: int, group: Any) -> Tensor:
    random.refuse_capture("Dropout", like.device)
    value = int(seed)
    if group:  # copies take rank 0's seed, since nothing else keeps the ranks' generators in step
        value = agree(_compat.resolve_group(group), "Dropout", lambda: ({"p": 1 - keep}, [value]))[0][0]
    generator = torch.Generator(like.device).manual_seed(random.shard_seed(value, shard))
    return like.new_empty(like.shape, dtype=torch.bool).bernoulli_(keep, generator=generator)


@torch.library.register_fake("fusedtp::dropout_mask")
def _mask_shape(like: Tensor, *options: Any) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.bool)


class Dropout(GridModule):
    """`nn.Dropout` for activations in `layout`, by default the outer one. Recomputation repeats the mask."""

    def __init__(self, p: float = 0.5, inplace: bool = False, *, grid: Grid, layout: Layout | None = None) -> None:
        super().__init__(grid)
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: expected p from 0 to 1, got {p}")
        if layout is not None and not (isinstance(layout, Layout) and spec_of(layout).comm is self.scheme.comm):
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
        comm, axes, shard = self.scheme.comm, spec_of(self.layout).axes, 0
        for axis in axes:
            shard = shard * comm.topology.size(axis) + comm.place(axis)
        group = comm.name if len(axes) < len(comm.topology.names) else ""
        spec_of(self.layout).consume(x)
        mask = torch.ops.fusedtp.dropout_mask(x.detach(), random.draw_seed(), 1 - self.p, shard, group)
        return (x.mul_(mask) if self.inplace else x * mask).mul_(1 / (1 - self.p) if self.p < 1 else 0)

    def extra_repr(self) -> str:
        return f"p={self.p}, in {self.layout}"
