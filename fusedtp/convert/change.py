"""Applies rules to a model in steps: it checks them all, then builds all layers, and only then changes the model."""

from __future__ import annotations

from collections.abc import Container, Mapping

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat, plan
from fusedtp._core.communicator import ALIKE
from fusedtp._core.sharding import Axes
from fusedtp.convert import replicated_parameters
from fusedtp.convert.replicated_parameters import Part, ReplicatedParameter
from fusedtp.convert.rules import Copied, Head, Replacement, Rule
from fusedtp.grid import Grid, scheme_of
from fusedtp.nn.dense import with_hooks_of
from fusedtp.nn.module import GridModule


class Change:
    """The constructor checks the rules. Every plain parameter that they do not convert will be replicated.

    Args:
        stated: for some modules, the axes that split the activations which their parameters meet.
        by_hand: whether the user has built the model from our layers.
    """

    op = "parallelize"
    settled: Container[nn.Module | Tensor] = ()  # the buffers that the ranks have in common already

    def __init__(
        self, model: nn.Module, grid: Grid, rules: list[Rule], stated: Mapping[nn.Module, Axes], by_hand: bool
    ) -> None:
        self.model, self.grid, self.scheme, self.by_hand = model, grid, scheme_of(grid), by_hand
        self.rules = _distinct(model, rules)
        self.replacements = [rule for rule in self.rules if isinstance(rule, Replacement)]
        self.replaced = {rule.module: rule for rule in self.replacements}
        for rule in [*self.replacements, *(rule for rule in self.rules if not isinstance(rule, Replacement))]:
            rule.check(self.replaced)
        aliases = _aliases_of_biases(model, self.replacements) if self.scheme.trusted else {}
        _check_ties(model, self.replacements, aliases)

        self.stated = {**stated, **{rule.module: rule.layout().axes for rule in self.rules if isinstance(rule, Copied)}}
        parts = {key: part for rule in self.rules for key, part in rule.parts().items()} | aliases
        otherwise = None if self.scheme.comm.name and not self.scheme.trusted else ()  # None: the autograd graph tells
        self.replicated = replicated_parameters.find(model, self.stated, self.replaced, parts, otherwise)
        self.readers = [pair for rule in self.rules for pair in rule.readers()]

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
                copy = self.scheme.distribute(self.op, item.name, dense, item.part.stored or ((),) * dense.dim())
                self.successors[dense] = with_hooks_of(dense, copy)
        self.buffers = self._buffers_of_rank_0()

    def _buffers_of_rank_0(self) -> dict[Tensor, Tensor]:
        """In a model built by hand, a buffer that is not persistent may hold this rank's part, so it is left alone."""
        found: dict[Tensor, Tensor] = {}
        for path, module in self.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer in found or buffer in self.settled or isinstance(buffer, DTensor):
                    continue
                if self.by_hand and not _compat.is_persistent(module, name):
                    found[buffer] = buffer if buffer.is_meta else buffer.to(self.scheme.device)
                else:
                    found[buffer] = self.scheme.from_rank_0(self.op, f"{path}.{name}".lstrip("."), buffer)
        return found

    def put_in(self) -> None:
        """Changes the model, but for the wrappers of `Split` and `Gather`, which must be the outermost."""
        model = self.model
        for rule in self.replacements:
            vars(self.layers[rule.name]).update(_compat.hook_state(rule.module))  # so that hooks' handles still work
            model.set_submodule(rule.name, self.layers[rule.name])
        for item in self.replicated:
            dense = getattr(item.owner, item.attribute)
            setattr(item.owner, item.attribute, self.successors.get(dense, dense))
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, self.buffers.get(buffer, buffer))
        for each in [rule for rule in self.rules if not isinstance(rule.entry, plan.Split | plan.Gather)]:
            each.apply(model.get_submodule(each.name))

    def bucket_members(self, outer: nn.Module, items: list[ReplicatedParameter]) -> dict[nn.Module, Axes]:
        """Returns the modules whose gradients may share an all-reduce, with the axes of that sum."""
        scheme = self.scheme
        ours = {m: m.replicated_over for m in outer.modules() if isinstance(m, GridModule) and m.scheme is scheme}
        copies = [item for item in items if item.axes is not None and not item.part.stored and scheme.comm.name]
        return {m: axes for m, axes in ours.items() if axes} | {item.owner: item.axes or ALIKE for item in copies}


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


def _aliases_of_biases(model: nn.Module, replacements: list[Replacement]) -> dict[tuple[nn.Module, str], Part]:
    """BERT's head has a second name for its bias, on the module around it. That name follows the sharded bias."""
    heads = [(model.get_submodule(r.name.rpartition(".")[0]), r.module) for r in replacements if isinstance(r, Head)]
    tied = [owner for owner, head in heads if head.bias is not None and getattr(owner, "bias", None) is head.bias]
    return {(owner, "bias"): Part(stored=True) for owner in tied}


def _check_ties(model: nn.Module, replacements: list[Replacement], aliases: Container[tuple[nn.Module, str]]) -> None:
    storage: dict[nn.Module, set[object]] = {}
    for rule in replacements:
        storage.setdefault(rule.module, set()).add(rule.storage())
    sharing: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        if (model.get_submodule(owner), attribute) not in aliases:
            sharing.setdefault(parameter, []).append(name)
    for names in sharing.values():
        if len(set().union(*[storage.get(model.get_submodule(name.rpartition(".")[0]), {None}) for name in names])) > 1:
            raise ValueError(f"parallelize: {names} are tied, but the plan would shard them differently")
