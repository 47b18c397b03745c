"""Finds out how the ranks' tensors at a module's input or output make up the dense model's tensor.

Our own layers state their layouts. For any other module the ranks' shapes tell: they must be those of the tokens that
were split last, or of the heads or features of the attention or MLP around the module.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp._core import partial
from fusedtp._core.layout import Layout, local_shapes, whole_shape
from fusedtp._core.libraries import adapted
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Cut, Ragged, Span
from fusedtp._core.wrappers import unwrapped, wrappers_of
from fusedtp.convert.block import is_block, linears_in
from fusedtp.convert.regions import GatherInput, GatherOutput, PadRows, SplitInput, WholeForward
from fusedtp.nn.classifier import Classifier, WholeHead
from fusedtp.nn.dropout import Dropout
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.grouped import LocalColumnLinear
from fusedtp.nn.linear import ColumnLinear, RowLinear
from fusedtp.nn.loss import CrossEntropyLoss
from fusedtp.nn.module import GridModule
from fusedtp.nn.norm import HeadsNorm

Shapes = tuple[tuple[int, ...], ...]  # by rank
Spans = tuple[Span, ...]
Features = tuple[Spans, ...]  # by rank


@dataclass(frozen=True)
class Part:
    """How the ranks' tensors make up a dense one. They are the blocks, in `sharding`, of a tensor of this `shape`. For
    some dimensions, `orders` lists which spans of the dense tensor that tensor holds. Spans repeat for heads that
    several ranks share, and for padding."""

    layout: Layout
    shape: tuple[int, ...]
    sharding: tuple[Cut, ...]
    orders: tuple[tuple[int, Spans], ...] = ()

    def gather(self, x: Tensor) -> Tensor:
        """Makes the dense tensor. A repeated element is taken from its first position, and its gradient goes there
        alone, so that it counts once."""
        self.layout.consume(x)
        y = self.layout.comm.redistribute(x, self.shape, self.sharding, ((),) * x.dim())
        for dim, spans in self.orders:
            y = y.index_select(dim, _indices(spans, y.device)[1])
        return self.layout.scheme.whole.leave(y)

    def split(self, y: Tensor) -> Tensor:
        self.layout.scheme.whole.consume(y)
        for dim, spans in self.orders:
            y = y.index_select(dim, _indices(spans, y.device)[0])
        return self.layout.leave(self.layout.comm.redistribute(y, self.shape, ((),) * y.dim(), self.sharding))


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _indices(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor]:
    """The dense index of each position, and the first position of each dense index."""
    order = [index for start, length in spans for index in range(start, start + length)]
    first = {index: position for position, index in reversed(list(enumerate(order)))}
    return torch.tensor(order, device=device), torch.tensor([first[i] for i in range(len(first))], device=device)


def _length(spans: Spans) -> int:
    return sum(length for _, length in spans)


def _linear(module: nn.Module) -> Any:
    """Our linear that the module is, or that it adapts. None for any other module."""
    layer = adapted(module)
    return layer if isinstance(layer, ColumnLinear | RowLinear) and not isinstance(layer, WholeHead) else None


class Finder:
    """Finds the layouts of one module's tensors. `ancestors` start with its parent. `on_shards` has the modules of a
    derived plan that run on sharded activations."""

    def __init__(
        self, scheme: Scheme, module: nn.Module, ancestors: Sequence[nn.Module], on_shards: Collection[nn.Module]
    ) -> None:
        module = unwrapped(module)
        self.module, self.layer = module, _linear(module) or module
        self.scheme = self.layer.scheme if isinstance(self.layer, GridModule) else scheme
        self.block = next(filter(is_block, (module, *ancestors)), None)
        self.linears = list(linears_in(self.block)) if self.block else []
        kinds = set(map(type, wrappers_of(self.block))) if self.block and self.block is not module else set()
        self.gathers, self.reorders = GatherInput in kinds, PadRows in kinds or not scheme.trusted
        runs_whole = any(type(each) is WholeForward for ancestor in ancestors for each in wrappers_of(ancestor))
        outside = scheme.trusted and module not in on_shards and self.block is None
        self.is_whole = runs_whole or outside or isinstance(module, WholeHead)
        ends: dict[type, str] = {SplitInput: "input", GatherOutput: "output"}
        self.whole_sides = {ends.get(type(each)) for each in wrappers_of(module)}
        # Which dimension held the heads in earlier calls, for a call whose shapes do not tell.
        self.head_dims: dict[tuple[str, str], int] = {}

    def find(self, side: str, name: str, x: Tensor, shapes: Shapes, first: Shapes) -> Part | None:
        """How the ranks' tensors `x` make up the dense one, or None if each is whole. `first` has the shapes of the
        module's first input or output. All ranks call this together."""
        if self.is_whole or side in self.whole_sides or len(shapes[0]) < 2:
            return None
        if isinstance(self.layer, GridModule) and not isinstance(self.layer, Dropout):
            return self._stated(side == "input", shapes) if shapes is first or type(self.layer) is HeadsNorm else None
        is_activation = side == "output" or shapes == first or len(first[0]) == 2  # masks and positions are whole
        is_activation |= bool(self.block) and not self._has_split_tokens(first)  # as the residual in BERT's outputs
        outer = self._outer(shapes) if is_activation and self._has_split_tokens(shapes) else None
        if outer and side == "input" and shapes is not first and not self._may_differ(x, shapes):
            outer = None  # an encoder's output may be as long as a rank's part of the decoder's tokens
        inner = self._inner(side, name, x, shapes) if self.block and (outer is None or x.dim() > 3) else None
        is_known = self.scheme.current.is_split or self.scheme.trusted or isinstance(self.layer, Dropout)
        return inner or (outer if outer and (is_known or self._may_differ(x, shapes)) else self._of_bias(x, shapes))

    def _of_bias(self, x: Tensor, shapes: Shapes) -> Part | None:
        """The layout of a bias `[1, heads, queries, keys]`, which T5's layers pass on to each other."""
        rows = [m for m in self.module.modules() if isinstance(m, RowLinear) and m.head_dim] if x.dim() == 4 else []
        # With sizes of 0, no dimension is taken for a head's features, so only the cut by heads is listed.
        parts = [self._of_features(shapes, *cut) for cut in self._cuts(rows[:1], (0,) * 4)]
        return parts[0] if parts and parts[0] and self._may_differ(x, shapes) else None

    def _stated(self, is_input: bool, shapes: Shapes) -> Part | None:
        layer, scheme = self.layer, self.scheme
        if isinstance(layer, ColumnLinear | RowLinear) and is_input == isinstance(layer, RowLinear):
            return self._of_features(shapes, -1, self._features(layer))
        if isinstance(layer, LocalColumnLinear):
            return self._of_replicas(shapes)
        if isinstance(layer, HeadsNorm):
            return self._of_features(shapes, -1, layer.spans_by_rank())
        if isinstance(layer, CrossEntropyLoss):
            return self._part(scheme.inner, shapes, scheme.inner.sharding(len(shapes[0]))) if is_input else None
        takes_whole = isinstance(layer, Embedding) or hasattr(layer, "patch_size")
        gives_whole = isinstance(layer, Classifier) or getattr(layer, "target", None) is scheme.whole
        return None if (takes_whole if is_input else gives_whole) else self._outer(shapes)

    def _features(self, layer: Any) -> Features:
        return tuple(layer.inner_spans(rank) for rank in range(self.scheme.comm.group.size()))

    def _may_differ(self, x: Tensor, shapes: Shapes) -> bool:
        """Whether the ranks' values are consistent with being shards. It waits for the device."""
        return len(set(shapes)) > 1 or partial.axes_of_parts(self.scheme.comm, x) != frozenset()

    def _rows_of(self, total: int) -> list[Spans] | None:
        """The rows of `[batch * sequence, features]` that each rank of a 1D grid has, with or without padding,
        whichever gives this `total` of rows. None if neither does, or if the sequence is not split."""
        comm, axes = self.scheme.comm, self.scheme.outer.axes
        if len(self.scheme.current.tokens) != 2 or not axes or axes != self.scheme.outer.sequence:
            return None
        (batch, length), ranks = self.scheme.current.tokens, range(comm.group.size())
        own = [comm.topology.spans(axes, length, rank)[0] for rank in ranks]
        rows = [tuple((sample * length + start, count) for sample in range(batch)) for start, count in own]
        most = max(map(_length, rows))
        padded = [(*spans, *[(0, 1)] * (most - _length(spans))) for spans in rows]
        return next((each for each in (rows, padded) if sum(map(_length, each)) == total), None)

    def _has_split_tokens(self, shapes: Shapes) -> bool:
        comm, outer, dims = self.scheme.comm, self.scheme.outer, len(shapes[0])
        if dims == 2 and len(self.scheme.current.tokens) == 2:
            return self._rows_of(sum(shape[0] for shape in shapes)) is not None
        found, count = whole_shape(comm.topology, outer.sharding(dims), shapes), min(len(self.scheme.current.tokens), 2)
        return 0 < count < dims and found[:count] == self.scheme.current.tokens[:count]

    def _outer(self, shapes: Shapes) -> Part | None:
        outer = self.scheme.outer
        if len(shapes[0]) == 2 and (rows := self._rows_of(sum(shape[0] for shape in shapes))):
            return self._part(outer, shapes, ((), ()), (0, outer.axes[0], rows))
        return self._part(outer, shapes, outer.sharding(len(shapes[0]))) if outer.axes else None

    def _of_features(self, shapes: Shapes, dim: int, features: Features) -> Part | None:
        inner, dims = self.scheme.inner, len(shapes[0])
        ragged: list[Any] = [(dim % dims, inner.features[0], features)] if inner.features else []
        if dims == 2 and self.reorders and (rows := self._rows_of(shapes[0][0])):  # they were gathered rank by rank
            ragged.append((0, None, [tuple(itertools.chain(*rows))] * len(shapes)))
        return self._part(inner, shapes, inner.sharding(dims, ()), *ragged)

    def _of_replicas(self, shapes: Shapes) -> Part | None:
        """The layout of a tensor that every rank has whole but uses only for its own heads, so that its gradient is a
        sum."""
        return self._of_features(shapes, -1, (((0, shapes[0][-1]),),) * len(shapes))

    def _part(self, layout: Layout, shapes: Shapes, sharding: Any, *ragged: Any) -> Part | None:
        """The `Part` for this sharding, or None if the ranks' shapes do not fit it. Each of `ragged` is a dimension,
        the axis that splits it or None, and the spans that each rank has of it."""
        scheme, topology, cuts, orders = self.scheme, self.scheme.comm.topology, list(sharding), []
        shape = list(whole_shape(topology, tuple(cuts), shapes))
        for dim, axis, by_rank in ragged:
            along_axis = list({topology.coordinate(rank, axis): spans for rank, spans in enumerate(by_rank)}.values())
            lengths = list(map(_length, along_axis))
            starts = itertools.accumulate(lengths, initial=0)
            blocks = tuple(((start, length),) for start, length in zip(starts, lengths, strict=False))
            shape[dim], cuts[dim] = sum(lengths), Ragged(axis, blocks) if axis else ()
            spans = tuple(itertools.chain(*along_axis))
            if any(start != sum(before) for before, (start, _) in itertools.pairwise([(0, 0), *spans])):
                orders.append((dim, spans))
        if local_shapes(topology, tuple(cuts), tuple(shape)) != shapes:
            return None
        batch = scheme.current.batch
        if scheme.in_model and batch != shape[0] == scheme.padded(batch):  # the padding repeats the last sample
            orders.append((0, ((0, batch), *[(batch - 1, 1)] * (shape[0] - batch))))
        return Part(layout, tuple(shape), tuple(cuts), tuple(orders))

    def _inner(self, side: str, name: str, x: Tensor, shapes: Shapes) -> Part | None:
        # Of a block's own tensors, only attention weights are split by heads.
        if self.block is self.module and (side == "input" or x.dim() != 4):
            return None
        # A tensor that is a view of a projection's output has that projection's heads.
        storage = x.untyped_storage()
        projected = self.scheme.current.projected
        sources = [m for m in self.linears if m in projected and projected[m][1].untyped_storage() is storage]
        # For each candidate, its split dimension, and whether all ranks have the same features.
        found: dict[Part, tuple[int, bool]] = {}
        for layers in (sources, self.linears):
            for dim, features in self._cuts(layers, shapes[0]) if not found else ():
                if part := self._of_features(shapes, dim, features):
                    found[part] = dim, len(set(features)) == 1
        if (found or self.gathers) and not self._may_differ(x, shapes):
            found = {part: facts for part, facts in found.items() if facts[1]}
        if not found:
            return self._in_gathering_block(x, shapes) if self.gathers else None
        # There are as many heads as tokens, so the strides must tell.
        if len({dim for dim, _ in found.values()}) > 1 and min(x.shape[1:3]) > 1:
            self.head_dims[side, name] = self.head_dims.get((side, name), 1 if x.stride(1) < x.stride(2) else 2)
        if len(found) > 1:
            earlier = self.head_dims.get((side, name), self.head_dims.get(("input", "[0][0]")))
            found = {part: facts for part, facts in found.items() if facts[0] == earlier}
        if len(found) != 1:
            raise ValueError(f"its {side} of shapes {list(shapes)} may be split in several ways")
        [(part, (self.head_dims[side, name], _))] = found.items()
        return part

    def _in_gathering_block(self, x: Tensor, shapes: Shapes) -> Part | None:
        if self.scheme.outer.axes or any(p.dim() for p in self.module.parameters()):
            differs = len(set(shapes)) > 1 or partial.axes_of_parts(self.scheme.comm, x)
            return None if differs else self._of_replicas(shapes)
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError("nothing tells whether the ranks use its tensors alike")
        return None

    def _cuts(self, layers: Sequence[Any], shape: Sequence[int]) -> list[tuple[int, Features]]:
        """The dimensions of a tensor of this shape that may hold the layers' features or heads, each with the spans
        that the ranks would have of it."""
        found = []
        for layer in layers:
            features = self._features(layer)
            found += [] if len(shape) == 4 and layer.head_dim else [(-1, features)]
            for size in {shape[-1], layer.head_dim} - {None, 0} if len(shape) == 4 else ():
                if not any(start % size or length % size for spans in features for start, length in spans):
                    heads = tuple(tuple((start // size, length // size) for start, length in each) for each in features)
                    is_weights = size != shape[-1] or self.block is self.module  # [batch, heads, queries, keys]
                    found += [(1, heads)] if is_weights else [(1, heads), (2, heads)]
        return found
