"""Runs the own forward of an attention or MLP module, a *block*, on a grid. Each call depends only on its arguments,
so checkpointing can repeat it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.libraries import adapted
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Call, GridWrapper
from fusedtp.convert.regions import samples
from fusedtp.convert.seeds import EndOfSeeds, Seeds
from fusedtp.derive.shares import HeadShare
from fusedtp.nn.linear import ColumnLinear, RowLinear, project


class BlockForward(GridWrapper):
    """Computes the block's first projections on one all-gather, cuts its masks to this rank's samples, and gives each
    rank a seed of its own. With equal seeds all ranks' heads would get one dropout mask, and ranks with different
    numbers of heads would put their generators out of step.

    The block's own code reshapes by the sizes of its input. So it is given a placeholder with the sizes of the inner
    layout, and the projections get the real input back from `unmask`.
    """

    def __init__(
        self, scheme: Scheme, module: nn.Module, reads: Sequence[str], per_sample: Sequence[str], heads: HeadShare
    ) -> None:
        self.per_sample, self.reads, self.heads = per_sample if scheme.inner.batch else (), reads, heads
        self.layers = [cast(ColumnLinear, adapted(module.get_submodule(name))) for name in reads]
        self.readers: list[nn.Module] = []
        self.placeholder: Tensor | None = None
        self.seeds = Seeds(scheme, scheme.comm.topology.names)
        if not scheme.outer.axes:  # what follows the last row linear is whole, so all ranks must draw it alike
            for row in [row for row in map(adapted, module.children()) if isinstance(row, RowLinear)][-1:]:
                EndOfSeeds(self.seeds, row)
        super().__init__(scheme, module)
        self.hook_readers()

    def hook_readers(self) -> None:
        """Gives the real input to the projections, and to the adapters around them. Call it again for new adapters."""
        readers = list(dict.fromkeys([*map(self.module.get_submodule, self.reads), *self.layers]))
        for reader in [reader for reader in readers if reader not in self.readers]:
            reader.register_forward_pre_hook(self.unmask, prepend=True)
        self.readers = readers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call: Call = args, kwargs
        for name in self.per_sample:
            if (value := self.arguments.get(call, name)) is not None:
                call = self.arguments.put(call, name, self._own_samples(name, value))
        if not self.layers:
            return self.seeds.run(self, call)
        scheme, name, width = self.scheme, self.arguments.names[0], self.layers[0].in_features
        x: Any = args[0] if args else kwargs.get(name)
        current = self.layers[0].scheme.current
        unit, earlier = fsdp_unit(), current.masked
        if unit and any([isinstance(module, unit) for module in self.readers]):  # its weight is there only in its call
            shape = scheme.outer.enter("Block", x, (width, scheme.outer.features), least_dims=2)
            tokens = scheme.comm.topology.local_shape(scheme.inner.sharding(len(shape)), shape, scheme.comm.rank)[:-1]
        else:
            for layer, output in zip(self.layers, project(self.layers, x), strict=True):
                current.projected[layer] = x, output
            tokens = list(output.shape[:-1])
        if scheme.outer.axes:
            current.masked = self._placeholder(x, (*tokens, width)), x
            call = self.arguments.put(call, name, current.masked[0])
        try:
            return self.seeds.run(self, call)
        finally:
            current.masked = earlier
            for layer in self.layers:
                current.projected.pop(layer, None)

    def _placeholder(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """It is NaN, which shows if the block uses its values after all. It is kept, which saves a kernel launch."""
        if torch.compiler.is_compiling():
            return x.new_full((), torch.nan).expand(shape)
        kept = self.placeholder
        if kept is None or (kept.shape, kept.dtype, kept.device) != (shape, x.dtype, x.device):
            with _compat.no_dispatch_modes(), torch.inference_mode(False):
                kept = self.placeholder = torch.full((), torch.nan, dtype=x.dtype, device=x.device).expand(shape)
        return kept

    def unmask(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        masked = self.layers[0].scheme.current.masked
        return (masked[1], *args[1:]) if masked is not None and args and args[0] is masked[0] else None

    def _own_samples(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple([self._own_samples(name, item) for item in value])
        if not isinstance(value, Tensor):
            raise TypeError(
                f"Block: on a grid that splits the batch, expected {name} to be a tensor, got {type(value).__name__}"
            )
        batch = self.scheme.padded(value.shape[0]) if self.scheme.in_model else value.shape[0]
        return value if value.shape[0] == 1 else samples(value, *self.scheme.comm.span(self.scheme.inner.batch, batch))
