"""Wrappers for modules whose own code needs all tokens. They gather the input, and split the output again."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import autograd
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Arguments, Wrapper


def rows_by_rank(scheme: Scheme, op: str, x: Tensor) -> list[int]:
    """How many rows each rank has of `[tokens, features]`, which was flattened from the outer layout of a 1D grid."""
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
    """Runs the module whole: every rank computes the same result, and keeps its own shard of it."""

    def before(self, x: Tensor) -> Tensor:
        return self.scheme.outer.gather(x)

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return self.scheme.outer.split(y)


class GatherInput(_Region):
    """Gives a block on a 1D grid its whole input. Each rank computes only its own heads from it, so backward sums the
    input's gradient."""

    def before(self, x: Tensor) -> Tensor:
        comm, outer = self.scheme.comm, self.scheme.outer
        if not outer.axes:
            return comm.replicated([x], self.scheme.inner.axes)[0]
        dim = int(x.dim() > 2)
        return autograd.AllGather.apply(x, comm.partition(outer.axes[0], dim, outer.enter(self.op, x)[dim]))


class PadRows(_Region):
    """Pads every rank's flattened tokens to the same number. The linears take their rows for chunks of one tensor, and
    uneven shards of a sequence would not have a chunk's sizes."""

    def before(self, x: Tensor) -> Tensor:
        missing = max(rows_by_rank(self.scheme, self.op, x)) - x.shape[0]
        return F.pad(x, (0, 0, 0, missing)) if missing else x

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return y if y.shape[0] == x.shape[0] else y[: x.shape[0]]
