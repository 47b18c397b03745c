"""Modules whose own code needs all tokens: what gathers them in front of it, and splits its result again."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import autograd
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Arguments, Wrapper
from fusedtp.grid import Layout


def rows_by_rank(scheme: Scheme, op: str, x: Tensor) -> list[int]:
    """Of `[tokens, features]`, flattened from the outer layout in 1D."""
    if scheme.current.even:
        return [x.shape[0]] * scheme.comm.group.size()
    return [rows for (rows,) in agree(scheme.comm.group, op, lambda: ({"dtype": x.dtype}, x.shape[:1]))]


class _Region(Wrapper):
    """Changes a module's first argument, and its first output."""

    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        self.scheme, self.arguments, self.op = scheme, Arguments(module), type(module).__name__
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self.arguments.names[0]
        x = self.arguments.get((args, kwargs), name)
        output = self.proceed(*self.arguments.put((args, kwargs), name, self.before(x)))
        return (self.after(output[0], x), *output[1:]) if isinstance(output, tuple) else self.after(output, x)

    def before(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return y


class WholeForward(_Region):
    """Every rank computes the same."""

    def before(self, x: Tensor) -> Tensor:
        return Layout(self.scheme.outer).gather(x)

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return Layout(self.scheme.outer).split(y)


class GatherInput(_Region):
    """Each rank computes its own heads from the whole input, in 1D. So backward sums that input's gradient."""

    def before(self, x: Tensor) -> Tensor:
        comm, outer = self.scheme.comm, self.scheme.outer
        if not outer.axes:
            return comm.replicated([x], self.scheme.inner.axes)[0]
        dim = int(x.dim() > 2)
        return autograd.AllGather.apply(x, comm.partition(outer.axes[0], dim, outer.enter(self.op, x)[dim]))


class PadRows(_Region):
    """Flattened shards of a sequence are no chunks of the flattened whole, unless all are as long."""

    def before(self, x: Tensor) -> Tensor:
        missing = max(rows_by_rank(self.scheme, self.op, x)) - x.shape[0]
        return F.pad(x, (0, 0, 0, missing)) if missing else x

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return y if y.shape[0] == x.shape[0] else y[: x.shape[0]]
