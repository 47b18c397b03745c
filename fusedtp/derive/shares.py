"""Computes what one rank has of an attention or MLP module. The trial and the conversion both use these functions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusedtp._core.sharding import Span, Topology, cut_sections, grouped_heads, share
from fusedtp.plan import Column, Row


def feature_spans(entry: Column | Row, width: int, parts: int, rank: int) -> tuple[Span, ...]:
    """Returns the inner features of a linear that a rank has, in order. Raises ValueError if they cannot be split."""
    sections, size = getattr(entry, "sections", None), entry.head_dim
    if size and (heads := HeadShare([(entry, width)], parts, rank)).keys:
        own = grouped_heads(heads.keys * heads.group, heads.group, parts, rank, bool(sections))[0]
        return tuple((head * size, size) for head in own)
    line = Topology(("line",), (parts,))
    return line.spans(cut_sections("parallelize", line, ("line",), width, sections, size), width, rank)


class HeadShare:
    """One rank's heads, in a module whose linears have these entries and inner widths."""

    def __init__(self, linears: Iterable[tuple[Column | Row, int]], parts: int, rank: int) -> None:
        self.parts, self.rank = parts, rank
        self.keys, self.group = 0, 1  # in grouped-query attention: the key heads, and the query heads for each
        self.has_heads = False  # whether it is an attention module
        for entry, width in linears:
            self.has_heads |= bool(entry.head_dim)
            if isinstance(entry, Column) and entry.head_dim and entry.queries_per_head > 1:
                self.group = entry.queries_per_head
                self.keys = width // entry.head_dim // (self.group + 2 if entry.sections else 1)

    def among(self, count: int) -> list[int]:
        """Returns the rank's heads among `count`, which is the number of query heads or of key heads."""
        if count == self.keys:
            return grouped_heads(count * self.group, self.group, self.parts, self.rank)[0]
        start, length = share(count, self.parts, self.rank)
        return list(range(start, start + length))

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
