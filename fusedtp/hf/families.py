"""Finds the stacks of layers in a model, and makes the model's plan from a trial of each.

Transformers takes positions and masks from the embedding's shape, so activations are split at the first layer and
gathered after the last norm.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import unwrapped
from fusedtp.convert import patterns
from fusedtp.convert.example import LikeExample, inputs_of
from fusedtp.convert.parallelize import Family
from fusedtp.derive.search import Entries, Findings, is_plain_table
from fusedtp.hf import compat, hints
from fusedtp.hf.adapters import tokens
from fusedtp.hf.side_inputs import MEDIA, TEXT
from fusedtp.plan import Column, Embed, Experts, Head, Row, Split, Verify


def _stock_class(module: nn.Module) -> str:
    """Names the class of Transformers whose forward this module runs. Returns "" for a forward from elsewhere."""
    kind = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


def has_stock_forward(module: nn.Module) -> bool:
    own = vars(module).get("forward")
    return bool(_stock_class(module)) and (own is None or compat.only_moves(own))


def _reads(module: nn.Module, names: Collection[str]) -> bool:
    """Whether it is a Transformers model that takes one of these arguments."""
    is_model = isinstance(module, compat.pretrained_model())
    return is_model and not inspect.signature(module.forward).parameters.keys().isdisjoint(names)


def _innermost(model: nn.Module, inputs: Collection[str]) -> list[str]:
    found = {name for name, m in model.named_modules() if _reads(m, inputs)}
    outer = {name for name in found if any(other.startswith(f"{name}.".lstrip(".")) for other in found - {name})}
    return [name for name, _ in model.named_modules() if name in found - outer]


def base_names(model: nn.Module) -> list[str]:
    """Names the innermost Transformers models that read text. If there are none, it names the one model that reads
    images or sound and whose config counts attention heads."""
    encoders = [name for name in _innermost(model, MEDIA) if "head" in " ".join(vars(model.get_submodule(name).config))]
    if not (found := _innermost(model, ["input_ids"])) and len(found := encoders) != 1:
        raise ValueError(
            f"parallelize: expected example= or plan= for {type(model).__name__}, got neither. Only a "
            "transformer from Transformers that reads text, images or sound needs no example batch."
        )
    return found


def _outer_name(model: nn.Module, bases: list[str]) -> str:
    """Names the outermost Transformers model around the base models, or else the module that holds them."""
    name = bases[0].rpartition(".")[0]
    while name and not all(base.startswith(f"{name}.") for base in bases):
        name = name.rpartition(".")[0]
    while name and all(_reads(model.get_submodule(each), TEXT) for each in (name, name.rpartition(".")[0])):
        name = name.rpartition(".")[0]
    if not _reads(model.get_submodule(bases[0]), TEXT):  # a backbone, as in a detector, may lie deeper
        around = [
            each
            for each, m in model.named_modules()
            if _reads(m, MEDIA) and f"{name}.".startswith(f"{each}.".lstrip("."))
        ]
        return (around or [name])[0]
    return name


def derive(model: nn.Module, scheme: Scheme, given: patterns.Matches | None, example: Any = None) -> Family:
    """Makes the model's plan. If the user has `given` one, this returns it once confirmed, or raises."""
    core = unwrapped(model.get_base_model() if isinstance(model, compat.peft_model()) else model)
    if example is not None and _reads(core, (*TEXT, *MEDIA)):
        with contextlib.suppress(ValueError):  # made-up inputs give a plan for more kinds of call, if they run
            return derive(model, scheme, given)
    example = None if example is None else inputs_of("parallelize", core, example)
    names = base_names(model) if example is None else [next(name for name, m in model.named_modules() if m is core)]
    outer = model.get_submodule(_outer_name(model, names)) if example is None else core
    family = Family([model.get_submodule(name) for name in names], outer, [(patterns.names_of(model)[()], Verify())])
    if any(isinstance(parameter, DTensor) for base in family.bases for parameter in base.parameters()):
        raise ValueError("parallelize: the model is distributed already. Convert it once, before fully_shard.")
    wanted = Entries()
    for name, entry in given or ():
        wanted.setdefault(model.get_submodule(name), []).append(entry)
    op = f"parallelize ({type(family.bases[-1]).__name__})"
    _search(op, family, scheme, None if given is None else wanted, example)
    entries, config = family.findings.entries, getattr(family.bases[-1], "config", None)
    splits = any(isinstance(entry, Row | Experts) for each in entries.values() for entry in each)
    if not (splits or given or getattr(config, "base_model_tp_plan", None)):
        raise ValueError(f"{op}: found no attention or MLP that can be split. Pass plan= (see fusedtp.plan).")

    odd = _add_ends(model, family, scheme)
    family.matches += _by_name(model, [(name, e) for name, m in model.named_modules() for e in entries.get(m, ())])
    if given is not None:
        _confirm(given, family)
    if example is not None:
        family.calls = LikeExample(core, example)
    elif outer not in family.bases:
        has_encoder = any(module not in family.bases and list(module.children()) for module in outer.children())
        family.draws_first = has_encoder or not has_stock_forward(outer)
        base, *more = family.bases
        family.stock_ends = bool(_stock_class(outer) and _stock_class(base)) and not (more or "forward" in vars(base))
    towers = _towers(outer, family.bases)
    others = [] if outer in family.bases else _beside(outer, family.bases)
    family.towers = others if towers else []
    # No trial has shown which parameters the code beside the base models reads, so it may read all of its own.
    family.findings.readers += [(part, top) for top in [*towers.values(), *others] for part in top.modules()]
    of_text = [name for name, tower in towers.items() if _reads(tower, TEXT)]  # towers.py looks after the others
    whole = ", ".join(dict.fromkeys([*map(patterns.starred, family.findings.unsplit), *of_text, *odd]))
    notes = [f"these modules are not split, and run whole on every rank: {whole}."] if whole else []
    notes += [f"it runs without sequence parallelism, since {cause}."] if (cause := family.findings.cause) else []
    family.warning = f"{op}: {' And '.join(notes)}" if notes and scheme.inner.features else ""
    return family


def _search(op: str, family: Family, scheme: Scheme, given: Entries | None, example: Any) -> None:
    """Fills the family's findings. An encoder-decoder's encoder for images or sound becomes a base model too, unless
    no trial of it succeeds. All base models have sequence parallelism, or none has."""
    outer: Any = family.outer
    found = Findings()
    if example is None and getattr(getattr(outer, "config", None), "is_encoder_decoder", False):
        encoders = [outer.get_submodule(name) for name in _innermost(outer, MEDIA) if name]
        for encoder in [each for each in encoders if each is outer.get_encoder() and each not in family.bases]:
            with contextlib.suppress(ValueError):
                hints.search(op, encoder, scheme, given, found)
                family.bases.insert(0, encoder)
    for base in [base for base in family.bases if base not in found.tried]:
        hints.search(op, base, scheme, given, found, example)
    found.cause = found.cause or _loops_itself(family, found.stacks) * bool(scheme.outer.axes)
    if found.cause and any(Split() in each for each in found.entries.values()):
        found = Findings(cause=found.cause)
        for base in family.bases:
            hints.search(op, base, scheme, given, found)
    family.findings = found


def _loops_itself(family: Family, stacks: list[nn.Module]) -> str:
    """No trial covers the code around a base model. Returns a phrase if Transformers' code there names its layers."""
    for module in filter(_stock_class, family.outer.modules()):
        if module not in family.bases and not set(module.modules()).isdisjoint(family.bases):
            source = inspect.getsource(type(module).forward)
            for name in [name for name, each in module.named_modules() if each in stacks and f".{name}" in source]:
                return f"{type(module).__name__} calls {name} itself"
    return ""


def _add_ends(model: nn.Module, family: Family, scheme: Scheme) -> list[str]:
    """Adds the entries for the head, and for the tables that are tied to a split one. These and the embeddings may all
    be tied. So if one cannot be sharded, as when it has LoRA, none is. Returns the heads with a class of their own."""
    outer, entries = family.outer, family.findings.entries
    inside = {module for base in family.bases for module in base.modules()}
    head = outer.get_output_embeddings() if isinstance(outer, compat.pretrained_model()) else None
    heads = {key: m for key, m in outer.named_modules() if m is head or key in ("lm_head", "classifier")}
    heads = {key: tokens.table_in(m) for key, m in heads.items() if m not in inside}
    ends: dict[nn.Module, Any] = {m: entry for m, each in entries.items() for entry in each if isinstance(entry, Embed)}
    weights = {module.weight for module in ends}
    ends |= {
        m: Embed("whole") for m in outer.modules() if m not in inside and is_plain_table(m) and m.weight in weights
    }
    ends |= {module: Head() for module in heads.values() if type(module) is nn.Linear}
    ends |= {m: Head() for m, each in entries.items() if Head() in each and m.weight in weights}

    tables = [
        m for base in family.bases for m in base.children() if any(isinstance(t, nn.Embedding) for t in m.modules())
    ]
    adapted = any(type(tokens.table_in(m)).__module__.startswith("peft.") for m in [*tables, *heads.values()])
    kept = {p for module in model.modules() if module not in ends for p in module.parameters(recurse=False)}
    nested = any("." in key for key in heads)  # the code around such a head may read its weight
    shards = not (adapted or any(m.weight in kept for m in ends) or (nested and hints.reads_any(outer, ends, scheme)))
    entries.update({module: [entry] * shards for module, entry in ends.items()})
    return [key for key, m in heads.items() if isinstance(m, nn.Linear) and type(m) is not nn.Linear]


def _by_name(model: nn.Module, matches: patterns.Matches) -> patterns.Matches:
    """Moves each entry of a table to all the names of that table. PEFT puts it inside a wrapper for trainable tokens,
    and gives it a second name for prompts."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    found: patterns.Matches = []
    for name, entry in matches:
        is_table = isinstance(entry, Embed | Head)
        found += [(each, entry) for each in (names[tokens.table_in(model.get_submodule(name))] if is_table else [name])]
    return found


def _confirm(given: patterns.Matches, family: Family) -> None:
    """Adopts the user's plan. It must equal the derived one, but may set `regather` and omit an Embed or a Head."""
    plain = [(name, dataclasses.replace(e, regather=False) if isinstance(e, Column) else e) for name, e in given]
    wanted, cause = {(name, repr(entry)) for name, entry in plain}, family.findings.cause
    derived = {(n, repr(e)) for n, e in family.matches if not isinstance(e, Embed | Head) or (n, repr(e)) in wanted}
    for name, _ in sorted(wanted ^ derived)[:1]:
        expected, got = (" and ".join(sorted(e for n, e in each if n == name)) for each in (derived, wanted))
        raise ValueError(
            f"parallelize: with Verify() and the plan's other entries, expected {expected or 'no entry'} for {name!r} "
            f"on this grid, got {got or 'no entry'}.{cause and f' Activations stay whole, since {cause}.'}"
        )
    family.matches = given


def _beside(module: nn.Module, bases: list[nn.Module]) -> list[nn.Module]:
    """Returns the outermost modules that neither hold a base model nor are a head: encoders and their projectors."""
    head = module.get_output_embeddings() if isinstance(module, compat.pretrained_model()) else None
    children = [child for child in module.children() if child is not head and child not in bases]
    holds = {child for child in children if not set(child.modules()).isdisjoint(bases)}
    return [each for child in children for each in (_beside(child, bases) if child in holds else [child])]


def _towers(outer: nn.Module, bases: list[nn.Module]) -> dict[str, nn.Module]:
    """Returns the Transformers models beside the base models, such as an encoder for images."""
    inside = {module for base in bases for module in base.modules()}
    found = {name: m for name, m in outer.named_modules() if isinstance(m, compat.pretrained_model())}
    found = {name: m for name, m in found.items() if inside.isdisjoint(m.modules())}
    return {name: m for name, m in found.items() if not any(name.startswith(f"{other}.") for other in found)}
