"""Applies a plan: first checks all of it, then changes the model."""

from __future__ import annotations

import fnmatch
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from torch import nn

from fusedtp import _compat
from fusedtp import plan as entries
from fusedtp._core.buckets import Buckets
from fusedtp._core.debug import WatchCopies
from fusedtp._core.headers import agree
from fusedtp.convert import added, hooks, leftovers, outputs, stale
from fusedtp.convert.derived import rules_for
from fusedtp.convert.rules import Copied, Gather, Replacement, Rule, Split
from fusedtp.grid import Grid, scheme_of, variant
from fusedtp.hf import causal, compat, families, initialize, methods, stock
from fusedtp.nn.dense import with_hooks_of
from fusedtp.nn.module import GridModule

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    grid: Grid,
    plan: entries.Plan | None = None,
    *,
    gather_logits: bool | Literal["dtensor"] = True,
    fused_loss: bool = False,
) -> Model:
    """Spreads `model` over `grid`, in place, starting from rank 0's values. Make the optimizer afterwards.

    Args:
        plan: None for a Transformers model, whose plan is derived from its config and its code, or a mapping as
            in `fusedtp.plan`. `{}` converts nothing, for a model whose modules were swapped by hand. In every case
            the parameters that are left become copies on the grid's mesh, and get the dense model's gradients.
        gather_logits: with "dtensor", a language model's logits stay split over the classes, as a DTensor on which
            stock operators give the dense result, and it computes its loss on the shards. With False they are this
            rank's plain block in the inner layout.
        fused_loss: a causal language model that is given `labels` computes its head and its loss together, and returns
            `logits=None`. It is refused unless all that the model does to its logits is to scale and cap them.
    """
    if not isinstance(model, nn.Module) or not isinstance(grid, Grid):
        raise TypeError(
            f"parallelize: expected a module and a Grid, got {type(model).__name__} and {type(grid).__name__}"
        )
    made: list[_Conversion] = []

    def check() -> tuple[dict[str, Any], list[int]]:
        made.append(_Conversion(model, grid, plan, gather_logits, fused_loss))
        shared = {"how many modules the plan names": len(made[0].rules), "gather_logits": gather_logits}
        shared |= {
            "fused_loss": bool(fused_loss),
            "whether the head can be fused": not isinstance(made[0].transform, str),
        }
        return shared | {"the digest of the derived plan": zlib.crc32(repr(made[0].family.entries).encode())}, []

    with compat.naming_untested(), methods.without_hub_kernels(model):
        agree(scheme_of(grid).comm.group, "parallelize", check)
        if made[0].family.warning:  # before anything changes, since it may be an error
            warnings.warn(made[0].family.warning, stacklevel=2)
        built = made[0].build()
    made[0].apply(*built)
    return model


class _Conversion:
    """Making one checks the plan."""

    def __init__(
        self, model: nn.Module, grid: Grid, plan: entries.Plan | None, gather_logits: bool | str, fused_loss: bool
    ) -> None:
        if isinstance(gather_logits, str) and gather_logits not in ("dtensor", ""):
            raise ValueError(
                f"parallelize: expected gather_logits to be True, False or 'dtensor', got {gather_logits!r}"
            )
        self.model, self.given, self.gather_logits, builtin = model, grid, gather_logits, plan is None
        self.family = family = families.recognise(model, scheme_of(grid)) if builtin else families.Family(model, model)
        self.base, self.outer = family.base, family.outer
        matches = _match(model, family.patterns if plan is None else plan) + family.entries
        changes = {} if family.sequence_parallel else {"sequence_parallel": False}
        splits = builtin or any(isinstance(entry, entries.Split) for _, entry in matches)
        self.grid = variant(grid, in_model=True, even=True, trusted=builtin, **changes) if splits else grid
        self.scheme = scheme = scheme_of(self.grid)
        self.rules = _distinct(model, [r for n, e in matches for r in rules_for(n, e, model.get_submodule(n), scheme)])
        for rule in self.rules:
            rule.check(self.rules)
        self.replacements = [rule for rule in self.rules if isinstance(rule, Replacement)]
        _check_ties(model, self.replacements)
        self.heads = [rule.name for rule in self.rules if isinstance(rule.entry, entries.Head)]
        stay_split = not gather_logits or gather_logits == "dtensor"
        if stay_split and (len(self.heads) != 1 or (builtin and not causal.generates(self.outer))):
            raise ValueError(
                f"parallelize: gather_logits={gather_logits or False!r} expects a causal language model with a plain "
                f"head, or a plan with one Head, got {type(self.outer).__name__}"
            )
        splits_logits = stay_split and causal.generates(self.outer)
        self.shards_loss = splits_logits and causal.has_stock_loss(self.outer, scheme.device)
        if splits_logits and not gather_logits and not self.shards_loss:
            raise ValueError(
                "parallelize: expected gather_logits=True or 'dtensor' for a model with a loss_function of its own, "
                "got False"
            )
        replaced = {rule.module for rule in self.replacements}
        if builtin and stay_split:
            causal.check_logits(self.outer, model.get_submodule(self.heads[0]), replaced, scheme.device)
        self.fused_loss, self.transform = fused_loss, None  # type: bool, Any
        if fused_loss or builtin:
            heads = [model.get_submodule(name) for name in self.heads]
            self.transform = causal.transform_of(self.outer, heads, replaced, scheme.device, fused_loss)
        stated = {rule.module: rule.layout().axes for rule in self.rules if isinstance(rule, Copied)}
        parts = {key: part for rule in self.rules for key, part in rule.parts().items()}
        found = leftovers.find(model, stated, replaced, parts, None if scheme.comm.name and not builtin else ())
        self.leftovers = leftovers.with_readers(found, family.readers)
        self.stock_ends = builtin and families.has_stock_ends(self.outer, self.base)

    def build(self) -> tuple[dict[str, nn.Module], dict[nn.Parameter, nn.Parameter]]:
        """The new layers by name, and each dense parameter's successor. The model is not changed yet."""
        layers: dict[str, nn.Module] = {}
        successors: dict[nn.Parameter, nn.Parameter] = {}
        for index, rule in enumerate(self.replacements):
            twins = [r.name for r in self.replacements[:index] if r.module is rule.module and r.entry == rule.entry]
            layers[rule.name] = layer = layers[twins[0]] if twins else rule.build(self.grid)
            for name, parameter in rule.module.named_parameters(remove_duplicate=False):
                setattr(layer, name, successors.setdefault(parameter, getattr(layer, name)))
        for item in self.leftovers:
            if (dense := getattr(item.owner, item.attribute)) not in successors:
                copy = self.scheme.distribute("parallelize", item.name, dense, item.part.stored or ((),) * dense.dim())
                successors[dense] = with_hooks_of(dense, copy)
        return layers, successors

    def apply(self, layers: Mapping[str, nn.Module], successors: Mapping[nn.Parameter, nn.Parameter]) -> None:
        model, scheme, outer = self.model, self.scheme, self.outer
        for rule in self.replacements:
            vars(layers[rule.name]).update(_compat.hook_state(rule.module))  # the same tables, so that handles work
            model.set_submodule(rule.name, layers[rule.name])
        for item in self.leftovers:
            dense = getattr(item.owner, item.attribute)
            setattr(item.owner, item.attribute, successors.get(dense, dense))
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(scheme.device))
        for each in self.rules:
            each.apply(model.get_submodule(each.name))
        head: Any = model.get_submodule(self.heads[0]) if self.heads else None
        self._open_passes(head)
        causal.adapt(outer, scheme, head, self.gather_logits, self.shards_loss, self.transform, self.fused_loss)
        initialize.adapt(model, scheme, {layers[rule.name]: rule.module for rule in self.replacements})
        stock.adapt(model)
        methods.adapt(model, scheme)
        added.watch(model, self.base)
        leftovers.shadow(scheme, model, self.leftovers)
        stale.watch(list(successors))
        for module in dict.fromkeys((model, outer)) if scheme.debug else ():  # a wrapper may skip `outer`'s hooks
            WatchCopies(scheme, module)
            if scheme.in_model or any(isinstance(rule.entry, entries.Embed) for rule in self.rules):  # whole inputs
                hooks.WatchBatch(scheme, module)

    def _open_passes(self, head: nn.Module | None) -> None:
        scheme, outer = self.scheme, self.outer
        members: Any = {m: m.copied_over for m in outer.modules() if isinstance(m, GridModule) and m.copied_over}
        members = {m: axes for m, axes in members.items() if m.scheme.comm is scheme.comm}
        members |= {item.owner: item.axes for item in self.leftovers if item.axes and not item.part.stored}
        top = hooks.ModelForward(scheme, outer, self.base, Buckets(outer, members))
        if self.stock_ends and scheme.outer.axes and not scheme.debug:
            first, last = (
                self.model.get_submodule(r.name) for kind in (Split, Gather) for r in self.rules if type(r) is kind
            )
            others = [module for module in self.base.children() if module is not last]
            for table in [module for module in others if hasattr(module, "lazy")][:1]:
                top.ends.append((table.lazy, [*others, first]))
            if head:
                gather = next(hook for hook in _compat.call_hooks(last) if isinstance(hook, hooks.GatherOutput))
                top.ends.append((gather.lazy, [last, self.base, head]))
        if self.grid is not self.given:
            hooks.Begin(scheme, self.base, self.grid.even, top, self.family.outputs)
        if self.family.outputs and scheme.outer.axes:
            outputs.GatherRecorded(scheme, self.base, self.family.outputs)


def _match(model: nn.Module, plan: Any) -> list[tuple[str, entries.Entry]]:
    """By the module's name in the model."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"parallelize: expected plan to be a mapping or None, got {type(plan).__name__}")

    def parts(name: str) -> list[str]:
        return [part for part in name.split(".") if part and part not in _compat.WRAPPED_NAMES]

    names = {tuple(parts(name)): name for name, _ in model.named_modules(remove_duplicate=False)}  # innermost wins
    matches = []
    for pattern, listed in plan.items():
        wanted = parts(pattern)
        found = [
            name
            for key, name in names.items()
            if len(key) == len(wanted) and all(map(fnmatch.fnmatchcase, key, wanted))
        ]
        if not found:
            examples = ", ".join(list(names.values())[1:9])
            raise ValueError(
                f"parallelize: the plan's pattern {pattern!r} matches no module. Names start with: {examples}"
            )
        for entry in listed if isinstance(listed, list | tuple) else [listed]:
            if not isinstance(entry, entries.Entry):
                raise TypeError(f"parallelize: expected an entry from fusedtp.plan for {pattern!r}, got {entry!r}")
            matches += [(name, entry) for name in found]
    return matches


def _distinct(model: nn.Module, rules: list[Rule]) -> list[Rule]:
    """A module may have several names. A parent's child is replaced once, and a module is hooked once."""

    def slot(name: str) -> tuple[nn.Module, str]:
        parent, _, child = name.rpartition(".")
        return model.get_submodule(parent), child

    kept: dict[Any, Rule] = {}
    for rule in rules:
        replaces = isinstance(rule, Replacement)
        first = kept.setdefault((slot(rule.name), Replacement) if replaces else (rule.module, repr(rule.entry)), rule)
        if replaces and (not rule.name or first.entry != rule.entry):
            raise ValueError(
                f"parallelize: expected one replacement of a child module, got {rule.entry} for {rule.name!r}"
            )
    named = {(rule.name, type(rule)) for rule in rules}
    by_module: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        by_module.setdefault(module, []).append(name)
    for rule in kept.values():
        for name in by_module[rule.module] if isinstance(rule, Replacement | Split | Gather) else ():
            if (name, type(rule)) not in named and not (
                isinstance(rule, Replacement) and (slot(name), Replacement) in kept
            ):
                raise ValueError(
                    f"parallelize: {rule.name!r} and {name!r} are one module, but only the first has the entry "
                    f"{rule.entry}. Give both an entry, or make them two modules."
                )
    return list(kept.values())


def _check_ties(model: nn.Module, replacements: list[Replacement]) -> None:
    storage: dict[nn.Module, set[Any]] = {}
    for rule in replacements:
        storage.setdefault(rule.module, set()).add(rule.storage())
    sharing: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        sharing.setdefault(parameter, []).append(name)
    for names in sharing.values():
        if len(set().union(*[storage.get(model.get_submodule(name.rpartition(".")[0]), {None}) for name in names])) > 1:
            raise ValueError(f"parallelize: {names} are tied, but the plan would shard them differently")
