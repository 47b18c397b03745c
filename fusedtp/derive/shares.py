"""Computes what one rank has of an attention or MLP module. The trial and the conversion both use these functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp._core.sharding import Span, Topology, cut_sections, grouped_heads, merged, share
from fusedtp.plan import Block, Column, Row


def has_groups(entry: Column | Row) -> bool:
    """Whether some of the linear's heads may serve a group of others, so that several ranks may need them."""
    return isinstance(entry, Column) and (entry.queries_per_head != 1 or isinstance(entry.head_dim, Sequence))


def feature_spans(entry: Any, width: int, parts: int, rank: int, op: str = "parallelize") -> tuple[Span, ...]:
    """Returns the inner features of a linear that a rank has, in order. Raises ValueError if they cannot be split.

    A head that serves a group has a span of its own, which is repeated as `grouped_heads` says."""
    if not has_groups(entry):
        line, sections = Topology(("line",), (parts,)), getattr(entry, "sections", None)
        return line.spans(cut_sections(op, line, ("line",), width, sections, entry.head_dim), width, rank)
    heads, sections = _sections(op, entry, width)
    if heads < parts:
        raise ValueError(f"{op}: expected at least one head for each of {parts} ranks, got {heads} heads")
    spans, start = list[Span](), 0
    for size, count in sections:
        own = [(start + head * size, size) for head in grouped_heads(heads, heads // count, parts, rank)[0]]
        spans += merged(own) if count == heads else own
        start += size * count
    return tuple(spans)


def _sections(op: str, entry: Any, width: int) -> tuple[int, list[tuple[int, int]]]:
    """Returns the number of heads that the ranks divide, and for each section the size and the number of its own."""
    lengths, group = list(entry.sections) if isinstance(entry.sections, Sequence) else [width], entry.queries_per_head
    if isinstance(sizes := entry.head_dim, Sequence):
        fits = group == 1 and len(sizes) == len(lengths) and sum(lengths) == width
        fits = fits and all(0 < size <= n and n % size == 0 for n, size in zip(lengths, sizes, strict=True))
        counts = [n // size for n, size in zip(lengths, sizes, strict=True)] if fits else []
        if not counts or any(max(counts) % count for count in counts):
            raise ValueError(
                f"{op}: expected sections that add up to {width} features, each with a head_dim that divides it into "
                f"a number of heads that divides the largest such number, and no queries_per_head, got {entry}"
            )
        return max(counts), list(zip(sizes, counts, strict=True))
    keys = lengths[-1] if lengths else width
    fused = keys < width == keys * (group + 2) and lengths == [keys * group, keys, keys]
    if group < 1 or not sizes or keys % sizes or (entry.sections is not None and not fused):
        raise ValueError(
            f"{op}: expected a positive queries_per_head, with a head_dim that divides the keys, and no sections but "
            f"those of q, k and v, got {entry}"
        )
    return keys * group // sizes, [(sizes, length // sizes) for length in lengths]


def cut_dimension(owner: nn.Module, tensor: Tensor) -> int:
    """The dimension along which `Block.per_head` cuts this module's tensor. Those before it are there for broadcasting.
    A table, such as T5's biases, has a column for each head."""
    if isinstance(owner, nn.Embedding):
        return 1
    return next((dim for dim, size in enumerate(tensor.shape) if size > 1), 0)


def own_part(owner: nn.Module, whole: Any, spans: Sequence[Span]) -> Any:
    """Returns a rank's part of something that `Block.per_head` names: a tensor, or an integer."""
    if not isinstance(whole, Tensor):
        return sum([length for _, length in spans])
    pieces = [whole.narrow(cut_dimension(owner, whole), *span) for span in spans]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, cut_dimension(owner, whole))


class HeadShare:
    """One rank's heads, in a module whose linears have these entries and inner widths."""

    def __init__(self, linears: Iterable[tuple[Column | Row, int]], parts: int, rank: int) -> None:
        self.parts, self.rank = parts, rank
        self.keys, self.group = 0, 1  # in grouped-query attention: the key heads, and the query heads for each
        self.has_heads = False  # whether it is an attention module
        for entry, width in linears:
            self.has_heads |= bool(entry.head_dim)
            if isinstance(entry, Column) and isinstance(entry.head_dim, int) and entry.queries_per_head > 1:
                self.group = entry.queries_per_head
                self.keys = width // entry.head_dim // (self.group + 2 if entry.sections else 1)

    def among(self, count: int) -> list[int]:
        """Returns the rank's heads among `count`, which is the number of query heads or of key heads."""
        if count == self.keys:
            return grouped_heads(count * self.group, self.group, self.parts, self.rank)[0]
        start, length = share(count, self.parts, self.rank)
        return list(range(start, start + length))

    def parts_of(self, module: nn.Module, block: Block) -> dict[tuple[nn.Module, str], tuple[Span, ...]]:
        """Returns the rank's spans of all that `block.per_head` names, by the module that has it and its name."""
        found = {}
        for path in block.per_head:
            owner, name = module.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]
            whole = getattr(owner, name)
            size = whole.shape[cut_dimension(owner, whole)] if isinstance(whole, Tensor) else whole
            if isinstance(block.per_head, Mapping):
                found[owner, name] = merged(feature_spans(block.per_head[path], size, self.parts, self.rank))
            else:
                found[owner, name] = merged((head, 1) for head in self.among(size))
        return found

    def attributes(self, module: Any, rescale: Iterable[str], spans: Iterable[Span], width: int) -> dict[str, Any]:
        """Returns the attributes of the module that differ on this rank, which has `spans` of its `width` features."""
        found: dict[str, Any] = {}
        in_config: dict[str, int] = {}
        features = sum(length for _, length in spans)
        for path in rescale:
            name = path.removeprefix("config.")
            owner, target = (module, found) if name == path else (module.config, in_config)
            count = getattr(owner, name)
            target[name] = len(self.among(count)) if count == self.keys else count * features // width
        if self.keys and hasattr(module, "num_key_value_groups"):
            found["num_key_value_groups"] = grouped_heads(self.keys * self.group, self.group, self.parts, self.rank)[1]
        return found | ({"config": LocalConfig(module.config, in_config)} if in_config else {})


class LocalConfig:
    """A view of a model's config with some values changed for one module. It follows later changes to the others."""

    def __init__(self, config: Any, changes: dict[str, Any]) -> None:
        vars(self).update(changes, whole=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "whole":
            raise AttributeError(name)
        return getattr(self.whole, name)
