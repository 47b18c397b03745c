"""What each entry of a plan does to a module. Making a rule checks it, and `build` makes what is new. Neither changes
the model. Only `apply` does, and it cannot fail."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

from torch import nn

from fusedtp import plan
from fusedtp._core.layout import LayoutSpec
from fusedtp._core.schemes import Scheme
from fusedtp.convert import split_gather
from fusedtp.convert.block import BlockForward
from fusedtp.convert.replicated_parameters import Part
from fusedtp.grid import Grid, Layout
from fusedtp.hf import compat, lora
from fusedtp.hf.entries import FusedColumn, LocalColumn
from fusedtp.nn import dense
from fusedtp.nn.classifier import WholeHead
from fusedtp.nn.dropout import Dropout
from fusedtp.nn.embedding import VocabEmbedding
from fusedtp.nn.grouped import GroupedColumnLinear
from fusedtp.nn.linear import ColumnLinear, RowLinear, features_of
from fusedtp.nn.norm import LayerNorm, ProbedNorm, RMSNorm, form_of
from fusedtp.nn.outer_linear import OuterLinear


@dataclasses.dataclass(frozen=True)
class Outer:
    """An entry that no user writes: for the linear of an adapter that stays in the outer layout."""


@dataclasses.dataclass
class Rule:
    name: str
    entry: Any
    module: Any
    scheme: Scheme

    def __post_init__(self) -> None:
        self.op = f"parallelize ({self.name})"

    def check(self, columns: Container[nn.Module]) -> None:
        """Raises whatever `build` or `apply` would. `columns` are the modules that have a Column entry."""

    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        """The parameters, by owner and name, that stay in their modules and of which a rank uses a part."""
        return {}

    def apply(self, module: nn.Module) -> None:
        """`module` is the one in the model by now."""

    def layout(self) -> LayoutSpec:
        if self.entry.layout not in (names := ["whole", "outer", "inner"]):
            raise ValueError(f"parallelize: expected a layout among {names}, got {self.entry.layout!r}")
        return getattr(self.scheme, self.entry.layout)


class Replacement(Rule):
    def build(self, grid: Grid) -> nn.Module:
        raise NotImplementedError

    def storage(self) -> Any:
        """Equal for rules that shard a weight alike, and so can share one."""
        return Column if isinstance(self, Column | Embed | Head) else type(self), isinstance(
            self.module, compat.conv1d()
        )


class Column(Replacement):
    plain, grouped = ColumnLinear, GroupedColumnLinear

    def check(self, columns: Container[nn.Module]) -> None:
        entry, width = self.entry, features_of(self.op, self.module)[0]
        if entry.queries_per_head != 1 and entry.sections and isinstance(entry, FusedColumn | LocalColumn):
            return
        if entry.queries_per_head != 1 and (entry.queries_per_head < 1 or entry.head_dim is None or entry.sections):
            raise ValueError(
                f"{self.op}: expected a positive queries_per_head, with head_dim and no sections, got {entry}"
            )
        self.scheme.inner.cut(self.op, width * entry.queries_per_head, entry.sections, entry.head_dim)

    def build(self, grid: Grid) -> nn.Module:
        e = self.entry
        if e.queries_per_head == 1:
            return self.plain.from_dense(
                self.module, grid, sections=e.sections, head_dim=e.head_dim, regather=e.regather
            )
        layer = self.grouped.from_dense(self.module, grid, regather=e.regather)
        layer.follow_queries(e.head_dim, e.queries_per_head, bool(e.sections))
        return layer


class _Row(Replacement):
    def check(self, columns: Container[nn.Module]) -> None:
        self.scheme.inner.cut(self.op, features_of(self.op, self.module)[1], None, self.entry.head_dim)

    def build(self, grid: Grid) -> nn.Module:
        return RowLinear.from_dense(self.module, grid, head_dim=self.entry.head_dim)


class Head(Replacement):
    def check(self, columns: Container[nn.Module]) -> None:
        dense.expect(self.op, self.module, nn.Linear)

    def build(self, grid: Grid) -> nn.Module:
        return WholeHead.from_dense(self.module, grid)


class _Outer(Replacement):
    check = Head.check

    def build(self, grid: Grid) -> nn.Module:
        return OuterLinear(self.module, grid)


class _Norm(Replacement):
    def check(self, columns: Container[nn.Module]) -> None:
        self.form = form_of(self.op, self.module)

    def build(self, grid: Grid) -> nn.Module:
        kind = ProbedNorm if not self.form.stock else LayerNorm if self.form.centred else RMSNorm
        return kind.from_form(self.module, self.form, grid)


class Embed(Replacement):
    def check(self, columns: Container[nn.Module]) -> None:
        dense.expect(self.op, self.module, nn.Embedding)
        if self.layout() and self.module.sparse:
            raise ValueError(f"{self.op}: expected sparse=False: a sharded table has dense gradients")

    def build(self, grid: Grid) -> nn.Module:
        table = VocabEmbedding.from_dense(self.module, grid)
        table.target = self.layout()
        return table


class _Dropout(Replacement):
    def check(self, columns: Container[nn.Module]) -> None:
        dense.expect(self.op, self.module, nn.Dropout)
        self.layout()

    def build(self, grid: Grid) -> nn.Module:
        return Dropout.from_dense(self.module, grid, layout=Layout(self.layout()))


class Adapter(Rule):
    def apply(self, module: nn.Module) -> None:
        lora.adapt(module)


class Copied(Rule):
    def check(self, columns: Container[nn.Module]) -> None:
        self.layout()


class Split(Rule):
    def apply(self, module: nn.Module) -> None:
        split_gather.SplitInput(self.scheme, module)


class Gather(Rule):
    def apply(self, module: nn.Module) -> None:
        split_gather.GatherOutput(self.scheme, module)


class _Block(Rule):
    def check(self, columns: Container[nn.Module]) -> None:
        block = self.entry
        names = [n for n, child in self.module.named_children() if isinstance(child, ColumnLinear) or child in columns]
        if missing := [child for child in block.reads if child not in names]:
            raise ValueError(f"{self.op}: expected the Block to read its Column children {names}, got {missing}")
        if block.rescale and not (names and all(type(getattr(self.module, a, None)) is int for a in block.rescale)):
            raise ValueError(f"{self.op}: expected the Block to have a Column child and int attributes {block.rescale}")

    def apply(self, module: Any) -> None:
        BlockForward(self.scheme, module, self.entry.reads, self.entry.per_sample)
        columns = [child for child in module.modules() if isinstance(child, ColumnLinear)]
        for attribute in self.entry.rescale:
            own = self.scheme.comm.extent(columns[0].out_cut, columns[0].out_features)
            setattr(module, attribute, getattr(module, attribute) * own // columns[0].out_features)
        for column in columns:
            if isinstance(column, GroupedColumnLinear):
                compat.set_queries_per_head(module, column.local_queries_per_head)


RULES: dict[type, type[Rule]] = {
    plan.Column: Column, plan.Row: _Row, plan.Head: Head, plan.Norm: _Norm, plan.Embed: Embed, Outer: _Outer,
    plan.Dropout: _Dropout, plan.Copied: Copied, plan.Split: Split, plan.Gather: Gather, plan.Block: _Block,
}  # fmt: skip
