"""Computes which part of a tensor each rank holds, and what must be sent to change that. Nothing here communicates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Axes = tuple[str, ...]
Span = tuple[int, int]  # start, length


@dataclass(frozen=True)
class Ragged:
    """A split of one dimension that is not in plain chunks, as into whole heads. The rank at coordinate i of `axis`
    holds the spans `spans[i]`, concatenated. With `overlaps`, several ranks may hold the same element."""

    axis: str
    spans: tuple[tuple[Span, ...], ...]
    overlaps: bool = False


# How one dimension is split. With axes, the first chunks it, the second chunks each of those chunks, and so on.
Cut = Axes | Ragged
Sharding = tuple[Cut, ...]  # a cut for each dimension of a tensor
Cuts = tuple[Axes, ...]  # a sharding without a ragged cut


class Route(NamedTuple):
    """One rank's arguments of the native `route` operator. csrc/schedules/route.h explains them."""

    shape: list[int]
    sends: list[int]
    receives: list[int]
    summed: bool
    pair_numel: int


def unsplit(dims: int) -> Cuts:
    """The sharding of a tensor of `dims` dimensions that is whole on every rank."""
    return ((),) * dims


def chunk(size: int, parts: int, index: int) -> Span:
    """The span of chunk `index`, in the sizes that `torch.chunk` gives. Chunks past the end are empty."""
    if size % parts == 0:
        return index * (size // parts), size // parts
    step = (size + parts - 1) // parts
    start = min(index * step, size)
    return start, min(step, size - start)


def chunk_sizes(size: int, parts: int) -> list[int]:
    return [chunk(size, parts, index)[1] for index in range(parts)]


def share(count: int, parts: int, index: int) -> Span:
    """The span of part `index` when `count` items are divided as evenly as possible: 4 in 3 parts gives 2, 1, 1."""
    each, extra = count // parts, count % parts
    return index * each + min(index, extra), each + (index < extra)


def grouped_heads(heads: int, group: int, parts: int, index: int) -> tuple[list[int], int]:
    """For grouped-query attention with `heads` query heads, `group` of them to a key head, split over `parts` ranks.

    Returns the key heads that rank `index` needs, and how many of its query heads each serves. To keep that number
    equal, a key head may be listed several times."""
    first, count = share(heads, parts, index)
    runs = {key: len(list(run)) for key, run in itertools.groupby(q // group for q in range(first, first + count))}
    each = math.gcd(*runs.values())
    return [key for key, run in runs.items() for _ in range(run // each)], each


def merged(spans: Iterable[Span]) -> tuple[Span, ...]:
    """The same elements in the same order, with each run of neighbouring spans as one."""
    found: list[Span] = []
    for start, length in spans:
        if found and sum(found[-1]) == start:
            start, length = found[-1][0], found.pop()[1] + length
        found.append((start, length))
    return tuple(found)


@dataclass(frozen=True)
class Topology:
    """Ranks arranged along named axes, and numbered in row-major order. An axis that is not listed has size 1."""

    names: Axes
    sizes: tuple[int, ...]

    def size(self, *axes: str) -> int:
        return math.prod([size for name, size in zip(self.names, self.sizes, strict=True) if name in axes])

    def live(self, *axes: str) -> Axes:
        """Those of `axes` that the topology lists, in the order given."""
        return tuple([axis for axis in axes if axis in self.names])

    def coordinate(self, rank: int, axis: str) -> int:
        if axis not in self.names:
            return 0
        index = self.names.index(axis)
        return rank // math.prod(self.sizes[index + 1 :]) % self.sizes[index]

    def spans(self, cut: Cut, size: int, rank: int) -> tuple[Span, ...]:
        """The parts that `rank` holds of a dimension of length `size`. Only a ragged cut gives more than one."""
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

    def route(self, rank: int, shape: Sequence[int], source: Sharding, target: Sharding, partial: Axes) -> Route:
        """What `rank` sends and receives to take a tensor from the sharding `source` to `target`, and to sum it over
        the `partial` axes. Nothing is sent along an axis over which the source is replicated."""
        split = [axis for cut in source for axis in ((cut.axis,) if isinstance(cut, Ragged) else cut)]
        replicated = [axis for axis in self.names if axis not in split and axis not in partial]

        def common(sender: int, receiver: int) -> list[tuple[tuple[int, int, int], ...]]:
            if any([self.coordinate(sender, a) != self.coordinate(receiver, a) for a in replicated]):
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

        is_local = not partial  # every rank already holds all that it will need
        pair_numel = 1
        for have, want, size in zip(source, target, shape, strict=True):
            refines = isinstance(have, tuple) and isinstance(want, tuple) and want[: len(have)] == have
            is_local = is_local and (refines or have == () or have == want)
            pair_numel *= min(self._widest(have, size), self._widest(want, size))
        summed = bool(partial) or any([isinstance(cut, Ragged) and cut.overlaps for cut in source])
        return Route(self.local_shape(target, shape, rank), sends, receives, summed, 0 if is_local else pair_numel)

    def _widest(self, cut: Cut, size: int) -> int:
        if isinstance(cut, Ragged):
            return max([sum([length for _, length in spans]) for spans in cut.spans])
        return self.extent(cut, size, 0)


def _overlaps(have: Sequence[Span], want: Sequence[Span]) -> list[tuple[int, int, int]]:
    """Where the spans intersect, each as (offset in the joined `have`, offset in the joined `want`, length)."""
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
    """The cut of a dimension made of `sections`, such as fused queries, keys and values, each of which is split over
    `axes` separately. With `head_dim`, every rank gets whole heads."""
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

    def spans_at(index: int) -> tuple[Span, ...]:
        spans, offset = [], 0
        for length in lengths:
            start, count = share(length // head_dim, parts, index) if head_dim else chunk(length, parts, index)
            spans.append((offset + start * (head_dim or 1), count * (head_dim or 1)))
            offset += length
        return tuple(spans)

    spans = tuple([spans_at(index) for index in range(parts)])
    plain = parts == 1 or spans == tuple([(chunk(size, parts, index),) for index in range(parts)])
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
