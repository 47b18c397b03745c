"""The ways in which a module might be split, the likeliest first. Names are hints here: a replay decides."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedtp.derive.skeleton import Skeleton, ThinLinear
from fusedtp.derive.trace import Call
from fusedtp.hf.entries import Deal, FusedColumn
from fusedtp.nn.probe import norm_form
from fusedtp.plan import Column, Row

_HEADS, _WIDTHS = re.compile(r"heads?$"), re.compile(r"embed_dim|(split|hidden|intermediate|head)_size|inner_dim")
_HEAD_DIMS = ("v_head_dim", "head_dim", "head_size")
_CONFIG_COUNTS = ("num_attention_heads", "num_key_value_heads")

Cuts = tuple[dict[str, Column], Row, int, int]  # and the number of heads, and of queries for each key


def deals_for(call: Call, skeleton: Skeleton, style_of: Callable[[str], str], parts: int) -> list[Deal]:
    """`style_of` gives what the config's plan says of a module."""
    module, x = call.module, call.inputs[0]
    names = {child: name for name, child in module.named_children()}
    calls = {names[c.module]: c for c in call.children if c.module in names and isinstance(c.module, ThinLinear)}
    styles = {name: style_of(skeleton.names[each.module]) for name, each in calls.items()}
    if len(calls) < 2 or x is None or not x.is_floating_point():
        return []
    *others, row = calls
    inner, widths = calls[row].module.in_features, {name: calls[name].module.out_features for name in others}
    guessed = not any(styles.values()) and calls[row].module.out_features == x.shape[-1] <= 2 * inner
    if not (guessed or styles[row].startswith("rowwise")):
        return []

    ints = {name: value for name, value in vars(module).items() if type(value) is int and value > 0}
    found = []
    for columns in dict.fromkeys(
        [
            tuple(name for name in others if "colwise" in styles[name]),
            tuple(name for name in others if calls[name].reads_input),
            tuple(name for name in others if widths[name] >= inner),
        ]
    ):
        wide_norms = _wide_norms(call, skeleton, {name: calls[name] for name in columns})
        chosen = {name: widths[name] for name in columns}
        cuts = _by_heads(ints, chosen, inner) if any("head" in name for name in ints) else _by_features(chosen, inner)
        for entries, row_entry, heads, group in cuts if columns else ():
            if 0 < heads < parts and not guessed:
                raise ValueError(
                    f"parallelize ({skeleton.names[module]}): expected at least one head for each of {parts} ranks, "
                    f"got {heads} heads"
                )
            direct = all(calls[name].reads_input for name in columns)
            for gathers, (counts, config_counts) in itertools.product(
                (False, True) if direct else (True,), _counts(module, ints, heads, group, inner)
            ):
                deal = Deal(
                    parts,
                    tuple((name, entry, widths[name]) for name, entry in entries.items()),
                    (row, row_entry, inner),
                    gathers,
                    x.dim() == 2,
                    tuple(call.per_sample),
                    heads,
                    group,
                    counts,
                    config_counts,
                    _per_head(module, heads, group),
                    wide_norms,
                )
                found += [deal] if _possible(deal) else []
    return found


def _by_features(widths: dict[str, int], inner: int) -> Iterator[Cuts]:
    if all(width % inner == 0 for width in widths.values()):
        ratios = {name: width // inner for name, width in widths.items()}
        yield {name: Column(sections=None if n == 1 else n) for name, n in ratios.items()}, Row(), 0, 1
        if set(ratios.values()) != {1}:  # interleaved
            yield {name: Column(head_dim=n) for name, n in ratios.items()}, Row(1), 0, 1


def _by_heads(ints: dict[str, int], widths: dict[str, int], inner: int) -> Iterator[Cuts]:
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
            fused = FusedColumn((inner, keys * size, keys * size), size, group)
            yield dict.fromkeys(widths, fused), Row(size), heads, group
        if len(entries) == len(widths):
            yield entries, Row(size), heads, group


def _counts(module: Any, ints: dict[str, int], heads: int, group: int, inner: int) -> list[Any]:
    counts = tuple(name for name, n in ints.items() if _HEADS.search(name) and n in (heads, heads // group))
    wider = counts + tuple(name for name, n in ints.items() if _WIDTHS.search(name) and n == inner)
    config = vars(getattr(module, "config", module))
    in_config = tuple(name for name in _CONFIG_COUNTS if heads and config.get(name) in (heads, heads // group))
    return list(dict.fromkeys([(counts, ()), (wider, ()), ((), ()), (counts, in_config)]))


def _per_head(module: Any, heads: int, group: int) -> tuple[tuple[str, int], ...]:
    """Such as attention sinks. A child's vector is more likely the weight of a norm over each head."""
    return tuple(
        (name, len(p))
        for name, p in module.named_parameters()
        if not isinstance(module.get_submodule(name.rpartition(".")[0]), ThinLinear)
        if p.dim() > ("." in name) and len(p) in (heads, heads // group)
    )


def _wide_norms(call: Call, skeleton: Skeleton, columns: dict[str, Call]) -> tuple[tuple[str, str], ...]:
    names = {child: name for name, child in call.module.named_children()}
    return tuple(
        (names[child.module], name)
        for child in call.children
        for name, column in columns.items()
        if child.module in names and child.inputs[0] is not None and torch.equal(child.inputs[0], column.output)
        if norm_form(skeleton.originals[child.module], column.output.shape[-1])
    )


def _possible(deal: Deal) -> bool:
    places = range(deal.parts)
    try:
        spans = {name: [deal.spans(name, place) for place in places] for name, _, _ in (*deal.columns, deal.row)}
    except ValueError:
        return False
    # A head that more ranks have than another would count for more in a norm over all heads.
    copies = [collections.Counter(itertools.chain(*spans[column])) for _, column in deal.wide_norms]
    return all(len(set(each.values())) == 1 for each in copies)
