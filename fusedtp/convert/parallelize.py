"""Applies a plan in steps: it checks all entries, then builds all layers, and only then changes the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat, plan
from fusedtp._core import dtensors
from fusedtp._core.buckets import Buckets
from fusedtp._core.communicator import ALIKE
from fusedtp._core.sharding import Axes
from fusedtp._core.wrappers import unwrapped, wrappers_of
from fusedtp.convert import guards, old_optimizers, passes, replicated_parameters
from fusedtp.convert.patterns import Matches
from fusedtp.convert.rules import RULES, Copied, Head, Replacement, Rule
from fusedtp.convert.seeds import SeededForward
from fusedtp.convert.structure import Structure
from fusedtp.derive.search import Findings
from fusedtp.grid import Grid, scheme_of, variant
from fusedtp.nn.dense import with_hooks_of
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.linear import RowLinear
from fusedtp.nn.module import GridModule


@dataclass
class Family:
    """A model's plan, and what is known of the model. The defaults are for a plan that was not verified."""

    base: nn.Module  # holds the layers
    outer: nn.Module  # holds the base model and its head
    matches: Matches
    findings: Findings = field(default_factory=Findings)
    warning: str = ""
    draws_first: bool = False  # `outer` may draw random numbers before it calls `base`
    stock_ends: bool = False  # no code of the user's reads the embeddings or the last hidden state


class Conversion:
    """The constructor checks the plan. Then call `build`, `apply` and `finish`, in that order.

    `expand` may turn a rule into several, as for a linear inside an adapter.
    """

    def __init__(self, model: nn.Module, grid: Grid, family: Family, expand: Callable[[Rule], list[Rule]]) -> None:
        self.model, self.family, self.even = model, family, grid.even
        self.by_hand = any(isinstance(module, GridModule) for module in model.modules())
        entries = [(name, entry, model.get_submodule(name)) for name, entry in family.matches]
        verified, splits = (any(isinstance(e, kind) for _, e, _ in entries) for kind in (plan.Verify, plan.Split))
        changes = {"sequence_parallel": False} if verified and not splits and scheme_of(grid).outer.axes else {}
        self.grid = variant(grid, in_model=True, even=True, trusted=verified, **changes) if verified or splits else grid
        self.scheme = scheme = scheme_of(self.grid)

        gathering = [module for _, entry, module in entries if isinstance(entry, plan.Block) and entry.gather_input]
        fed = {unwrapped(child) for block in gathering for child in block.children()}
        rules = [RULES[type(e)](name, e, m, scheme, m in fed) for name, e, m in entries if type(e) is not plan.Verify]
        self.rules = _distinct(model, [each for rule in rules for each in expand(rule)])
        self.replacements = [rule for rule in self.rules if isinstance(rule, Replacement)]
        self.replaced = {rule.module: rule for rule in self.replacements}
        for rule in [*self.replacements, *(rule for rule in self.rules if not isinstance(rule, Replacement))]:
            rule.check(self.replaced)
        _check_ties(model, self.replacements)
        inside = set(family.base.modules()) if verified else ()  # a Head inside the base model makes no logits
        self.heads = [rule for rule in self.rules if isinstance(rule, Head) and rule.module not in inside]

        stated = {module: getattr(scheme, layout).axes for module, layout in family.findings.layouts.items()}
        stated |= {rule.module: rule.layout().axes for rule in self.rules if isinstance(rule, Copied)}
        parts = {key: part for rule in self.rules for key, part in rule.parts().items()}
        otherwise = None if scheme.comm.name and not verified else ()  # None: the autograd graph tells the layout
        found = replicated_parameters.find(model, stated, self.replaced, parts, otherwise)
        self.replicated = replicated_parameters.with_readers(found, family.findings.readers)

    def build(self) -> None:
        """Makes the new layers, parameters and buffers from rank 0's values. The model is not changed yet."""
        self.layers: dict[str, nn.Module] = {}
        self.successors: dict[nn.Parameter, nn.Parameter] = {}  # what replaces each dense parameter
        built: dict[tuple[nn.Module, str], nn.Module] = {}  # a module with several names is converted once
        for rule in self.replacements:
            if (key := (rule.module, repr(rule.entry))) not in built:
                built[key] = rule.build(self.grid)
            self.layers[rule.name] = layer = built[key]
            for name, parameter in rule.module.named_parameters(remove_duplicate=False):
                setattr(layer, name, self.successors.setdefault(parameter, getattr(layer, name)))
        for item in self.replicated:
            if (dense := getattr(item.owner, item.attribute)) not in self.successors:
                copy = self.scheme.distribute("parallelize", item.name, dense, item.part.stored or ((),) * dense.dim())
                self.successors[dense] = with_hooks_of(dense, copy)
        self.buffers = self._buffers_of_rank_0()

    def _buffers_of_rank_0(self) -> dict[Tensor, Tensor]:
        """In a model built by hand, a buffer that is not persistent may hold this rank's part, so it is left alone."""
        found: dict[Tensor, Tensor] = {}
        for path, module in self.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer in found or isinstance(buffer, DTensor):
                    continue
                if self.by_hand and not _compat.is_persistent(module, name):
                    found[buffer] = buffer if buffer.is_meta else buffer.to(self.scheme.device)
                else:
                    found[buffer] = self.scheme.from_rank_0("parallelize", f"{path}.{name}".lstrip("."), buffer)
        return found

    def apply(self, calls: passes.CallRules, needs_head: bool) -> None:
        """Changes the model. With `needs_head`, a later call is refused if the model has lost its head."""
        model, scheme = self.model, self.scheme
        for rule in self.replacements:
            vars(self.layers[rule.name]).update(_compat.hook_state(rule.module))  # so that hooks' handles still work
            model.set_submodule(rule.name, self.layers[rule.name])
        for item in self.replicated:
            dense = getattr(item.owner, item.attribute)
            setattr(item.owner, item.attribute, self.successors.get(dense, dense))
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, self.buffers.get(buffer, buffer))
        # A later wrapper lies outside an earlier one, and a Split or Gather must be the outermost.
        for each in [rule for rule in self.rules if not isinstance(rule.entry, plan.Split | plan.Gather)]:
            each.apply(model.get_submodule(each.name))
        for module, layout in self.family.findings.seeded.items():
            SeededForward(scheme, module, getattr(scheme, layout).axes)
        for each in [rule for rule in self.rules if isinstance(rule.entry, plan.Split | plan.Gather)]:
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
        model, scheme, outer, base, head = self.model, self.scheme, self.family.outer, self.family.base, self.head
        firsts, lasts, tables = map(self._modules_with, (plan.Split, plan.Gather, plan.Embed))
        if scheme.comm.name and not scheme.trusted:
            converted = passes.converted_earlier(model)
            splits = firsts or self.by_hand or any(table.target is not scheme.whole for table in tables)
            unfed = [] if splits else self._modules_with(plan.Column)
            guards.guard(scheme, model, [m for m in model.modules() if m not in converted], unfed)
        needed = [*firsts, *lasts] * bool(scheme.outer.axes) + ([head] if head and needs_head else [])
        self.structure = Structure(scheme, model, needed, _layer_lists(base) if scheme.trusted else [], self.by_hand)

        members = {m: m.replicated_over for m in outer.modules() if isinstance(m, GridModule) and m.scheme is scheme}
        replicated: dict[nn.Module, Axes] = {module: axes for module, axes in members.items() if axes}
        copies = [item for item in self.replicated if item.axes is not None and not item.part.stored]
        replicated |= {item.owner: item.axes or ALIKE for item in copies if scheme.comm.name}
        lazy: dict[nn.Module, Sequence[nn.Module]] = {}
        if self.family.stock_ends and scheme.outer.axes and not scheme.debug:
            others = [module for module in base.children() if module is not lasts[0]]
            lazy = {table: [*others, firsts[0]] for table in [m for m in others if isinstance(m, Embedding)][:1]}
            lazy |= {lasts[0]: [lasts[0], base, head]} if head else {}
        whole_inputs = scheme.in_model or bool(tables)
        options = passes.PassOptions(outer, base, calls, whole_inputs, self.even, self.family.draws_first, lazy)
        passes.OuterForward(passes.BaseForward(scheme, self.structure, options), Buckets(outer, replicated))


def _layer_lists(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost lists that hold layers whose attention or MLP is split."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [found for child in module.children() for found in _layer_lists(child)]
    splits = (isinstance(m, RowLinear) or wrappers_of(m) for m in module.modules())
    return [module] if any(splits) else []


def _distinct(model: nn.Module, rules: list[Rule]) -> list[Rule]:
    """Drops the rules that repeat another, as for a module with several names. Refuses rules that conflict."""

    def slot(name: str) -> tuple[nn.Module, str]:
        parent, _, child = name.rpartition(".")
        return model.get_submodule(parent), child

    kept: dict[object, Rule] = {}
    for rule in rules:
        replaces = isinstance(rule, Replacement)
        first = kept.setdefault((slot(rule.name), Replacement) if replaces else (rule.module, repr(rule.entry)), rule)
        if replaces and (not rule.name or first.entry != rule.entry):
            raise ValueError(
                f"parallelize: expected one replacement of a child module, got {rule.entry} for {rule.name!r}"
            )
    named = {(rule.name, type(rule.entry)) for rule in rules}
    by_module: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        by_module.setdefault(module, []).append(name)
    for rule in kept.values():
        replaces = isinstance(rule, Replacement)
        for name in by_module[rule.module] if replaces or isinstance(rule.entry, plan.Split | plan.Gather) else ():
            has_entry = (slot(name), Replacement) in kept if replaces else (name, type(rule.entry)) in named
            if not has_entry:
                raise ValueError(
                    f"parallelize: {rule.name!r} and {name!r} are one module, but only the first has the entry "
                    f"{rule.entry}. Give both an entry, or make them two modules."
                )
    return list(kept.values())


def _check_ties(model: nn.Module, replacements: list[Replacement]) -> None:
    storage: dict[nn.Module, set[object]] = {}
    for rule in replacements:
        storage.setdefault(rule.module, set()).add(rule.storage())
    sharing: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        sharing.setdefault(parameter, []).append(name)
    for names in sharing.values():
        if len(set().union(*[storage.get(model.get_submodule(name.rpartition(".")[0]), {None}) for name in names])) > 1:
            raise ValueError(f"parallelize: {names} are tied, but the plan would shard them differently")
