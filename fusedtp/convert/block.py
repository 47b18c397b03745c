"""Runs an attention or MLP module's own forward on a grid, from its arguments alone, so it can be recomputed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.libraries import adapted
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Arguments, Call, Wrapper
from fusedtp.convert.seeds import EndOfSeeds, Seeds
from fusedtp.convert.split_gather import samples
from fusedtp.nn.linear import RowLinear, project


class BlockForward(Wrapper):
    """Runs the block's first projections on one gather, cuts its masks, and gives it a seed for each rank. Equal seeds
    would give every rank's heads one dropout mask, and uneven heads would put the ranks' generators out of step."""

    def __init__(self, scheme: Scheme, module: nn.Module, reads: Sequence[str], per_sample: Sequence[str]) -> None:
        self.scheme, self.arguments = scheme, Arguments(module)
        self.per_sample = per_sample if scheme.inner.batch else ()
        children: list[Any] = [module.get_submodule(name) for name in reads]
        self.children = children
        self.layers: list[Any] = [adapted(child) for child in children]
        self.swap: list[Tensor] = []
        self.seeds = Seeds(scheme, scheme.comm.topology.names)
        for child in dict.fromkeys(children + self.layers):  # unloading an adapter puts its layer in its place
            child.register_forward_pre_hook(self.unmask, prepend=True)
        if not scheme.outer.axes:  # what follows the last row linear is whole, and must be drawn alike
            rows = [adapted(child) for child in module.children()]
            for row in [row for row in rows if isinstance(row, RowLinear)][-1:]:
                EndOfSeeds(self.seeds, row)
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call: Call = args, kwargs
        for name in self.per_sample:
            if (value := self.arguments.get(call, name)) is not None:
                call = self.arguments.put(call, name, self._own_samples(name, value))
        if not self.layers:
            return self.seeds.run(self, call)
        x: Any = args[0] if args else kwargs.get(self.arguments.names[0])
        scheme, width, unit = self.scheme, self.layers[0].in_features, fsdp_unit()
        if any([isinstance(module, unit) for module in self.children + self.layers]):  # gathered only when called
            shape = scheme.outer.enter("Block", x, (width, scheme.outer.features), least_dims=2)
            tokens = scheme.comm.topology.local_shape(scheme.inner.sharding(len(shape)), shape, scheme.comm.rank)[:-1]
        else:
            for layer, output in zip(self.layers, project(self.layers, x), strict=True):
                layer.scheme.current.projected[layer], tokens = (x, output), output.shape[:-1]
        if scheme.outer.axes:  # the block reads this for its shape. Should it use the values, NaN makes that known
            self.swap[:] = x.new_full((), torch.nan).expand(*tokens, width), x
            call = self.arguments.put(call, self.arguments.names[0], self.swap[0])
        try:
            return self.seeds.run(self, call)
        finally:
            self.swap.clear()
            for layer in self.layers:
                layer.scheme.current.projected.pop(layer, None)

    def unmask(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (self.swap[1], *args[1:]) if self.swap and args and args[0] is self.swap[0] else None

    def _own_samples(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple([self._own_samples(name, item) for item in value])
        if not isinstance(value, Tensor):
            raise TypeError(
                f"Block: on a grid that splits the batch, expected {name} to be a tensor, got {type(value).__name__}"
            )
        batch = self.scheme.padded(value.shape[0]) if self.scheme.in_model else value.shape[0]
        return value if value.shape[0] == 1 else samples(value, *self.scheme.comm.span(self.scheme.inner.batch, batch))
