"""A rule applies one entry of a plan to one module.

`check` raises if the entry does not fit the module, and `build` makes the new layer. Neither changes the model. Only
`apply` does, and it cannot fail.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from fusedtp import plan
from fusedtp._core.layout import Layout
from fusedtp._core.libraries import adapted, transposed_class
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Span
from fusedtp._core.wrappers import unwrapped
from fusedtp.convert import regions
from fusedtp.convert.block import BlockForward
from fusedtp.convert.overrides import OwnParts
from fusedtp.convert.regions import GatherOutput, SplitInput
from fusedtp.convert.replicated_parameters import Part
from fusedtp.derive.mixers import convolutions
from fusedtp.derive.shares import HeadShare, feature_spans, has_groups
from fusedtp.grid import Grid
from fusedtp.nn import dense, dropout
from fusedtp.nn.classifier import WholeHead
from fusedtp.nn.embedding import VocabEmbedding, with_own_forward
from fusedtp.nn.grouped import GroupedColumnLinear, LocalColumnLinear
from fusedtp.nn.linear import ColumnLinear, RowLinear, features_of
from fusedtp.nn.norm import HeadsNorm, LayerNorm, ProbedNorm, RMSNorm, form_of
from fusedtp.nn.probe import extends_embedding

RULES: dict[type, type[Rule]] = {}  # by the class of the entry. A rule enters itself, with `entries=` in its bases
_WRAPPERS: dict[type, type] = {plan.Split: SplitInput, plan.Gather: GatherOutput, plan.Whole: regions.WholeForward}


@dataclasses.dataclass
class Rule:
    name: str
    entry: Any
    module: Any
    scheme: Scheme
    whole_input: bool = False  # the module is a Column whose Block gives it a whole input

    def __init_subclass__(cls, entries: Iterable[type] = ()) -> None:
        RULES.update(dict.fromkeys(entries, cls))

    @property
    def op(self) -> str:
        return f"parallelize ({self.name})"

    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        """Raises whatever `build` or `apply` would. `replacements` has the rule of each module that is replaced."""

    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        """Returns the parameters, by owner and name, that stay in their modules and of which a rank uses a part."""
        return {}

    def readers(self) -> list[tuple[nn.Module, nn.Module]]:
        """Returns pairs of a module and another whose forward reads the first one's parameters."""
        return []

    def apply(self, module: nn.Module) -> None:
        """`module` is the one that has this name once all replacements are in the model."""

    def layout(self) -> Layout:
        if self.entry.layout not in (names := ["whole", "outer", "inner"]):
            raise ValueError(f"parallelize: expected a layout among {names}, got {self.entry.layout!r}")
        return getattr(self.scheme, self.entry.layout)

    def spans_by_rank(self, entry: plan.Column, width: int) -> list[tuple[Span, ...]]:
        """Returns the features that each rank along the inner layout's axis has of a linear with this entry."""
        parts = self.scheme.comm.topology.size(*self.scheme.inner.features)
        return [feature_spans(entry, width, parts, rank, self.op) for rank in range(parts)]

    def expect_verified(self) -> None:
        """Refuses an entry that only a trial of the model's code can show to be right."""
        if not self.scheme.trusted:
            raise ValueError(f"{self.op}: expected {self.entry} only in a plan with Verify(), as derive_plan makes it")


class Replacement(Rule):
    """A rule that puts one of our layers in the module's place."""

    def build(self, grid: Grid) -> nn.Module:
        raise NotImplementedError

    def storage(self) -> object:
        """Returns a value that is equal for rules that shard a weight alike, and so can share one."""
        kind = Column if isinstance(self, Column | Embed | Head) else type(self)
        return kind, transposed_class(self.module)


class Column(Replacement, entries=[plan.Column]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        self.spans = self.spans_by_rank(self.entry, features_of(self.op, self.module)[0])

    def build(self, grid: Grid) -> nn.Module:
        entry = self.entry
        if not has_groups(entry):
            options = {"sections": entry.sections, "head_dim": entry.head_dim, "regather": entry.regather}
            return (LocalColumnLinear if self.whole_input else ColumnLinear).from_dense(self.module, grid, **options)
        kind = LocalColumnLinear if self.whole_input else GroupedColumnLinear
        layer = kind.from_dense(self.module, grid, regather=entry.regather)
        layer.head_dim = entry.head_dim if isinstance(entry.head_dim, int) else None
        layer.compute(self.spans)
        return layer


class Row(Replacement, entries=[plan.Row]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        self.scheme.inner.cut(self.op, features_of(self.op, self.module)[1], None, self.entry.head_dim)

    def build(self, grid: Grid) -> nn.Module:
        return RowLinear.from_dense(self.module, grid, head_dim=self.entry.head_dim)


class Head(Replacement, entries=[plan.Head]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        dense.expect(self.op, self.module, nn.Linear)

    def build(self, grid: Grid) -> nn.Module:
        return WholeHead.from_dense(self.module, grid)


class Norm(Replacement, entries=[plan.Norm]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        self.form = form_of(self.op, self.module, self.entry.width, may_gate=bool(self.entry.after))
        if self.entry.after:
            self.expect_verified()

    def build(self, grid: Grid) -> nn.Module:
        form = self.form
        if self.entry.after:
            spans = self.spans_by_rank(self.entry.after, form.width)
            return HeadsNorm.from_form(self.module, form, grid, spans=spans, groups=form.groups, gate=form.gate)
        kind = ProbedNorm if not form.stock else LayerNorm if form.centred else RMSNorm
        return kind.from_form(self.module, form, grid)


class Embed(Replacement, entries=[plan.Embed]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        self.keeps_forward = self.entry.layout == "whole" and extends_embedding(self.module)
        dense.expect(self.op, self.module, type(self.module) if self.keeps_forward else nn.Embedding)
        if self.layout() and self.module.sparse:
            raise ValueError(f"{self.op}: expected sparse=False: a sharded table has dense gradients")

    def build(self, grid: Grid) -> nn.Module:
        table = (with_own_forward if self.keeps_forward else VocabEmbedding.from_dense)(self.module, grid)
        table.target = self.layout()
        return table


class Dropout(Replacement, entries=[plan.Dropout]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        dense.expect(self.op, self.module, nn.Dropout)
        self.layout()

    def build(self, grid: Grid) -> nn.Module:
        return dropout.Dropout.from_dense(self.module, grid, layout=self.layout())


class Copied(Rule, entries=[plan.Copied]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        self.layout()


class Wrap(Rule, entries=_WRAPPERS):
    """A rule that only wraps the module's forward."""

    def apply(self, module: nn.Module) -> None:
        _WRAPPERS[type(self.entry)](self.scheme, module)


class Block(Rule, entries=[plan.Block]):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        block, module, scheme = self.entry, self.module, self.scheme
        if block != plan.Block(block.reads, block.per_sample, block.rescale) or any("." in n for n in block.rescale):
            self.expect_verified()
        planned = {m: rule for m in module.modules() if isinstance(rule := replacements.get(m), Column)}
        children = {name: adapted(unwrapped(child)) for name, child in module.named_modules()}
        names = [name for name, child in children.items() if isinstance(child, ColumnLinear) or child in planned]
        if missing := [child for child in block.reads if child not in names]:
            raise ValueError(f"{self.op}: expected the Block to read its Column children {names}, got {missing}")
        counts = [getattr(module, name, None) for name in block.rescale if "." not in name]
        if block.rescale and not (names and all(type(count) is int for count in counts)):
            raise ValueError(f"{self.op}: expected the Block to have a Column child and int attributes {block.rescale}")
        columns = [(rule.entry, features_of(self.op, m)[0]) for m, rule in planned.items()]
        self.heads = HeadShare(columns, scheme.comm.topology.size(*scheme.inner.features), scheme.inner.feature_rank)
        spans = self.heads.parts_of(module, block)
        self.parameters = {key: own for key, own in spans.items() if isinstance(getattr(*key), nn.Parameter)}
        self.others = {key: own for key, own in spans.items() if key not in self.parameters}

    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        return {key: Part(spans) for key, spans in self.parameters.items()}

    def readers(self) -> list[tuple[nn.Module, nn.Module]]:
        """To decode a token, a mixer reads its convolution's weight. A trial may only have seen it call that child."""
        return [(owner, self.module) for owner, _ in self.parameters if owner in convolutions(self.module)]

    def apply(self, module: nn.Module) -> None:
        block, scheme = self.entry, self.scheme
        if self.others:
            OwnParts(module, self.others)
        BlockForward(scheme, module, block, self.heads)
        if block.gather_input:
            regions.GatherInput(scheme, module)
        if block.flat and scheme.outer.axes:
            regions.PadRows(scheme, module)
        # A row linear's input has the queries' share of the features, which a fused projection's output may not.
        linears: list[tuple[ColumnLinear | RowLinear, int]]
        linears = [(m, m.in_features) for m in module.modules() if isinstance(m, RowLinear)]
        linears += [(m, m.out_features) for m in module.modules() if isinstance(m, ColumnLinear)]
        for linear, width in linears[:1]:
            spans = linear.inner_spans(scheme.comm.rank)
            vars(module).update(self.heads.attributes(module, block.rescale, spans, width))
