"""Lists the ways in which an attention or MLP module might be split, the likeliest first.

They are guessed from shapes and from the names of attributes. A replay then decides which one is right.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from fusedtp._core.sharding import Span
from fusedtp.derive.shares import feature_spans
from fusedtp.derive.skeleton import Skeleton, ThinLinear
from fusedtp.derive.trace import Call
from fusedtp.nn.probe import norm_form
from fusedtp.plan import Block, Column, Row

_HEADS, _WIDTHS = re.compile(r"heads?$"), re.compile(r"embed_dim|(split|hidden|intermediate|head)_size|inner_dim")
_HEAD_DIMS = ("v_head_dim", "head_dim", "head_size")
_CONFIG_COUNTS = ("num_attention_heads", "num_key_value_heads")

_Cut = tuple[dict[str, Column], Row, tuple[int, ...]]  # the linears' entries, and the numbers of query and key heads


class Candidate(NamedTuple):
    """One way to split a module. Its children are given by name."""

    block: Block
    linears: dict[str, tuple[Column | Row, int]]  # each one's entry and inner width, with the row linear last
    norms: dict[str, str]  # each norm over all heads of a column linear, and that linear

    def spans(self, parts: int, rank: int) -> dict[str, tuple[Span, ...]]:
        return {name: feature_spans(entry, width, parts, rank) for name, (entry, width) in self.linears.items()}


def candidates_for(call: Call, skeleton: Skeleton, styles: Mapping[nn.Module, str], parts: int) -> list[Candidate]:
    module, x = call.module, call.inputs[0]
    names = {child: name for name, child in module.named_children()}
    calls = {names[c.module]: c for c in call.children if c.module in names and isinstance(c.module, ThinLinear)}
    if len(calls) < 2 or x is None or not x.is_floating_point():
        return []
    style = {name: styles.get(skeleton.originals[each.module], "") for name, each in calls.items()}
    *others, row = calls
    inner, widths = calls[row].module.in_features, {name: calls[name].module.out_features for name in others}
    guessed = not any(style.values()) and calls[row].module.out_features == x.shape[-1] <= 2 * inner
    if not (guessed or style[row].startswith("rowwise")):
        return []

    ints = {name: value for name, value in vars(module).items() if type(value) is int and value > 0}
    styled = tuple(name for name in others if "colwise" in style[name])
    direct = tuple(name for name in others if calls[name].reads_input)
    wide = tuple(name for name in others if widths[name] >= inner)
    found = []
    for columns in filter(None, dict.fromkeys([styled, direct, wide])):
        norms = _norms_after(call, skeleton, {name: calls[name] for name in columns})
        cut = _by_heads if any("head" in name for name in ints) else _by_features
        for entries, row_entry, heads in cut(ints, {name: widths[name] for name in columns}, inner):
            if heads and heads[0] < parts and not guessed:
                raise ValueError(
                    f"parallelize ({skeleton.names[module]}): expected at least one head for each of {parts} ranks, "
                    f"got {heads[0]} heads"
                )
            linears: dict[str, Any] = {name: (entry, widths[name]) for name, entry in entries.items()}
            for gather in (False, True) if set(columns) <= set(direct) else (True,):
                for rescale in _counts(module, ints, heads, inner):
                    reads = () if gather else columns
                    block = Block(reads, call.per_sample, rescale, _per_head(module, heads), gather, x.dim() == 2)
                    found.append(Candidate(block, linears | {row: (row_entry, inner)}, norms))
    return [each for each in found if _possible(each, parts)]


def _by_features(ints: dict[str, int], widths: dict[str, int], inner: int) -> Iterator[_Cut]:
    if all(width % inner == 0 for width in widths.values()):
        ratios = {name: width // inner for name, width in widths.items()}
        yield {name: Column(sections=None if n == 1 else n) for name, n in ratios.items()}, Row(), ()
        if set(ratios.values()) != {1}:  # the fused outputs may be interleaved instead
            yield {name: Column(head_dim=n) for name, n in ratios.items()}, Row(1), ()


def _by_heads(ints: dict[str, int], widths: dict[str, int], inner: int) -> Iterator[_Cut]:
    sizes = [ints[name] for name in _HEAD_DIMS if name in ints]
    counts = [inner // size for size in sizes] + [value for name, value in ints.items() if _HEADS.search(name)]
    for heads in [count for count in dict.fromkeys(counts) if count and inner % count == 0][:2]:
        size, group = inner // heads, ints.get("num_key_value_groups", 1)
        if heads % group:
            continue
        keys, entries = heads // group, {}
        for name, width in widths.items():
            if group > 1 and width in [keys * each for each in (size, *sizes)]:
                entries[name] = Column(head_dim=width // keys, queries_per_head=group)
            elif width % heads == 0:
                entries[name] = Column(head_dim=width // heads)
        if list(widths.values()) == [inner + 2 * keys * size]:
            fused = Column((inner, keys * size, keys * size), size, group)
            yield dict.fromkeys(widths, fused), Row(size), (heads, keys)
        if len(entries) == len(widths):
            yield entries, Row(size), (heads, keys)


def _counts(module: Any, ints: dict[str, int], heads: tuple[int, ...], inner: int) -> list[tuple[str, ...]]:
    """Returns the values to try for `Block.rescale`."""
    counts = tuple(name for name, n in ints.items() if _HEADS.search(name) and n in heads)
    widths = tuple(name for name, n in ints.items() if _WIDTHS.search(name) and n == inner)
    config = vars(module.config) if hasattr(module, "config") else {}
    in_config = tuple(f"config.{name}" for name in _CONFIG_COUNTS if config.get(name) in heads)
    return list(dict.fromkeys([counts, counts + widths, (), counts + in_config]))


def _per_head(module: nn.Module, heads: tuple[int, ...]) -> tuple[str, ...]:
    """Names the parameters with a row for each head. A vector in a child is left out: it is likely a norm's weight."""
    return tuple(
        name
        for name, p in module.named_parameters()
        if not isinstance(module.get_submodule(name.rpartition(".")[0]), ThinLinear)
        if p.dim() > ("." in name) and len(p) in heads
    )


def _norms_after(call: Call, skeleton: Skeleton, columns: dict[str, Call]) -> dict[str, str]:
    names = {child: name for name, child in call.module.named_children()}
    return {
        names[child.module]: name
        for child in call.children
        for name, column in columns.items()
        if child.module in names and child.inputs[0] is not None and child.inputs[0].equal(column.output)
        if norm_form(skeleton.originals[child.module], column.output.shape[-1])
    }


def _possible(candidate: Candidate, parts: int) -> bool:
    try:
        spans = [candidate.spans(parts, rank) for rank in range(parts)]
    except ValueError:
        return False
    # A head that more ranks have than another would count for more in a norm over all heads.
    copies = [Counter(span for each in spans for span in each[name]) for name in candidate.norms.values()]
    return all(len(set(each.values())) == 1 for each in copies)
