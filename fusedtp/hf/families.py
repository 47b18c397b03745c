"""Finds the Transformers model inside a model, and its plan. That is derived, unless the family has a record here.

Transformers takes positions and masks from the embedding's shape, so activations are split at the first layer and
gathered after the last norm.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fusedtp._core.schemes import Scheme
from fusedtp.derive import search, unseen
from fusedtp.hf import compat, flash
from fusedtp.hf.entries import OwnEmbedding
from fusedtp.nn.linear import RowLinear
from fusedtp.plan import Block, Column, Copied, Dropout, Embed, Gather, Head, Norm, Plan, Row, Split

_PER_SAMPLE = ("attention_mask", "position_embeddings", "position_ids")
_ENDS = Embed | OwnEmbedding | Head


@dataclasses.dataclass
class Family:
    base: nn.Module
    outer: nn.Module  # holds the base model and its head
    patterns: Plan = dataclasses.field(default_factory=dict)
    entries: list[tuple[str, Any]] = dataclasses.field(default_factory=list)  # by a module's name
    sequence_parallel: bool = True
    readers: list[tuple[nn.Module, nn.Module]] = dataclasses.field(default_factory=list)  # see Skeleton
    outputs: list[str] = dataclasses.field(default_factory=list)  # the recorded outputs that can be gathered
    warning: str = ""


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


_RECORDS: dict[str, Callable[[Any], Plan]] = {"GPT2Model": _gpt2, "ViTModel": _vit}  # their configs have no plan


def _home(module: nn.Module) -> type | None:
    """The class of Transformers whose forward this module runs. Any other may compute anything."""
    kind = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return kind if kind.__module__.startswith("transformers.") else None


def _record(module: nn.Module) -> Any:
    # Copies of Transformers' classes, as in a model's own repository, have always been taken for the originals.
    return _RECORDS.get((_home(module) or type(module)).__name__)


def has_stock_forward(module: nn.Module) -> bool:
    own = vars(module).get("forward")
    return bool(_home(module)) and (own is None or compat.only_moves(own))


def has_stock_ends(outer: nn.Module, base: nn.Module) -> bool:
    """Whether only Transformers' own code handles the embeddings and the last hidden state."""
    return outer is not base and bool(_home(outer) and _home(base)) and "forward" not in vars(base)


def asks_for(base: nn.Module, arguments: dict[str, Any], key: str) -> bool:
    wanted = arguments.get(f"output_{key}")
    return bool(getattr(getattr(base, "config", None), f"output_{key}", None) if wanted is None else wanted)


def check_call(op: str, base: nn.Module, arguments: dict[str, Any], outputs: Container[str]) -> None:
    """Refuses a call that the plan would get wrong. It reads shapes and switches, and no tensor's values."""
    for key in ("hidden_states", "attentions"):
        if key not in outputs and asks_for(base, arguments, key):
            raise ValueError(f"{op}: expected output_{key}=False: inside this model, each rank has only a part")
    if torch.compiler.is_compiling():
        return
    untried = unseen.given_to(base, arguments)
    learned = getattr(arguments.get("attention_mask"), "requires_grad", False) and torch.is_grad_enabled()
    if not (untried or learned or compat.uses_flash(base)):
        return
    if (scheme := next((each.scheme for each in base.modules() if isinstance(each, RowLinear)), None)) is None:
        return
    if compat.uses_flash(base):
        flash.check_call(op, scheme, arguments)
    if learned and scheme.trusted:
        raise ValueError(
            f"{op}: expected an attention_mask with no gradient: a rank would have that of its heads alone"
        )
    if untried and scheme.trusted and scheme.outer.axes and not _record(base):
        raise ValueError(
            f"{op}: expected {untried[0]} to be None on this grid, since the plan's trial could not supply it. Use "
            "Grid('1d', sequence_parallel=False)."
        )


def _reads_tokens(module: nn.Module) -> bool:
    return isinstance(module, compat.pretrained_model()) and "input_ids" in inspect.signature(module.forward).parameters


def _base_name(model: nn.Module) -> str:
    found = [name for name, module in model.named_modules() if _record(module) or _reads_tokens(module)]
    planned = [
        name for name in found if not any(other.startswith(f"{name}.".lstrip(".")) for other in set(found) - {name})
    ]
    if len(planned) > 1:  # such as a language model beside the vision tower that feeds it
        planned = [name for name in planned if _reads_tokens(model.get_submodule(name))]
    if len(planned) != 1:
        raise ValueError(
            f"parallelize: there is no built-in plan for {type(model).__name__}. Expected a model around one "
            "Transformers decoder or ViT. For any other, pass plan= (see fusedtp.plan)."
        )
    return planned[0]


def _outer_name(model: nn.Module, base: str) -> str:
    name = base.rpartition(".")[0]
    while name and all(_reads_tokens(model.get_submodule(each)) for each in (name, name.rpartition(".")[0])):
        name = name.rpartition(".")[0]
    return name


def recognise(model: nn.Module, scheme: Scheme) -> Family:
    name = _base_name(model)
    outer_name = _outer_name(model, name)
    base, outer = model.get_submodule(name), model.get_submodule(outer_name)
    if any(isinstance(parameter, DTensor) for parameter in base.parameters()):
        raise ValueError("parallelize: the model is distributed already. Convert it once, before fully_shard.")
    head = outer.get_output_embeddings() if isinstance(outer, compat.pretrained_model()) else None
    heads = {key: m for key, m in outer.named_children() if name and (m is head or key in ("lm_head", "classifier"))}
    patterns: dict[str, Any] = {f"{outer_name}.{key}": Head() for key, m in heads.items() if type(m) is nn.Linear}
    if _record(base):
        patterns |= {f"{name}.{pattern}": entries for pattern, entries in _record(base)(base).items()}
        family = Family(base, outer, outputs=["hidden_states"])
    else:
        towers = _towers(outer, base)
        odd = [key for key, m in heads.items() if isinstance(m, nn.Linear) and type(m) is not nn.Linear]
        entries, splits, readers, outputs, warning = search.derive(base, scheme, [*towers, *odd])
        names = {module: path for path, module in reversed(list(model.named_modules()))}
        readers += [(part, tower) for tower in towers.values() for part in tower.modules()]
        family = Family(base, outer, {}, [(names[m], entry) for m, entry in entries], splits, readers, outputs, warning)
    if not _ends_can_be_sharded(model, family, list(heads.values())):
        patterns = {pattern: entry for pattern, entry in patterns.items() if not isinstance(entry, _ENDS)}
        family.entries = [(path, entry) for path, entry in family.entries if not isinstance(entry, _ENDS)]
    family.patterns = patterns
    return family


def _ends_can_be_sharded(model: nn.Module, family: Family, heads: list[nn.Module]) -> bool:
    """The tables and the head may be tied. So where one cannot be sharded, as when PEFT has wrapped it, none is."""
    tables = [m for m in family.base.children() if any(isinstance(each, nn.Embedding) for each in m.modules())]
    if any(type(module).__module__.startswith("peft.") for module in tables + heads):
        return False
    sharded = {model.get_submodule(path) for path, entry in family.entries if isinstance(entry, _ENDS)}
    sharded |= {m for m in heads + (tables if _record(family.base) else []) if type(m) in (nn.Linear, nn.Embedding)}
    kept = {p for module in model.modules() if module not in sharded for p in module.parameters(recurse=False)}
    return not any(module.weight in kept for module in sharded)


def _towers(outer: nn.Module, base: nn.Module) -> dict[str, nn.Module]:
    """The Transformers models beside the base model, as for images."""
    inside = set(base.modules())
    found = {name: m for name, m in outer.named_modules() if isinstance(m, compat.pretrained_model())}
    found = {name: m for name, m in found.items() if inside.isdisjoint(m.modules())}
    return {name: m for name, m in found.items() if not any(name.startswith(f"{other}.") for other in found)}
