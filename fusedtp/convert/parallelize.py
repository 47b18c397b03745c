"""Applies a plan: first checks all of it, then changes the model."""

from __future__ import annotations

import fnmatch
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp import plan as entries
from fusedtp._core import dtensors
from fusedtp._core.communicator import ALIKE
from fusedtp._core.headers import agree
from fusedtp._core.sharding import Axes
from fusedtp._core.wrappers import wrappers_of
from fusedtp.convert import guards, old_optimizers, passes, replicated_parameters
from fusedtp.convert.derived import rules_for
from fusedtp.convert.rules import Copied, Gather, Replacement, Rule, Split
from fusedtp.convert.structure import Structure
from fusedtp.grid import Grid, scheme_of, variant
from fusedtp.hf import compat, families
from fusedtp.hf.lm import causal
from fusedtp.hf.methods import accelerate_guard, initialize, install
from fusedtp.hf.recorded_outputs import TransformersCalls
from fusedtp.nn.dense import with_hooks_of
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.linear import RowLinear
from fusedtp.nn.module import GridModule

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    grid: Grid,
    plan: entries.Plan | None = None,
    *,
    gather_logits: Literal[True, "dtensor"] = True,
    fused_loss: bool = False,
) -> Model:
    """Spreads `model` over `grid`, in place, starting from rank 0's values. Make the optimizer afterwards.

    Args:
        plan: None for a Transformers model, whose plan is derived from its config and its code, or a mapping as
            in `fusedtp.plan`. `{}` converts nothing, for a model whose modules were swapped by hand. In every case
            the parameters that are left become copies on the grid's mesh, and get the dense model's gradients.
        gather_logits: with "dtensor", a language model's logits stay split over the classes, as a DTensor on which
            stock operators give the dense result, and it computes its loss on the shards.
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

    with compat.naming_untested(), install.without_hub_kernels(model):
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
        if gather_logits not in (True, "dtensor"):
            raise ValueError(
                f"parallelize: expected gather_logits to be True, or 'dtensor' for split logits, got {gather_logits!r}"
            )
        self.model, self.given, builtin = model, grid, plan is None
        self.by_hand = any(isinstance(module, GridModule) for module in model.modules())
        self.family = family = families.recognise(model, scheme_of(grid)) if builtin else families.Family(model, model)
        self.base, self.outer = family.base, family.outer
        matches = _match(model, family.patterns if plan is None else plan) + family.entries
        changes = {} if family.sequence_parallel else {"sequence_parallel": False}
        splits = builtin or any(isinstance(entry, entries.Split) for _, entry in matches)
        self.grid = variant(grid, in_model=True, even=True, trusted=builtin, **changes) if splits else grid
        self.scheme = scheme = scheme_of(self.grid)
        self.rules = _distinct(model, [r for n, e in matches for r in rules_for(n, e, model.get_submodule(n), scheme)])
        self.columns = {rule.module for rule in self.rules if isinstance(rule.entry, entries.Column)}
        for rule in self.rules:
            rule.check(self.columns)
        self.replacements = [rule for rule in self.rules if isinstance(rule, Replacement)]
        _check_ties(model, self.replacements)
        self.heads = [rule.name for rule in self.rules if isinstance(rule.entry, entries.Head)]
        self.stay_split = stay_split = gather_logits == "dtensor"
        if stay_split and (len(self.heads) != 1 or (builtin and not causal.generates(self.outer))):
            raise ValueError(
                "parallelize: gather_logits='dtensor' expects a causal language model with a plain "
                f"head, or a plan with one Head, got {type(self.outer).__name__}"
            )
        self.shards_loss = stay_split and causal.generates(self.outer) and causal.has_stock_loss(self.outer)
        replaced = {rule.module for rule in self.replacements}
        if builtin and stay_split:
            causal.check_logits(self.outer, model.get_submodule(self.heads[0]), replaced, scheme.device)
        self.fused_loss, self.transform = fused_loss, None  # type: bool, Any
        if fused_loss or builtin:
            heads = [model.get_submodule(name) for name in self.heads]
            self.transform = causal.transform_of(self.outer, heads, replaced, scheme.device, fused_loss)
        stated = {rule.module: rule.layout().axes for rule in self.rules if isinstance(rule, Copied)}
        parts = {key: part for rule in self.rules for key, part in rule.parts().items()}
        found = replicated_parameters.find(
            model, stated, replaced, parts, None if scheme.comm.name and not builtin else ()
        )
        self.leftovers = replicated_parameters.with_readers(found, family.readers)
        self.draws_first = builtin and causal.may_draw_before(self.outer, self.base)
        self.stock_ends = builtin and families.has_stock_ends(self.outer, self.base)

    def build(self) -> tuple[dict[str, nn.Module], dict[nn.Parameter, nn.Parameter]]:
        """The new layers by name, and each dense parameter's successor. The model is not changed yet."""
        layers: dict[str, nn.Module] = {}
        successors: dict[nn.Parameter, nn.Parameter] = {}
        built: dict[tuple[nn.Module, str], nn.Module] = {}  # a module with several names is converted once
        for rule in self.replacements:
            if (key := (rule.module, repr(rule.entry))) not in built:
                built[key] = rule.build(self.grid)
            layers[rule.name] = layer = built[key]
            for name, parameter in rule.module.named_parameters(remove_duplicate=False):
                setattr(layer, name, successors.setdefault(parameter, getattr(layer, name)))
        for item in self.leftovers:
            if (dense := getattr(item.owner, item.attribute)) not in successors:
                copy = self.scheme.distribute("parallelize", item.name, dense, item.part.stored or ((),) * dense.dim())
                successors[dense] = with_hooks_of(dense, copy)
        self.buffers = self._buffers_of_rank_0()
        return layers, successors

    def _buffers_of_rank_0(self) -> dict[Tensor, Tensor]:
        """In a model that was built by hand, a buffer that is not persistent may hold this rank's part. It stays."""
        found: dict[Tensor, Tensor] = {}
        for path, module in self.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer in found or isinstance(buffer, DTensor):
                    continue
                if self.by_hand and not _compat.is_persistent(module, name):
                    found[buffer] = buffer if buffer.is_meta else buffer.to(self.scheme.device)
                else:
                    found[buffer] = self.scheme.replicate("parallelize", f"{path}.{name}".lstrip("."), buffer)
        return found

    def apply(self, layers: Mapping[str, nn.Module], successors: Mapping[nn.Parameter, nn.Parameter]) -> None:
        model, scheme, outer = self.model, self.scheme, self.outer
        for rule in self.replacements:
            vars(layers[rule.name]).update(_compat.hook_state(rule.module))  # the same tables, so that handles work
            model.set_submodule(rule.name, layers[rule.name])
        for item in self.leftovers:
            dense = getattr(item.owner, item.attribute)
            setattr(item.owner, item.attribute, successors.get(dense, dense))
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, self.buffers.get(buffer, buffer))
        for each in self.rules:
            each.apply(model.get_submodule(each.name))
        head: Any = model.get_submodule(self.heads[0]) if self.heads else None
        structure = self._open_passes(head)
        causal.adapt(outer, scheme, head, self.stay_split, self.shards_loss, self.transform, self.fused_loss)
        initialize.adapt(model, scheme, {layers[rule.name]: rule.module for rule in self.replacements})
        accelerate_guard.adapt(model)
        install.adapt(model, scheme)
        replicated_parameters.shadow(scheme, model, self.leftovers)
        old_optimizers.watch(list(successors))
        dtensors.watch(model)
        structure.accept()
        if scheme.trusted:
            scheme.random.share("parallelize")

    def _modules_with(self, kind: Any) -> list[nn.Module]:
        return [self.model.get_submodule(rule.name) for rule in self.rules if isinstance(rule.entry, kind)]

    def _open_passes(self, head: nn.Module | None) -> Structure:
        model, scheme, outer, base = self.model, self.scheme, self.outer, self.base
        firsts, lasts, tables = map(self._modules_with, (entries.Split, entries.Gather, entries.Embed))
        converted = passes.converted_earlier(model)
        if scheme.comm.name and not scheme.trusted:
            unfed = [] if firsts or tables or self.by_hand else self._modules_with(entries.Column)
            guards.guard(scheme, model, [m for m in model.modules() if m not in converted], unfed)
        needed = [*firsts, *lasts] * bool(scheme.outer.axes)
        needed += [head] if head and (self.stay_split or self.fused_loss) else []
        structure = Structure(scheme, model, needed, _layer_lists(base) if scheme.trusted else [], self.by_hand)
        members = {m: m.replicated_over for m in outer.modules() if isinstance(m, GridModule) and m.scheme is scheme}
        replicated: dict[nn.Module, Axes] = {module: axes for module, axes in members.items() if axes}
        copies = [item for item in self.leftovers if item.axes is not None and not item.part.stored]
        replicated |= {item.owner: item.axes or ALIKE for item in copies if scheme.comm.name}
        lazy: dict[nn.Module, Sequence[nn.Module]] = {}
        if self.stock_ends and scheme.outer.axes and not scheme.debug:
            others = [module for module in base.children() if module is not lasts[0]]
            lazy = {table: [*others, firsts[0]] for table in [m for m in others if isinstance(m, Embedding)][:1]}
            lazy |= {lasts[0]: [lasts[0], base, head]} if head else {}
        rules, whole_inputs = TransformersCalls(self.family.outputs), scheme.in_model or bool(tables)
        options = passes.PassOptions(outer, base, rules, whole_inputs, self.given.even, self.draws_first, lazy)
        passes.install(scheme, structure, options, replicated)
        return structure


def _layer_lists(module: nn.Module) -> list[nn.Module]:
    """The outermost lists that hold layers whose attention or MLP is split."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [found for child in module.children() for found in _layer_lists(child)]
    splits = (isinstance(m, RowLinear) or wrappers_of(m) for m in module.modules())
    return [module] if any(splits) else []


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
