"""The entries that only a derived plan has. `convert/derived.py` applies them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusedtp._core.sharding import Span, Topology, cut_sections, grouped_heads, share
from fusedtp.nn.probe import NormForm
from fusedtp.plan import Column, Row


@dataclass(frozen=True)
class FusedColumn(Column):
    """Its `sections` are queries, keys and values, and the last two follow the first as `queries_per_head` says."""


@dataclass(frozen=True)
class LocalColumn(Column):
    """Its input is whole already, and its block sums that input's gradient."""


@dataclass(frozen=True)
class GatheredLinear:
    """A linear from a whole input to a whole output, in a module that is not split."""


@dataclass(frozen=True)
class OwnEmbedding:
    """An embedding with a forward of its own, which is kept."""


@dataclass(frozen=True)
class AnyNorm:
    """With `spans`, it is a norm over all heads of a projection, and they are what each rank has."""

    form: NormForm
    spans: tuple[tuple[Span, ...], ...] = ()


@dataclass(frozen=True)
class Whole:
    """The module's first argument is gathered, and its first output is split."""


@dataclass(frozen=True)
class Seeded:
    """What the module draws in training differs between shards in `layout`, and agrees between copies."""

    layout: str


@dataclass(frozen=True)
class Experts:
    """Each rank has a part of every expert's width."""


@dataclass(frozen=True)
class Deal:
    """One way to split an attention or MLP module over `parts` ranks."""

    parts: int
    columns: tuple[tuple[str, Column, int], ...]  # a child's name, its entry and its width
    row: tuple[str, Row, int]
    gathers: bool = False  # the module's own code needs the values of its input
    flat: bool = False  # that input is [tokens, features]
    per_sample: tuple[str, ...] = ()
    heads: int = 0
    group: int = 1  # queries for each key
    counts: tuple[str, ...] = ()  # its attributes that count heads or inner features
    config_counts: tuple[str, ...] = ()  # and those of its config
    per_head: tuple[tuple[str, int], ...] = ()  # its parameters whose rows are heads, and how many
    wide_norms: tuple[tuple[str, str], ...] = ()  # each norm over all of a column's output, and that column

    def spans(self, name: str, place: int) -> tuple[Span, ...]:
        """The features of this linear that a rank has, in order. Raises ValueError if they cannot be dealt."""
        entry: Any
        entry, width = next((entry, width) for each, entry, width in (*self.columns, self.row) if each == name)
        if getattr(entry, "queries_per_head", 1) > 1:
            heads = grouped_heads(self.heads, self.group, self.parts, place, bool(entry.sections))[0]
            return tuple((head * entry.head_dim, entry.head_dim) for head in heads)
        line = Topology(("line",), (self.parts,))
        cut = cut_sections(name, line, ("line",), width, getattr(entry, "sections", None), entry.head_dim)
        return line.spans(cut, width, place)

    def own_heads(self, count: int, place: int) -> list[int]:
        """`count` is that of the queries' heads, or of the keys'."""
        if count != self.heads:
            return grouped_heads(self.heads, self.group, self.parts, place)[0]
        start, length = share(self.heads, self.parts, place)
        return list(range(start, start + length))

    def attributes(self, module: Any, place: int) -> dict[str, Any]:
        """Those of the dense module that differ on a rank."""

        def own(count: int) -> int:
            if self.group > 1 and count == self.heads // self.group:
                return len(self.own_heads(count, place))
            return count * sum(length for _, length in self.spans(self.row[0], place)) // self.row[2]

        found: dict[str, Any] = {name: own(getattr(module, name)) for name in self.counts}
        if self.group > 1 and hasattr(module, "num_key_value_groups"):
            found["num_key_value_groups"] = grouped_heads(self.heads, self.group, self.parts, place)[1]
        if self.config_counts:
            counts = {name: own(getattr(module.config, name)) for name in self.config_counts}
            found["config"] = LocalConfig(module.config, counts)
        return found


class LocalConfig:
    """The model's config as one module sees it: with such `changes` as this rank's counts, and with every later one."""

    def __init__(self, config: Any, changes: dict[str, Any]) -> None:
        vars(self).update(changes, whole=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "whole":
            raise AttributeError(name)
        return getattr(self.whole, name)
