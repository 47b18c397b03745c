"""The rules for the entries that only a derived plan has, and the rule for any entry."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from torch import nn

from fusedtp import plan
from fusedtp._core.schemes import Scheme
from fusedtp.convert import experts, regions, rules
from fusedtp.convert.block import BlockForward
from fusedtp.convert.replicated_parameters import Part
from fusedtp.convert.rules import Replacement, Rule
from fusedtp.convert.seeds import SeededForward
from fusedtp.grid import Grid
from fusedtp.hf import entries, lora
from fusedtp.nn import dense
from fusedtp.nn.embedding import with_own_forward
from fusedtp.nn.grouped import LocalColumnLinear
from fusedtp.nn.norm import HeadsNorm, ProbedNorm


class _LocalColumn(rules.Column):
    plain = grouped = LocalColumnLinear


class _OwnEmbedding(rules.Embed):
    def check(self, columns: Container[nn.Module]) -> None:
        dense.expect(self.op, self.module, type(self.module))

    def build(self, grid: Grid) -> nn.Module:
        table = with_own_forward(self.module, grid)
        table.target = self.scheme.whole
        return table


class _AnyNorm(Replacement):
    check = _OwnEmbedding.check

    def build(self, grid: Grid) -> nn.Module:
        form, spans = self.entry.form, self.entry.spans
        if spans:
            return HeadsNorm.from_form(self.module, form, grid, spans=spans)
        return ProbedNorm.from_form(self.module, form, grid)


class _Whole(Rule):
    def apply(self, module: nn.Module) -> None:
        regions.WholeForward(self.scheme, module)


class _Seeded(Rule):
    def apply(self, module: nn.Module) -> None:
        SeededForward(self.scheme, module, self.layout().axes)


class _Experts(Rule):
    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        return {
            (self.module, name): Part(stored=cut) for name, cut in experts.storage(self.scheme, self.module).items()
        }

    def apply(self, module: nn.Module) -> None:
        experts.ExpertsForward(self.scheme, module)


class _Deal(Rule):
    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        found, place = {}, self.scheme.inner.feature_rank
        for path, count in self.entry.per_head:
            owner, _, name = path.rpartition(".")
            found[self.module.get_submodule(owner), name] = Part(rows=tuple(self.entry.own_heads(count, place)))
        return found

    def apply(self, module: Any) -> None:
        deal, scheme = self.entry, self.scheme
        BlockForward(scheme, module, [] if deal.gathers else [name for name, *_ in deal.columns], deal.per_sample)
        if deal.gathers:
            regions.GatherInput(scheme, module)
        if deal.flat and scheme.outer.axes:
            regions.PadRows(scheme, module)
        vars(module).update(deal.attributes(module, scheme.inner.feature_rank))


RULES: dict[type, type[Rule]] = {
    entries.LocalColumn: _LocalColumn, entries.GatheredLinear: rules.Head, entries.OwnEmbedding: _OwnEmbedding,
    entries.AnyNorm: _AnyNorm, entries.Whole: _Whole, entries.Seeded: _Seeded, entries.Experts: _Experts,
    entries.Deal: _Deal, **rules.RULES,
}  # fmt: skip


def rules_for(name: str, entry: Any, module: nn.Module, scheme: Scheme) -> list[Rule]:
    if not (isinstance(entry, plan.Column | plan.Row) and lora.wraps(module)):
        return [next(rule for kind, rule in RULES.items() if isinstance(entry, kind))(name, entry, module, scheme)]
    found: list[Rule] = [rules.Adapter(name, entry, module, scheme)]
    for path, part in lora.parts(found[0].op, module, entry, rules.Outer()).items():
        if isinstance(part, entries.LocalColumn) or not isinstance(entry, entries.LocalColumn):  # or it stays a copy
            found += rules_for(f"{name}.{path}", part, module.get_submodule(path), scheme)
    return found
