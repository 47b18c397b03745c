"""Guards for the modules that a user's own plan leaves out. Only the ranks' values show whether such a module's input
is split, so each guard compares them until a whole pass has given it a single answer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import partial, random
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Axes
from fusedtp._core.wrappers import Wrapper
from fusedtp.convert.seeds import Seeds

_DROPOUTS = (nn.Dropout, nn.AlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def guard(scheme: Scheme, model: nn.Module, modules: Iterable[nn.Module], unfed_columns: Iterable[nn.Module]) -> None:
    """`unfed_columns` are the column linears of a plan in which nothing splits the activations."""
    names = {module: name for name, module in model.named_modules()}
    for module in modules:
        if isinstance(module, _DROPOUTS + _BATCH_NORMS):
            (_StockDropout if isinstance(module, _DROPOUTS) else _StockBatchNorm)(scheme, module, names[module])
    if columns := [module for module in unfed_columns if scheme.outer.axes]:
        _SplitsSomewhere(scheme, columns, names)


class _Guard(Wrapper):
    def __init__(self, scheme: Scheme, module: nn.Module, name: str) -> None:
        self.scheme, self.path = scheme, name
        self.seen: set[Axes] = set()  # the axes that split its input, at each of its uses
        self.first_pass = 0  # the number of the forward pass in which the values first showed those axes
        super().__init__(module)

    def split_axes(self, x: Tensor) -> Axes:
        comm = self.scheme.comm
        if len(self.seen) == 1 and comm.passes > self.first_pass:
            return next(iter(self.seen))
        if (found := partial.axes_of_parts(comm, x)) is None:
            return ()
        self.first_pass = self.first_pass if self.seen else comm.passes
        self.seen.add(axes := tuple(axis for axis in comm.topology.names if axis in found))
        return axes


class _StockDropout(_Guard):
    """Seeds torch's dropout so that its masks differ between shards and agree between replicas, however the ranks were
    seeded."""

    def __call__(self, input: Tensor) -> Tensor:
        if self.module.training and self.module.p:
            return _drop_outside_graph(self, input) if torch.compiler.is_compiling() else self.drop(input)
        return self.proceed((input,), {})

    def drop(self, x: Tensor) -> Tensor:
        random.refuse_capture(self.path, self.scheme.device)
        return Seeds(self.scheme, self.split_axes(x), always=True).call(self.__wrapped__, (x,), {})


_drop_outside_graph = _compat.disable_compiler(_StockDropout.drop)


class _StockBatchNorm(_Guard):
    def __call__(self, input: Tensor) -> Tensor:
        uses_batch = self.module.training or self.module.running_mean is None
        if uses_batch and not torch.compiler.is_compiling() and self.split_axes(input):
            raise ValueError(
                f"{self.path}: expected a whole input, since {type(self.module).__name__} takes statistics over all "
                "tokens, got this rank's part. Move it outside the plan's Split and Gather, or call it in eval mode."
            )
        return self.proceed((input,), {})


class _SplitsSomewhere:
    """Refuses a whole input to a column linear, which would take it for a shard and repeat it for every rank. The
    model's own code, or its caller, may do the splitting."""

    def __init__(self, scheme: Scheme, columns: list[nn.Module], names: dict[nn.Module, str]) -> None:
        self.scheme, self.paths, self.settled = scheme, {column: names[column] for column in columns}, False
        self.earlier_splits = scheme.comm.splits
        for column in columns:
            column.register_forward_pre_hook(self)

    def __call__(self, column: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or self.settled or not args or _compat.in_backward():
            return
        comm, x = self.scheme.comm, args[0]
        if comm.splits != self.earlier_splits or random.capturing(self.scheme.device):
            self.settled = True
        elif (axes := partial.axes_of_parts(comm, x)) == frozenset():
            raise ValueError(
                f"{self.paths[column]}: expected an input in {self.scheme.outer}, got the same whole tensor on every "
                "rank. Give the plan a Split and a Gather entry, or use Grid('1d', sequence_parallel=False)."
            )
        else:
            self.settled = axes is not None
