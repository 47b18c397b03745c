"""A small model with the structure of a large one: its heads and its kinds of layers, at a fraction of the widths."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn

VOCABULARY = 96
_HEAD_DIM, _EXPERTS = 8, 8
_WIDTH = re.compile(r"hidden_size|n_embd|_dim$|rank$|_d_(head|ssm|state)$|state_size$|dim_model_base")
_MLP_WIDTH = re.compile(r"intermediate_size|ffn_(hidden_size|dim)|n_inner")
_LIMITS = {
    r"vocab_size": VOCABULARY,
    r"(num|n)_(local_|routed_)?experts$|zero_expert_num": _EXPERTS,
    r"experts_per_tok|moe_(topk|k)$|top_k_experts|^n_group|^num_expert_groups|split_ngram_parts|layer_period": 2,
    r"topk_group|^num_limited_groups|first_k_dense_replace|num_dense_layers|layer_offset": 1,
    r"^(sliding_window|sliding_window_size)$": 5,
    r"chunk_size$|multiple_of$|divisible_by$": 8,
}
_DEPTH = ("num_hidden_layers", "n_layer", "num_layers")


def _narrowed(values: dict[str, Any], factor: int) -> dict[str, Any]:
    result = {}
    for key, value in values.items():
        if isinstance(value, dict):
            value = _narrowed(value, _factor(value) if "model_type" in value else factor)
        elif key == "mrope_section" and value:
            rest = [max(count // factor, 1) for count in value[1:]]
            value = [sum(value) // factor - sum(rest), *rest]
        elif str(key).endswith(("token_id", "token_index")) and value is not None:
            value = 0 if key.startswith("pad") else VOCABULARY - 1
        elif type(value) is float and re.search("norm_eps", key):
            value = 1e-3  # large enough to matter, and to keep a norm of small values from amplifying their rounding
        elif type(value) is int and value > 0:
            if _MLP_WIDTH.search(key):
                value = min(-(-value // (16 * factor)) * 16, 192)
            elif _WIDTH.search(key):
                value = max(value // factor, 1)
            value = min([value, *(limit for pattern, limit in _LIMITS.items() if re.search(pattern, key))])
        result[key] = value
    return result


def _factor(values: dict[str, Any]) -> int:
    """One power of two for all widths keeps them in proportion. Each head's rotary part must stay even."""
    heads = values.get("num_attention_heads") or values.get("n_head") or values.get("num_heads") or 1
    head_dim = values.get("head_dim") or (values.get("hidden_size") or values.get("n_embd") or 0) // heads
    share = (values.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
    parts = [head_dim, int(head_dim * share), *(values.get(key) or 0 for key in ("rotary_dim", "qk_rope_head_dim"))]
    factor = 1
    while head_dim // (2 * factor) >= _HEAD_DIM and not any(part % (4 * factor) for part in parts):
        factor *= 2
    return factor


def _shortened(values: dict[str, Any]) -> dict[str, Any]:
    """The first layers, as many as hold each kind."""
    key = next(key for key in _DEPTH if key in values)
    lists = {name: v for name, v in values.items() if isinstance(v, list) and len(v) == values[key]}
    kinds = [v for v in lists.values() if len(set(map(str, v))) <= 3]
    depth = max([2, *(each.index(kind) + 1 for each in kinds for kind in each)])
    result = values | {name: each[:depth] for name, each in lists.items()} | {key: depth}
    if overrides := values.get("per_layer_config"):
        result["per_layer_config"] = {index: each for index, each in overrides.items() if int(index) < depth}
    return result


def small_model(config: Any) -> nn.Module:
    """With random weights. Norms, biases and gates are random too: their usual start at 0 or 1 would hide mistakes."""
    from transformers import AutoModelForCausalLM

    config = config.get_text_config()
    values = _narrowed(config.to_dict(), _factor(config.to_dict()))
    values.pop("quantization_config", None)

    def build(values: dict[str, Any]) -> nn.Module:
        model = AutoModelForCausalLM.from_config(type(config).from_dict(values), dtype=torch.float32)
        with torch.no_grad():
            for parameter in model.parameters():
                noise = 0.2 * min(float(parameter.abs().max()) or 1, 1)
                flat = parameter.dim() < 2 or parameter.std() == 0
                parameter.add_(torch.randn_like(parameter), alpha=noise if flat else 0.5 / parameter.shape[-1] ** 0.5)
            model(torch.ones(1, 2, dtype=torch.int64), use_cache=False)
        return model

    try:
        return build(_shortened(values))
    except Exception:  # its layers refer to each other by number
        return build(values)
