"""Lists the ways in which an attention or MLP module might be split, the likeliest first.

They are guessed from shapes and from the names of attributes. A replay then decides which one is right.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from fusedtp._core.sharding import Span
from fusedtp.derive.shares import cut_dimension, feature_spans
from fusedtp.derive.skeleton import Skeleton, ThinLinear
from fusedtp.derive.trace import Call
from fusedtp.nn.probe import norm_form
from fusedtp.plan import Block, Column, Row

_HEADS = re.compile(r"heads?$|^n?h$")
_WIDTHS = re.compile(r"embed_dim|(split|hidden|intermediate|head)_size|inner_dim")
_HEAD_DIMS = ("v_head_dim", "head_dim", "head_size")
_CONFIG_COUNTS = ("num_attention_heads", "num_key_value_heads")

_Cut = tuple[dict[str, Column], Row, tuple[int, ...]]  # the linears' entries, and the numbers of query and key heads


class Candidate(NamedTuple):
    """One way to split a module. Its parts are given by name."""

    block: Any  # a Block, or None for linears that need none
    linears: dict[str, tuple[Column | Row, int]]  # each one's entry and inner width, with the row linear last
    norms: dict[str, str]  # each norm over all heads of a column linear, and that linear
    at: str | None = ""  # the part that gets the Block. In BERT, it holds the column linears and not the row linear

    def spans(self, parts: int, rank: int) -> dict[str, tuple[Span, ...]]:
        return {name: feature_spans(entry, width, parts, rank) for name, (entry, width) in self.linears.items()}


def candidates_for(
    call: Call, skeleton: Skeleton, styles: Mapping[nn.Module, str], parts: int, taken: Container[nn.Module]
) -> list[Candidate]:
    """Returns the splits of the linears that ran during `call`, apart from those of the blocks in `taken`."""
    names = {module: name for name, module in call.module.named_modules()}
    inside = {part for module in names if module in taken for part in module.modules()}
    if not (calls := _linears(call, {module: name for module, name in names.items() if module not in inside})):
        return []
    style = {name: styles.get(skeleton.originals[each.module], "") for name, each in calls.items()}
    *others, row = calls
    inner, widths = calls[row].module.in_features, {name: calls[name].module.out_features for name in others}
    guessed = (
        not any(style.values()) and calls[others[0]].module.in_features == calls[row].module.out_features <= 2 * inner
    )
    if not (guessed or style[row].startswith("rowwise")):
        return []

    opener = _common_caller([calls[name] for name in others])  # its module would get the Block
    at = names.get(opener.module)
    ints = {name: value for name, value in vars(opener.module).items() if type(value) is int and value > 0}
    cut = _by_heads if any("head" in name or _HEADS.search(name) for name in ints) else _by_features
    styled = tuple(name for name in others if "colwise" in style[name])
    fed = tuple(name for name in others if opener in calls[name].sources)  # they read one of its arguments
    direct = tuple(name for name in others if calls[name].reads_input_of(opener))
    wide = tuple(name for name in others if widths[name] >= inner)
    found = []
    for chosen in filter(None, dict.fromkeys([styled, fed, direct, wide])):
        columns = {name: calls[name] for name in chosen}
        norms = _norms_after(call, skeleton, columns)
        has_one_input = all(each.inputs[0].equal(calls[chosen[0]].inputs[0]) for each in columns.values())
        for entries, row_entry, heads in cut(ints, {name: widths[name] for name in columns}, inner):
            if heads and heads[0] < parts and not guessed:
                raise ValueError(
                    f"parallelize ({skeleton.names[opener.module]}): expected at least one head for each of {parts} "
                    f"ranks, got {heads[0]} heads"
                )
            linears: dict[str, Any] = {name: (entry, widths[name]) for name, entry in entries.items()}
            linears[row] = row_entry, inner
            if has_one_input and not (norms or set(direct) & set(chosen)):  # the module made it, as for BART's fc1
                found.append(Candidate(None, linears, norms, None))
            if at or (at == "" and not inside):  # a Block holds no other
                relative = {name.removeprefix(f"{at}."): each for name, each in columns.items()}
                blocks = _blocks(opener, relative, _counts(opener.module, ints, heads, inner), heads, guessed and inner)
                found += [Candidate(block, linears, norms, at) for block in blocks]
    return [each for each in found if _possible(each, parts)]


def _linears(call: Call, names: Mapping[nn.Module, str]) -> dict[str, Call]:
    """Returns the calls of the linears among `names`, if the last may be a row linear and no smaller module holds them
    all. A module that calls several linears itself is taken to split only those."""
    calls = {names[c.module]: c for c in call.below() if c.module in names and isinstance(c.module, ThinLinear)}
    own = {name: each for name, each in calls.items() if each.caller is call}
    calls = own if len(own) > 1 else calls
    if len(calls) < 2 or _common_caller(calls.values()) is not call:
        return {}
    *others, last = (each.inputs[0] for each in calls.values())
    return {} if any(map(last.equal, others)) else calls  # as when they make queries, keys and values


def _blocks(
    call: Call, columns: dict[str, Call], counts: list[tuple[str, ...]], heads: tuple[int, ...], width: int
) -> Iterator[Block]:
    """Yields the Blocks to try for the module that calls these column linears. An attention module may take its inner
    width from its input's, if that is `width`."""
    if (x := call.inputs[0]) is None or not x.is_floating_point():
        return
    reads = tuple(name for name, each in columns.items() if each.reads_input_of(call))
    sources = [each.sources.get(call, "") for name, each in columns.items() if name not in reads]
    context, per_head = tuple(dict.fromkeys(filter(None, sources))), _per_head(call.module, heads)
    gathering = Block((), call.per_sample, (), per_head, True, x.dim() == 2, context)
    forms = [replace(gathering, reads=reads, gather_input=False)] if reads and all(sources) else []
    forms += [replace(forms[0], narrow_input=True)] if forms and heads and width == x.shape[-1] else []
    yield from (replace(form, rescale=rescale) for form in [*forms, gathering] for rescale in counts)


def _common_caller(calls: Collection[Call]) -> Any:
    """Returns the innermost call during which all these were made."""
    caller: Any = next(iter(calls)).caller
    while not set(caller.below()).issuperset(calls):
        caller = caller.caller
    return caller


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
        if group == 1 and len(widths) > 1 and 2 * inner in widths.values():  # fused keys and values
            pair = {name: Column(2, size) for name, width in widths.items() if width == 2 * inner}
            yield dict.fromkeys(widths, Column(head_dim=size)) | pair, Row(size), (heads, keys)


def _counts(module: Any, ints: dict[str, int], heads: tuple[int, ...], inner: int) -> list[tuple[str, ...]]:
    """Returns the values to try for `Block.rescale`."""
    counts = tuple(name for name, n in ints.items() if _HEADS.search(name) and n in heads)
    widths = tuple(name for name, n in ints.items() if _WIDTHS.search(name) and n == inner)
    config = vars(module.config) if hasattr(module, "config") else {}
    in_config = tuple(f"config.{name}" for name in _CONFIG_COUNTS if config.get(name) in heads)
    unnamed = tuple(name for name, n in ints.items() if n == inner and name not in counts)
    return list(dict.fromkeys([counts, counts + widths, (), counts + in_config, counts + unnamed]))


def _per_head(module: nn.Module, heads: tuple[int, ...]) -> tuple[str, ...]:
    """Names the parameters with a row for each head. A vector in a child is left out: it is likely a norm's weight."""
    return tuple(
        f"{path}.{name}".lstrip(".")
        for path, owner in module.named_modules()
        for name, p in owner.named_parameters(recurse=False)
        if not isinstance(owner, ThinLinear) and p.dim() > bool(path) and p.shape[cut_dimension(owner, p)] in heads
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
