"""The built-in plans. Transformers derives positions and masks from the embedding's shape, so activations
are split at the first layer and gathered after the last norm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from fusedtp.plan import Block, Column, Copied, Dropout, Embed, Gather, Head, Norm, Plan, Row, Split

_PER_SAMPLE = ("attention_mask", "position_embeddings", "position_ids")


def _llama(base: Any) -> Plan:
    config, head_dim = base.config, base.layers[0].self_attn.head_dim
    shared = Column(head_dim=head_dim, queries_per_head=config.num_attention_heads // config.num_key_value_heads)
    return {
        "embed_tokens": Embed("whole"),
        "layers.0": Split(),
        "layers.*.*_layernorm": Norm(),
        "layers.*.self_attn": [Block(("q_proj", "k_proj", "v_proj"), _PER_SAMPLE), Copied("inner")],
        "layers.*.self_attn.q_proj": Column(head_dim=head_dim),
        "layers.*.self_attn.[kv]_proj": shared,
        "layers.*.self_attn.o_proj": Row(head_dim),
        "layers.*.mlp": [Block(("gate_proj", "up_proj")), Copied("inner")],
        "layers.*.mlp.gate_proj": Column(),
        "layers.*.mlp.up_proj": Column(),
        "layers.*.mlp.down_proj": Row(),
        "norm": [Norm(), Gather()],
    }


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


FAMILIES: dict[str, Callable[[Any], Plan]] = {
    **dict.fromkeys(("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model"), _llama),
    "GPT2Model": _gpt2,
    "ViTModel": _vit,
}


def _home(module: nn.Module) -> type | None:
    """The class of Transformers whose forward this module runs. Any other may compute anything."""
    kind = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return kind if kind.__module__.startswith("transformers.") else None


def _family(module: nn.Module) -> Any:
    # Copies of Transformers' classes, as in a model's own repository, have always been taken for the originals.
    return FAMILIES.get((_home(module) or type(module)).__name__)


def has_stock_ends(outer: nn.Module, base: nn.Module) -> bool:
    """Whether only Transformers' own code handles the embeddings and the last hidden state."""
    return outer is not base and bool(_home(outer) and _home(base)) and "forward" not in vars(base)


def check_call(op: str, base: nn.Module, arguments: dict[str, Any]) -> None:
    for name in ("output_hidden_states", "output_attentions"):
        wanted = arguments.get(name)
        if getattr(getattr(base, "config", None), name, False) if wanted is None else wanted:
            raise ValueError(f"{op}: expected {name}=False: inside a parallelized model, each rank has only a part")


def builtin_plan(model: nn.Module) -> tuple[Plan, nn.Module, nn.Module]:
    """The plan for `model`, the base model inside it, and the module that holds that one and its head."""
    found = [(name, module) for name, module in model.named_modules() if _family(module)]
    if len(found) != 1:
        raise ValueError(
            f"parallelize: there is no built-in plan for {type(model).__name__}. Expected a Transformers model around "
            f"one of {', '.join(FAMILIES)}. For any other, pass plan= (see fusedtp.plan)."
        )
    name, base = found[0]
    outer_name = name.rpartition(".")[0]
    outer = model.get_submodule(outer_name)
    plan = {f"{name}.{pattern}": entries for pattern, entries in _family(base)(base).items()}
    ends = {head: getattr(outer, head) for head in ("lm_head", "classifier") if name and hasattr(outer, head)}
    plan |= {f"{outer_name}.{head}": Head() for head in ends}

    # Where PEFT has wrapped an embedding or the head, they all stay copies, since they may be tied.
    tables = [module for module in base.children() if any(isinstance(m, nn.Embedding) for m in module.modules())]
    if any(type(module) not in (nn.Embedding, nn.Linear) for module in (*tables, *ends.values())):
        plan = {pattern: entry for pattern, entry in plan.items() if not isinstance(entry, Embed | Head)}
    return {"": Copied("whole"), **plan}, base, outer
