"""Runs the own forward of an attention or MLP module, a *block*, on a grid. Each call depends only on its arguments,
so checkpointing can repeat it."""

from __future__ import annotations

from collections.abc import Iterator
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
from fusedtp.nn.classifier import WholeHead
from fusedtp.nn.grouped import LocalColumnLinear
from fusedtp.nn.linear import ColumnLinear, RowLinear, project
from fusedtp.plan import Block


def linears_in(module: nn.Module) -> Iterator[Any]:
    """Yields the module's split linears, without their adapters, and without those of another block inside it."""
    for child in map(adapted, module.children()):
        if isinstance(child, ColumnLinear | RowLinear):
            yield from [] if isinstance(child, WholeHead) else [child]
        elif not _both_kinds(inner := list(linears_in(child))):
            yield from inner


def is_block(module: nn.Module) -> bool:
    return _both_kinds(list(linears_in(module)))


def _both_kinds(layers: list[nn.Module]) -> bool:
    return all(any(isinstance(layer, kind) for layer in layers) for kind in (ColumnLinear, RowLinear))


class BlockForward(GridWrapper):
    """Computes the block's first projections on one all-gather, cuts its masks to this rank's samples, and gives each
    rank a seed of its own. With equal seeds all ranks' heads would get one dropout mask, and ranks with different
    numbers of heads would put their generators out of step.

    The block's own code reshapes by the sizes of its input. So it is given a placeholder with the sizes of the inner
    layout, and the projections get the real input back from `unmask`.
    """

    def __init__(self, scheme: Scheme, module: nn.Module, block: Block, heads: HeadShare) -> None:
        self.per_sample, self.reads, self.heads = block.per_sample if scheme.inner.batch else (), block.reads, heads
        self.context, self.narrows = block.context, block.narrow_input
        self.layers = [cast(ColumnLinear, adapted(module.get_submodule(name))) for name in block.reads]
        for layer in [layer for layer in linears_in(module) if isinstance(layer, LocalColumnLinear) and self.layers]:
            layer.register_forward_pre_hook(self.expect_context)
        self.readers: list[nn.Module] = []
        self.placeholder: Tensor | None = None
        self.seeds = Seeds(scheme, scheme.comm.topology.names)
        if not scheme.outer.axes:  # what follows the last row linear is whole, so all ranks must draw it alike
            for row in [row for row in linears_in(module) if isinstance(row, RowLinear)][-1:]:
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
        for name in self.context:
            if (value := self.arguments.get(call, name)) is not None:
                call = self.arguments.put(call, name, self._summed(value))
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
        if self.narrows:
            own = sum([length for _, length in self.layers[0].inner_spans(scheme.comm.rank)])
            width = width * own // self.layers[0].out_features
        if scheme.outer.axes or self.narrows or self.context:
            current.masked = self._placeholder(x, (*tokens, width)), x
            call = self.arguments.put(call, name, current.masked[0])
        try:
            return self.seeds.run(self, call)
        finally:
            current.masked = earlier
            for layer in self.layers:
                current.projected.pop(layer, None)

    def _summed(self, context: Tensor) -> Tensor:
        """Returns the tensor with a backward that sums its gradient. The layers of a pass share that all-reduce."""
        current, axes = self.scheme.current, self.scheme.inner.axes
        if torch.compiler.is_compiling() or not (current.running and torch.is_grad_enabled()):
            return self.scheme.comm.replicated([context], axes)[0]
        if context not in current.summed:
            current.summed[context] = self.scheme.comm.replicated([context], axes)[0]
        return current.summed[context]

    def expect_context(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.unmask(module, args):
            raise ValueError(f"{self.op}: expected a tensor as {self.context[0]}, as in the plan's trial, got None")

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
