"""Applies a plan to a dense model, and sets up what that model then does in each pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn

from fusedtp import plan
from fusedtp._core import dtensors
from fusedtp._core.buckets import Buckets
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import unwrapped
from fusedtp.convert import guards, old_optimizers, passes, replicated_parameters
from fusedtp.convert.change import Change
from fusedtp.convert.overrides import Unfused
from fusedtp.convert.patterns import Matches
from fusedtp.convert.rules import RULES, Head, Rule
from fusedtp.convert.seeds import SeededBetween, SeededForward
from fusedtp.convert.structure import Structure
from fusedtp.convert.user_hooks import UserHooks
from fusedtp.derive.search import Findings
from fusedtp.grid import Grid, scheme_of, variant
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.module import GridModule

Expand = Callable[[nn.Module, Scheme, list[Rule]], list[Rule]]


@dataclass
class Family:
    """A model's plan, and what is known of the model. The defaults are for a plan that was not verified."""

    bases: list[nn.Module]  # each holds a stack of layers. An encoder comes before its decoder
    outer: nn.Module  # holds the base models and the head
    matches: Matches
    findings: Findings = field(default_factory=Findings)
    towers: list[nn.Module] = field(default_factory=list)  # the modules beside `bases` that only some inputs reach
    calls: passes.CallRules | None = None  # how to check the calls of a model whose plan comes from an example
    warning: str = ""
    draws_first: bool = False  # `outer` may draw random numbers before it calls a base model
    stock_ends: bool = False  # no code of the user's reads the embeddings or the last hidden state


class Conversion(Change):
    """The constructor checks the plan. Then call `build`, `apply` and `finish`, in that order.

    `expand` may add to the plan's rules, as for the linears inside an adapter.
    """

    def __init__(self, model: nn.Module, grid: Grid, family: Family, expand: Expand) -> None:
        self.family, self.even = family, grid.even
        by_hand = any(isinstance(module, GridModule) for module in model.modules())
        entries = [(name, entry, model.get_submodule(name)) for name, entry in family.matches]
        verified, splits = (any(isinstance(e, kind) for _, e, _ in entries) for kind in (plan.Verify, plan.Split))
        changes = {"sequence_parallel": False} if verified and not splits and scheme_of(grid).outer.axes else {}
        grid = variant(grid, in_model=True, even=True, trusted=verified, **changes) if verified or splits else grid
        scheme = scheme_of(grid)

        fed = {part for _, entry, m in entries if isinstance(entry, plan.Block) for part in _fed_whole(m, entry)}
        rules = [RULES[type(e)](name, e, m, scheme, m in fed) for name, e, m in entries if type(e) is not plan.Verify]
        stated = {module: getattr(scheme, layout).axes for module, layout in family.findings.layouts.items()}
        super().__init__(model, grid, expand(model, scheme, rules), stated, by_hand)
        inside = {m for base in family.bases for m in base.modules() if verified}  # a Head there makes no logits
        self.heads = [rule for rule in self.rules if isinstance(rule, Head) and rule.module not in inside]
        self.replicated = replicated_parameters.with_readers(self.replicated, family.findings.readers + self.readers)

    def apply(self, calls: passes.CallRules, needs_head: bool) -> None:
        """Changes the model. With `needs_head`, a later call is refused if the model has lost its head."""
        model, scheme = self.model, self.scheme
        self.put_in()
        for module in self.family.findings.unfused:
            Unfused(module)
        for module, layout in self.family.findings.seeded.items():
            SeededForward(scheme, module, getattr(scheme, layout).axes)
        now = {rule.module: self.layers[rule.name] for rule in self.replacements}
        for modules in self.family.findings.pairs if scheme.comm.name else ():
            SeededBetween(scheme, *[now.get(module, module) for module in modules])
        # One module may have both, and must then split first.
        for each in [rule for kind in (plan.Gather, plan.Split) for rule in self.rules if isinstance(rule.entry, kind)]:
            each.apply(model.get_submodule(each.name))
        self.head = self.layers[self.heads[0].name] if self.heads else None
        self._install_passes(calls, needs_head)

    def finish(self) -> None:
        """Call this after all other changes. Each later call of the model checks that it is still as it is here."""
        replicated_parameters.shadow(self.scheme, self.model, self.replicated)
        old_optimizers.watch(list(self.successors))
        dtensors.watch(self.model)
        self.structure.accept()
        if self.scheme.trusted:
            self.scheme.random.share("parallelize")

    def _modules_with(self, kind: type) -> list[nn.Module]:
        return [self.model.get_submodule(rule.name) for rule in self.rules if isinstance(rule.entry, kind)]

    def _install_passes(self, calls: passes.CallRules, needs_head: bool) -> None:
        model, scheme, outer, bases, head = self.model, self.scheme, self.family.outer, self.family.bases, self.head
        firsts, lasts, tables = map(self._modules_with, (plan.Split, plan.Gather, plan.Embed))
        if scheme.comm.name and not scheme.trusted:
            converted = passes.converted_earlier(model)
            splits = firsts or self.by_hand or any(table.target is not scheme.whole for table in tables)
            unfed = [] if splits else self._modules_with(plan.Column)
            guards.guard(scheme, model, [m for m in model.modules() if m not in converted], unfed)
        needed = [*firsts, *lasts] * bool(scheme.outer.axes) + ([head] if head and needs_head else [])
        self.structure = Structure(scheme, model, needed, self.family.findings.stacks, self.by_hand)

        self.buckets = Buckets(outer, self.bucket_members(outer, self.replicated))
        lazy: dict[nn.Module, Sequence[nn.Module]] = {}
        if self.family.stock_ends and scheme.outer.axes and not scheme.debug:
            others = [module for module in bases[0].children() if module is not lasts[0]]
            lazy = {table: [*others, firsts[0]] for table in [m for m in others if isinstance(m, Embedding)][:1]}
            lazy |= {lasts[0]: [lasts[0], bases[0], head]} if head else {}
        whole_inputs = scheme.in_model or bool(tables)
        options = passes.PassOptions(
            outer, self.family.calls or calls, whole_inputs, self.even, self.family.draws_first, lazy
        )
        hooks = UserHooks(scheme, self.structure, bases, passes.converted_earlier(model))
        wrappers = [passes.BaseForward(scheme, base, self.structure, hooks, options) for base in bases]
        passes.OuterForward(wrappers[0], self.buckets)


def _fed_whole(module: nn.Module, block: plan.Block) -> set[nn.Module]:
    """Returns the parts of a block that get a whole input, if they are column linears."""
    reading = {unwrapped(child) for name, child in module.named_modules() if name in block.reads}
    return set(module.modules()) - reading if block.gather_input or block.context else set()
