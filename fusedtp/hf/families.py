"""Finds the Transformers model inside a model, and makes its plan. GPT-2's and ViT's are fixed, and others are derived.

Transformers takes positions and masks from the embedding's shape, so activations are split at the first layer and
gathered after the last norm.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from fusedtp._core.schemes import Scheme
from fusedtp.convert import patterns
from fusedtp.convert.parallelize import Family
from fusedtp.derive.search import Entries
from fusedtp.hf import compat, hints
from fusedtp.hf.adapters import tokens
from fusedtp.plan import Block, Column, Copied, Dropout, Embed, Experts, Gather, Head, Norm, Plan, Row, Split, Verify

_PER_SAMPLE = ("attention_mask", "position_embeddings", "position_ids")


def _gpt2(base: Any) -> Plan:
    if base.config.add_cross_attention:
        raise ValueError("parallelize: expected a GPT-2 without cross-attention, got add_cross_attention=True")
    head_dim = base.h[0].attn.head_dim
    return {
        "w[tp]e": Embed("whole"),
        "drop": Dropout("whole"),
        "h.0": Split(),
        "h.*.ln_[12]": Norm(),
        "h.*.attn": Block(per_sample=_PER_SAMPLE, rescale=("split_size", "num_heads")),
        "h.*.attn.c_attn": Column(sections=3, head_dim=head_dim),
        "h.*.attn.c_proj": Row(head_dim),
        "h.*.attn.resid_dropout": Dropout(),
        "h.*.mlp": Copied("inner"),
        "h.*.mlp.c_fc": Column(),
        "h.*.mlp.c_proj": Row(),
        "h.*.mlp.dropout": Dropout(),
        "ln_f": [Norm(), Gather()],
    }


def _vit(base: Any) -> Plan:
    head_dim = base.layers[0].attention.head_dim
    return {
        "embeddings.dropout": Dropout("whole"),
        "layers.0": Split(),
        "layers.*.layernorm_*": Norm(),
        "layers.*.attention": Block(("q_proj", "k_proj", "v_proj"), _PER_SAMPLE),
        "layers.*.attention.[qkv]_proj": Column(head_dim=head_dim),
        "layers.*.attention.o_proj": Row(head_dim),
        "layers.*.mlp": Copied("inner"),
        "layers.*.mlp.fc1": Column(),
        "layers.*.mlp.fc2": Row(),
        "layers.*.dropout": Dropout(),
        "layernorm": [Norm(), Gather()],
    }


def _stock_class(module: nn.Module) -> str:
    """Names the class of Transformers whose forward this module runs. Returns "" for a forward from elsewhere."""
    kind = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


def fixed_plan(module: nn.Module) -> Callable[[Any], Plan] | None:
    return {"GPT2Model": _gpt2, "ViTModel": _vit}.get(_stock_class(module))


def has_stock_forward(module: nn.Module) -> bool:
    own = vars(module).get("forward")
    return bool(_stock_class(module)) and (own is None or compat.only_moves(own))


def _reads_tokens(module: nn.Module) -> bool:
    return isinstance(module, compat.pretrained_model()) and "input_ids" in inspect.signature(module.forward).parameters


def base_name(model: nn.Module) -> str:
    """Names the innermost Transformers model, which holds the layers."""
    found = [name for name, m in model.named_modules() if fixed_plan(m) or _reads_tokens(m)]
    planned = [
        name for name in found if not any(other.startswith(f"{name}.".lstrip(".")) for other in set(found) - {name})
    ]
    if len(planned) > 1:  # take the language model, and not the vision tower that feeds it
        planned = [name for name in planned if _reads_tokens(model.get_submodule(name))]
    if len(planned) != 1:
        raise ValueError(
            f"parallelize: there is no built-in plan for {type(model).__name__}. Expected a model around one "
            "Transformers decoder or ViT. For any other, pass plan= (see fusedtp.plan)."
        )
    return planned[0]


def _outer_name(model: nn.Module, base: str) -> str:
    """Names the outermost Transformers model around the base model, or else the base model's parent."""
    name = base.rpartition(".")[0]
    while name and all(_reads_tokens(model.get_submodule(each)) for each in (name, name.rpartition(".")[0])):
        name = name.rpartition(".")[0]
    return name


def derive(model: nn.Module, scheme: Scheme, given: patterns.Matches | None) -> Family:
    """Makes the model's plan. If the user has `given` one, this returns it once confirmed, or raises."""
    name, names = base_name(model), patterns.names_of(model)
    outer_name = _outer_name(model, name)
    base, outer = model.get_submodule(name), model.get_submodule(outer_name)
    if any(isinstance(parameter, DTensor) for parameter in base.parameters()):
        raise ValueError("parallelize: the model is distributed already. Convert it once, before fully_shard.")
    head = outer.get_output_embeddings() if isinstance(outer, compat.pretrained_model()) else None
    heads = {key: m for key, m in outer.named_children() if name and (m is head or key in ("lm_head", "classifier"))}
    heads = {key: tokens.table_in(m) for key, m in heads.items()}
    family = Family(base, outer, [(names[()], Verify())])
    if fixed := fixed_plan(base):
        family.matches += _by_name(model, patterns.match(names, {f"{name}.{k}": v for k, v in fixed(base).items()}))
        family.findings.outputs = ["hidden_states"]
    else:
        odd = [key for key, m in heads.items() if isinstance(m, nn.Linear) and type(m) is not nn.Linear]
        _search(model, family, scheme, given, odd)
    plain = patterns.match(names, {f"{outer_name}.{key}": Head() for key, m in heads.items() if type(m) is nn.Linear})
    plain = _by_name(model, plain)
    ends = [each for each in family.matches if isinstance(each[1], Embed)] + plain
    if _can_shard({model.get_submodule(path) for path, _ in ends}, model, base, list(heads.values())):
        family.matches += plain
    else:
        family.matches = [each for each in family.matches if each not in ends]
    if given is not None:
        _confirm(given, family)
    if outer is not base:
        has_encoder = any(module is not base and list(module.children()) for module in outer.children())
        family.draws_first = has_encoder or not has_stock_forward(outer)
        family.stock_ends = bool(_stock_class(outer) and _stock_class(base)) and "forward" not in vars(base)
    return family


def _search(model: nn.Module, family: Family, scheme: Scheme, given: patterns.Matches | None, odd: list[str]) -> None:
    """Adds the base model's derived plan to `family`. `odd` names the heads that have a class of their own."""
    base, towers = family.base, _towers(family.outer, family.base)
    op, wanted = f"parallelize ({type(base).__name__})", Entries()
    for name, entry in given or ():
        wanted.setdefault(model.get_submodule(name), []).append(entry)
    family.towers = _beside(family.outer, base) if towers else []
    family.findings = found = hints.search(op, base, scheme, None if given is None else wanted)
    found.readers += [(part, tower) for tower in towers.values() for part in tower.modules()]
    family.matches += [(name, entry) for name, m in model.named_modules() for entry in found.entries.get(m, ())]
    family.matches = _by_name(model, family.matches)
    splits = any(isinstance(entry, Block | Experts) for _, entry in family.matches)
    if not (splits or given or getattr(base.config, "base_model_tp_plan", None)):
        raise ValueError(f"{op}: there is no built-in plan for it. Pass plan= (see fusedtp.plan).")
    of_text = [name for name, tower in towers.items() if _reads_tokens(tower)]  # towers.py looks after the others
    whole = ", ".join(dict.fromkeys([*map(patterns.starred, found.unsplit), *of_text, *odd]))
    notes = [f"these modules are not split, and run whole on every rank: {whole}."] if whole else []
    notes += [f"it runs without sequence parallelism, since {found.cause}."] if found.cause else []
    family.warning = f"{op}: {' And '.join(notes)}" if notes and scheme.inner.features else ""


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


def _can_shard(ends: set[nn.Module], model: nn.Module, base: nn.Module, heads: list[nn.Module]) -> bool:
    """The embeddings and the head may be tied. So if one cannot be sharded, as when it has LoRA, none is."""
    tables = [tokens.table_in(m) for m in base.children() if any(isinstance(t, nn.Embedding) for t in m.modules())]
    if any(type(module).__module__.startswith("peft.") for module in tables + heads):
        return False
    kept = {p for module in model.modules() if module not in ends for p in module.parameters(recurse=False)}
    return not any(module.weight in kept for module in ends)


def _beside(module: nn.Module, base: nn.Module) -> list[nn.Module]:
    """Returns the outermost modules that neither hold the base model nor are a head: encoders and their projectors."""
    head = module.get_output_embeddings() if isinstance(module, compat.pretrained_model()) else None
    children = [child for child in module.children() if child is not head and child is not base]
    return [each for child in children for each in (_beside(child, base) if base in child.modules() else [child])]


def _towers(outer: nn.Module, base: nn.Module) -> dict[str, nn.Module]:
    """Returns the Transformers models beside the base model, such as an encoder for images."""
    inside = set(base.modules())
    found = {name: m for name, m in outer.named_modules() if isinstance(m, compat.pretrained_model())}
    found = {name: m for name, m in found.items() if inside.isdisjoint(m.modules())}
    return {name: m for name, m in found.items() if not any(name.startswith(f"{other}.") for other in found)}
