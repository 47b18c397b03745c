"""Which part of a tensor each rank holds, and what must travel to change that. Arithmetic only."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Axes = tuple[str, ...]
Span = tuple[int, int]  # start, length


@dataclass(frozen=True)
class Ragged:
    """A dimension that is not cut into plain chunks: `spans[i]` is what place i on `axis` holds, in order."""

    axis: str
    spans: tuple[tuple[Span, ...], ...]
    overlaps: bool = False


Cut = Axes | Ragged  # of one dimension: the axes that chunk it, the first one coarsest
Sharding = tuple[Cut, ...]


def chunk(size: int, parts: int, index: int) -> Span:
    """Block `index` in `torch.chunk`'s sizes. Blocks past the end are empty."""
    if size % parts == 0:
        return index * (size // parts), size // parts
    step = (size + parts - 1) // parts
    start = min(index * step, size)
    return start, min(step, size - start)


def chunk_sizes(size: int, parts: int) -> list[int]:
    return [chunk(size, parts, index)[1] for index in range(parts)]


def share(count: int, parts: int, index: int) -> Span:
    """Block `index` of whole items spread as evenly as can be: 4 on 3 gives 2, 1, 1."""
    each, extra = count // parts, count % parts
    return index * each + min(index, extra), each + (index < extra)


def grouped_heads(heads: int, group: int, parts: int, index: int, fused: bool = False) -> tuple[list[int], int]:
    """The key heads that a share of the query heads reads, and how many queries each serves. If they are read
    unequally often, some are listed several times. With `fused`, those of a projection to queries, keys and values."""
    first, count = share(heads, parts, index)
    runs = {key: len(list(run)) for key, run in itertools.groupby(q // group for q in range(first, first + count))}
    each = math.gcd(*runs.values())
    keys = [key for key, run in runs.items() for _ in range(run // each)]
    if fused:
        keys = [
            *range(first, first + count),
            *[start + key for start in (heads, heads + heads // group) for key in keys],
        ]
    return keys, each


@dataclass(frozen=True)
class Topology:
    """Ranks numbered along named axes, the last one fastest. An axis that is not listed has size 1."""

    names: Axes
    sizes: tuple[int, ...]

    def size(self, *axes: str) -> int:
        return math.prod([size for name, size in zip(self.names, self.sizes, strict=True) if name in axes])

    def live(self, *axes: str) -> Axes:
        return tuple([axis for axis in axes if axis in self.names])

    def coordinate(self, rank: int, axis: str) -> int:
        if axis not in self.names:
            return 0
        index = self.names.index(axis)
        return rank // math.prod(self.sizes[index + 1 :]) % self.sizes[index]

    def spans(self, cut: Cut, size: int, rank: int) -> tuple[Span, ...]:
        if isinstance(cut, Ragged):
            return cut.spans[self.coordinate(rank, cut.axis)]
        start = 0
        for axis in cut:
            offset, size = chunk(size, self.size(axis), self.coordinate(rank, axis))
            start += offset
        return ((start, size),)

    def extent(self, cut: Cut, size: int, rank: int) -> int:
        return sum([length for _, length in self.spans(cut, size, rank)])

    def local_shape(self, sharding: Sharding, shape: Sequence[int], rank: int) -> list[int]:
        return [self.extent(cut, size, rank) for cut, size in zip(sharding, shape, strict=True)]

    def route(self, rank: int, shape: Sequence[int], source: Sharding, target: Sharding, partial: Axes) -> Any:
        """The arguments of the native `route` operator for one rank. Terms are added over the `partial` axes. Along
        any other axis that does not split `source`, ranks hold copies, and each uses its own."""
        distinct = [axis for cut in source for axis in ((cut.axis,) if isinstance(cut, Ragged) else cut)] + list(
            partial
        )
        copied = [axis for axis in self.names if axis not in distinct]

        def common(sender: int, receiver: int) -> list[tuple[tuple[int, int, int], ...]]:
            if any([self.coordinate(sender, a) != self.coordinate(receiver, a) for a in copied]):
                return []
            by_dimension = [
                _overlaps(self.spans(have, size, sender), self.spans(want, size, receiver))
                for have, want, size in zip(source, target, shape, strict=True)
            ]
            return list(itertools.product(*by_dimension))

        sends: list[int] = []
        receives: list[int] = []
        for peer in range(math.prod(self.sizes)):
            for block in common(rank, peer):
                sends += [peer] + [side[0] for side in block] + [side[2] for side in block]
            for block in common(peer, rank):
                receives += [peer] + [side[1] for side in block] + [side[2] for side in block]

        stays = not partial
        pair_numel = 1
        for have, want, size in zip(source, target, shape, strict=True):
            refines = isinstance(have, tuple) and isinstance(want, tuple) and want[: len(have)] == have
            stays = stays and (refines or have == () or have == want)
            pair_numel *= min(self._widest(have, size), self._widest(want, size))
        summed = bool(partial) or any([isinstance(cut, Ragged) and cut.overlaps for cut in source])
        return self.local_shape(target, shape, rank), sends, receives, summed, 0 if stays else pair_numel

    def _widest(self, cut: Cut, size: int) -> int:
        if isinstance(cut, Ragged):
            return max([sum([length for _, length in spans]) for spans in cut.spans])
        return self.extent(cut, size, 0)


def _overlaps(have: Sequence[Span], want: Sequence[Span]) -> list[tuple[int, int, int]]:
    """The shared stretches, each as (offset among `have`, offset among `want`, length)."""
    found, have_offset = [], 0
    for have_start, have_length in have:
        want_offset = 0
        for want_start, want_length in want:
            start = max(have_start, want_start)
            length = min(have_start + have_length, want_start + want_length) - start
            if length > 0:
                found.append((have_offset + start - have_start, want_offset + start - want_start, length))
            want_offset += want_length
        have_offset += have_length
    return found


def cut_sections(
    op: str, topology: Topology, axes: Axes, size: int, sections: int | Sequence[int] | None, head_dim: int | None
) -> Cut:
    """Cuts each section of a dimension on its own, in whole heads if `head_dim` is given."""
    if sections is None and head_dim is None:
        return axes
    if isinstance(sections, int):
        if sections < 1 or size % sections:
            raise ValueError(f"{op}: expected sections to divide the {size} features, got {sections}")
        sections = [size // sections] * sections
    lengths = [size] if sections is None else list(sections)
    if sum(lengths) != size or min(lengths) < 1:
        raise ValueError(f"{op}: expected positive sections that add up to {size} features, got {lengths}")
    parts = topology.size(*axes)
    if head_dim is not None:
        _check_heads(op, lengths, head_dim, parts)

    def spans_at(place: int) -> tuple[Span, ...]:
        spans, offset = [], 0
        for length in lengths:
            start, count = share(length // head_dim, parts, place) if head_dim else chunk(length, parts, place)
            spans.append((offset + start * (head_dim or 1), count * (head_dim or 1)))
            offset += length
        return tuple(spans)

    spans = tuple([spans_at(place) for place in range(parts)])
    plain = parts == 1 or spans == tuple([(chunk(size, parts, place),) for place in range(parts)])
    return axes if plain else Ragged(axes[0], spans)


def _check_heads(op: str, lengths: list[int], head_dim: int, parts: int) -> None:
    if head_dim < 1 or any([length % head_dim for length in lengths]):
        raise ValueError(f"{op}: expected head_dim to divide {lengths} features, got {head_dim}")
    heads = [length // head_dim for length in lengths]
    if min(heads) < parts:
        raise ValueError(f"{op}: expected at least one head for each of {parts} ranks, got {min(heads)} heads")
    if min(heads) != max(heads) and any([count % parts for count in heads]):
        raise ValueError(
            f"{op}: sections of {heads} heads would part queries from their keys on {parts} ranks. "
            f"Expected head counts that are equal, or that {parts} divides."
        )
