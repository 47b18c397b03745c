"""Lists the ways in which a *mixer* might be split. That is a module which mixes tokens with a depthwise convolution
between its linears, as Mamba 2, Gated DeltaNet and gated short convolutions do.

A mixer has heads, and groups of heads that share their keys and queries (B and C in Mamba 2). A mixer without heads is
split by channels. Each of its widths is guessed to be made of sections of heads or of groups, and a replay decides.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fusedtp.derive.candidates import Candidate, _possible
from fusedtp.derive.shares import cut_dimension
from fusedtp.derive.skeleton import Skeleton, ThinLinear
from fusedtp.derive.trace import Call
from fusedtp.nn.probe import norm_form
from fusedtp.plan import Block, Column, Row

_COUNTS = re.compile(r"(heads|groups)$")
_WIDTHS = re.compile(r"(conv|key|value|qkv|inner)_dim|intermediate_size|d_inner")
_SHORT_CHUNK = 8

_Sections = list[tuple[int, int]]  # the width of each section, and its number of heads or groups


def convolutions(module: nn.Module) -> list[nn.Conv1d]:
    """Returns the module's children that are depthwise convolutions."""
    return [m for m in module.children() if isinstance(m, nn.Conv1d) and m.groups == m.in_channels == m.out_channels]


def fuses_linears(module: nn.Module, skeleton: Skeleton) -> bool:
    """Whether this is a mixer that has read the weight of a linear, as Mamba 2 does to offer it to a kernel."""
    linears = [child for child in module.children() if isinstance(child, ThinLinear) and convolutions(module)]
    return any((linear, module) in skeleton.readers for linear in linears)


def shorten_chunks(skeleton: Skeleton) -> None:
    """A chunked scan pads a trial's few tokens to a whole chunk. With a short chunk it is quicker, and equal."""
    for twin in filter(convolutions, skeleton.names):
        if type(size := vars(twin).get("chunk_size")) is int:
            vars(twin)["chunk_size"] = min(size, _SHORT_CHUNK)


class _Shape(NamedTuple):
    """A guess at a mixer's structure. The ranks get whole groups if `values` counts groups and not heads."""

    values: tuple[int, int]  # the section that the row linear reads
    keys: tuple[int, int]  # the section of the keys, which that of the queries equals. Its width may be 0
    keys_first: bool  # in the convolution

    def convolved(self) -> _Sections:
        keys = [self.keys] * 2 if self.keys[0] else []
        return [*keys, self.values] if self.keys_first else [self.values, *keys]

    def column(self, sections: _Sections) -> Column:
        widths, sizes = tuple(width for width, _ in sections), tuple(width // count for width, count in sections)
        if len(set(sections)) > 1:
            return Column(widths, sizes)
        if len(sections) > 1:
            return Column(len(sections), sizes[0])
        return Column(head_dim=sizes[0], queries_per_head=self.values[1] // sections[0][1])

    def columns(self, width: int, heads: int) -> list[Column]:
        """Returns the entries that a projection of this width may have. The mixer has this many `heads`."""
        (inner, count), convolved = self.values, self.convolved()
        packed = [self.values, *convolved, (heads, count)]  # a gate, the convolution's input and the step sizes
        options = [convolved, [self.keys], packed, [self.values] * (width // inner), [(width, count)]]
        fitting = [each for each in options if sum(w for w, _ in each) == width and not any(w % n for w, n in each)]
        return list(dict.fromkeys(map(self.column, fitting)))


def mixer_candidates(call: Call, skeleton: Skeleton, parts: int) -> list[Candidate]:
    module, x = call.module, call.inputs[0]
    if len(convolutions(module)) != 1 or getattr(x, "ndim", 0) != 3:
        return []
    names = {child: name for name, child in module.named_modules()}
    calls = [each for each in call.below() if each.module in names]
    linears = [each for each in calls if isinstance(each.module, ThinLinear)]
    if len(linears) < 2:
        return []
    row, inner = linears[-1].module, linears[-1].module.in_features
    # The first half of a projection of low rank stays replicated, since every head reads all of its output.
    columns = [a.module for a in linears[:-1] if not any(a.output.equal(b.inputs[0]) for b in linears)]
    wide = [each.module for each in calls if getattr(each.inputs[0], "shape", ())[-1:] == (inner,)]
    norms = [m for m in wide if norm_form(skeleton.originals[m], inner, may_gate=True)]
    counts = [n for name, n in _integers(module) if _COUNTS.search(name) and inner % n == 0] or [inner]
    heads, found = max(counts), []
    for shape in _shapes(inner, convolutions(module)[0].groups, heads, min(counts), parts):
        for entries in itertools.product(*[shape.columns(each.out_features, heads) for each in columns]):
            cuts: dict[str, Any] = {names[m]: (e, m.out_features) for m, e in zip(columns, entries, strict=True)}
            per_head = _per_head(module, shape, heads, {width: entry for entry, width in cuts.values()}, wide)
            cuts[names[row]] = Row(inner // shape.values[1]), inner
            # A norm's own code runs if each rank has all that it normalises together. Ours sums over the ranks.
            for summed in ([], norms) if norms else ([],):
                own = {path: entry for path, entry in per_head.items() if _owner(module, path) not in summed}
                block = Block(per_sample=call.per_sample, per_head=own, gather_input=True)
                over_heads = {names[norm]: names[row] for norm in summed}
                found.append(Candidate(block, cuts, over_heads))
    return [each for each in found if _possible(each, parts)]


def _integers(module: nn.Module) -> list[tuple[str, int]]:
    return [(name, value) for name, value in vars(module).items() if type(value) is int and value > 0]


def _owner(module: nn.Module, path: str) -> nn.Module:
    return module.get_submodule(path.rpartition(".")[0])


def _shapes(inner: int, channels: int, heads: int, groups: int, parts: int) -> Iterator[_Shape]:
    """Where the ranks can have whole groups, they do not share one, which would repeat work and split a norm."""
    keys = (channels - inner) // 2
    if keys < 0 or channels != inner + 2 * keys or keys % groups or heads % groups:
        return
    for count in dict.fromkeys([groups] if groups >= parts and groups % parts else [heads, groups]):
        for keys_first in (True, False) if keys else (True,):
            yield _Shape((inner, count), (keys, groups), keys_first)


def _per_head(
    module: nn.Module, shape: _Shape, heads: int, projected: dict[int, Column], wide: list[nn.Module]
) -> dict[str, Column]:
    """Returns the tensors and the integers that are as long as the heads, the groups or the features, each with its
    cut. `projected` has the cuts of the projections' widths, and `wide` the modules that read all inner features."""
    (inner, count), groups = shape.values, shape.keys[1]
    by_count = {groups: shape.column([(groups, groups)]), heads: shape.column([(heads, count)])}
    by_width = {inner: shape.column([shape.values])}
    convolved, found = shape.column(shape.convolved()), dict[str, Column]()
    for prefix, part in module.named_modules():
        if isinstance(part, ThinLinear):
            continue
        tensors = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
        cuts: dict[str, Column | None] = {}
        for name, tensor in [(name, tensor) for name, tensor in tensors if tensor.numel() > 1]:
            if name not in ("weight", "bias") or part in wide:  # otherwise it is a norm over one head
                cuts[name] = (projected | by_width | by_count).get(tensor.shape[cut_dimension(part, tensor)])
        for name, value in _integers(part):
            if _COUNTS.search(name):
                cuts[name] = by_count.get(value)
            elif _WIDTHS.fullmatch(name):
                of_keys = shape.column([shape.keys]) if value == shape.keys[0] else None
                cuts[name] = convolved if "conv" in name else of_keys if "key" in name else by_width.get(value)
        if part in convolutions(module):
            cuts = dict.fromkeys([*dict(tensors), "groups"], convolved)
        found |= {f"{prefix}.{name}".lstrip("."): entry for name, entry in cuts.items() if entry}
    return found
