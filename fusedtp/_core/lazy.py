"""A tensor that looks whole, and is gathered only if its values are read.

A model may take its positions and masks from the shape of its embeddings, and slice its last hidden state, so both must
have the whole shape. Our first layer and our head take this rank's part from them instead, which saves the all-gather.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat
from fusedtp._core.layout import Layout
from fusedtp._core.sharding import Axes, Sharding


class LazyWhole(Tensor):
    whole: Layout
    part: Tensor  # this rank's block in `sharding`, still to be summed over the `partial` axes
    sharding: Sharding
    partial: Axes
    value: Tensor | None = None

    __torch_function__ = _compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def read(x: Any) -> Any:
            if isinstance(x, cls) and x.value is None:
                x.value = x.gathered()
            return x.value if isinstance(x, cls) else list(map(read, x)) if type(x) is list else x

        return function(*map(read, args), **{name: read(x) for name, x in (kwargs or {}).items()})

    def equals_part(self) -> bool:
        """Whether a reader may take `part` instead. After a gather, a write may have changed the whole tensor. And an
        autograd Function that returns this tensor, as a reentrant checkpoint does, puts its node on it alone."""
        return self.value is None and (self.part.requires_grad or not self.requires_grad)

    def gathered(self) -> Tensor:
        return self.whole.receive("gather", self.part.detach(), self.shape, self.sharding, self.partial)

    def with_part(self, part: Tensor) -> Tensor:
        return lazy_whole(self.whole, part, self.shape, self.sharding, self.partial)

    def __getitem__(self, index: Any) -> Tensor:
        slices = index if isinstance(index, tuple) else (index,)
        if all(type(s) is slice and s.indices(n) == (0, n, 1) for s, n in zip(slices, self.shape, strict=False)):
            return self
        return super().__getitem__(index)

    def __mul__(self, factor: Any) -> Tensor:
        """Scales the part without gathering it, since many models scale their embeddings."""
        constant = type(factor) is Tensor and not factor.dim() and not factor.requires_grad
        if self.equals_part() and (constant or type(factor) in (int, float)):
            return self.with_part(self.part * factor)
        return super().__mul__(factor)


def lazy_whole(whole: Layout, part: Tensor, shape: Sequence[int], sharding: Sharding, partial: Axes = ()) -> Tensor:
    result = _Lazy.apply(part, whole, shape, sharding)
    result.whole, result.part, result.sharding, result.partial = whole, part, sharding, partial
    return whole.leave(result)


def unread(x: Any) -> bool:
    """Whether `x` is a lazy tensor whose `part` may be taken in its place."""
    return type(x) is LazyWhole and x.equals_part()


class _Lazy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, whole: Layout, shape: Sequence[int], sharding: Sharding) -> Tensor:
        ctx.comm, ctx.back = whole.comm, (shape, whole.sharding(len(shape)), sharding)
        return _compat.without_storage(LazyWhole, shape, dtype=part.dtype, device=part.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.comm.redistribute(grad, *ctx.back), None, None, None
