"""Shrinks a Transformers config to a small model with the same heads, kinds of layers and towers. A "tower" is
the part of a model that encodes images or audio."""

from __future__ import annotations

import copy
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from fusedtp.hf.side_inputs import MEDIA, TEXT
from fusedtp.tools.check import sample_inputs

VOCABULARY = 96
MOST_LAYERS, MOST_PARAMETERS = 1024, 100_000_000  # limits on the given config, and on the shrunken model
_HEAD_DIM, _EXPERTS, _PATCHES = 8, 8, 4
_OWN_WIDTH = ("hidden_size", "n_embd", "d_model", "embed_dim", "dim", "emb_dim")
_HEADS = re.compile(r"((num|n|decoder|encoder)_)+(attention_)?heads?|attention_heads")
_WIDTH = re.compile(
    r"hidden_size|n_embd|_dim$|rank$|_d_(head|ssm|state)$|state_size$|dim_model_base"
    r"|^(d_model|d_kv|d_head|dim)$|embedding_size$"
)
_MLP_WIDTH = re.compile(r"intermediate_size|ffn_(hidden_size|dim)|n_inner|^(d_ff|dff|d_inner)$")
_LIMITS = {
    r"vocab_size": VOCABULARY,
    r"(num|n)_(local_|routed_)?experts$|zero_expert_num": _EXPERTS,
    r"experts_per_tok|moe_(topk|k)$|top_k_experts|^n_group|^num_expert_groups|split_ngram_parts|layer_period": 2,
    r"topk_group|^num_limited_groups|first_k_dense_replace|num_dense_layers|layer_offset": 1,
    r"^(sliding_window|sliding_window_size)$": 5,
    r"chunk_size$|multiple_of$|divisible_by$": 8,
    r"^max_source_positions$": 16,
}
_DEPTH = re.compile(r"((num|n|encoder|decoder)_)+(hidden_|global_)?layers?|depth")
_LAYER_NUMBERS = re.compile(r"cross_attention_layers|(visual|block)_indexes|layers_indices|feature_layers?$")
# The ways to divide the widths, in the order in which they are tried: by a factor for each tower, by such factors that
# keep each width a multiple of its heads, by the smallest of those factors everywhere, and not at all.
_WAYS = ("per tower", "divisible", "smallest", "unchanged")
# Transformers' tables of model classes by task. Those whose classes have all towers and a head come first.
_TASKS = (
    *("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_MULTIMODAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_"),
    *("FOR_MASKED_LM_", "FOR_CAUSAL_LM_", ""),
)


def _configs(values: Any) -> Iterator[dict[str, Any]]:
    """Yields a config's dict, and then every dict that is nested in it."""
    if isinstance(values, dict):
        yield values
        for value in values.values():
            yield from _configs(value)


def check_depth(values: Any) -> None:
    """Refuses a huge number of layers. Call this before Transformers reads the config and makes lists that long."""
    for key, value in itertools.chain.from_iterable(each.items() for each in _configs(values)):
        if re.search("layers?$|depth$|blocks$", str(key)) and isinstance(value, int | float) and value > MOST_LAYERS:
            raise ValueError(f"expected at most {MOST_LAYERS} layers, got {key}={value}")


def _is_tower(values: dict[str, Any]) -> bool:
    return "vocab_size" not in values and ("patch_size" in values or "num_mel_bins" in values)


def _width(values: dict[str, Any]) -> int:
    keys = ("embed_dim", *_OWN_WIDTH) if _is_tower(values) else _OWN_WIDTH
    return next((values[key] for key in keys if type(values.get(key)) is int), 0)


def _factor(values: dict[str, Any], divisible: bool) -> Any:
    """The number by which to divide all widths of one config. It keeps each head's rotary part even. With
    `divisible`, the model's width also stays a multiple of its heads, which some configs require."""
    heads = next((n for key, n in values.items() if _HEADS.fullmatch(str(key)) and type(n) is int), 0) or 1
    width = _width(values)
    head_dim = values.get("head_dim") or values.get("d_kv") or values.get("qk_rope_head_dim") or width // heads
    if _is_tower(values) and not width % heads:  # a tower has few widths, so its factor need not be a power of two
        return max(Fraction(head_dim, _HEAD_DIM), 1)
    share = (values.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
    parts = [head_dim, int(head_dim * share), *(values.get(key) or 0 for key in ("rotary_dim", "qk_rope_head_dim"))]
    parts += [2 * width // heads] if divisible and not width % heads else []
    factor = 1
    while head_dim // (2 * factor) >= _HEAD_DIM and not any(part % (4 * factor) for part in parts):
        factor *= 2
    return factor


class _Narrowing:
    """Divides a config's widths in one of `_WAYS`. A width that belongs to another part of the model, such as the
    output of a projection into the language model, is divided by that part's factor."""

    def __init__(self, values: dict[str, Any], way: str) -> None:
        self.factors: dict[int, Any] = {}
        for each in filter(_width, _configs(values)):
            self.factors[_width(each)] = min(_factor(each, way != "per tower"), self.factors.get(_width(each), 1 << 30))
        self.least = 1 << (int(min(self.factors.values(), default=1)).bit_length() - 1)
        self.patch = next((each["patch_size"] for each in _configs(values) if each.get("patch_size")), 1)
        if way in ("smallest", "unchanged"):
            self.least = self.least if way == "smallest" else 1
            self.factors = dict.fromkeys(self.factors, self.least)
        self.markers: dict[str, int] = {}

    def _token(self, key: str, value: Any) -> int:
        """A small id for a special token. Image and audio tokens must differ from each other and from the text."""
        if re.match("pad|[be]os|decoder_start|forced", key):
            return 0 if key.startswith("pad") else VOCABULARY - 1
        return self.markers.setdefault(str(value), max(VOCABULARY - 2 - len(self.markers), sample_inputs.WORDS))

    def __call__(self, values: dict[str, Any], factor: Any) -> dict[str, Any]:
        result, factor = {}, self.factors.get(_width(values), factor)
        for key, value in values.items():
            if isinstance(value, dict):
                value = self(value, factor)
            elif not isinstance(key, str):
                pass
            elif key == "mrope_section" and value:
                rest = [max(count // factor, 1) for count in value[1:]]
                value = [sum(value) // factor - sum(rest), *rest]
            elif key.endswith(("token_id", "token_index")) and value is not None:
                value = self._token(key, value)
            elif type(value) is float and re.search("norm_eps", key):
                value = 1e-3  # a lost epsilon then shows, and a norm does not amplify small values' rounding errors
            elif key == "image_size" and value and (patch := values.get("patch_size")):
                side = _PATCHES * (patch if isinstance(patch, int) else patch[0])
                value = side if isinstance(value, int) else [side] * len(value)
            elif key == "image_grid_pinpoints" and isinstance(self.patch, int):
                value = [[_PATCHES * self.patch] * 2]
            elif key in ("mm_tokens_per_image", "image_seq_length") and type(value) is int:
                value = min(value, _PATCHES**2)
            elif type(value) is int and value > 0:
                if _MLP_WIDTH.search(key):
                    value = max(value // factor, 1) if _is_tower(values) else min(-(-value // (16 * factor)) * 16, 192)
                elif _WIDTH.search(key):
                    joins = re.search("hidden_size|(proj|out|output|embed|projection)_dim", key)
                    value = max(value // (self.factors.get(value, factor) if joins else factor), 1)
                value = min([value, *(limit for pattern, limit in _LIMITS.items() if re.search(pattern, key))])
            result[key] = value
        return result


def _shortened(values: dict[str, Any]) -> dict[str, Any]:
    """Cuts each stack of layers down to its first few: at least two, and enough to include every kind of layer."""
    result = {key: _shortened(value) if isinstance(value, dict) else value for key, value in values.items()}
    depths = {key: n for key, n in values.items() if _DEPTH.fullmatch(str(key)) and type(n) is int and n > 0}
    for key, count in depths.items():
        lists = {name: v for name, v in values.items() if isinstance(v, list) and len(v) == count}
        kinds = [v for v in lists.values() if len(set(map(str, v))) <= 3]
        depth = min(max([2, *(each.index(kind) + 1 for each in kinds for kind in each)]), count)
        result |= {name: each[:depth] for name, each in lists.items()} | {key: depth}
        if overrides := values.get("per_layer_config"):
            result["per_layer_config"] = {index: each for index, each in overrides.items() if int(index) < depth}
    for key, value in values.items():
        if _LAYER_NUMBERS.search(str(key)) and isinstance(value, list) and value:
            result[key] = [index % 2 for index in range(len(value))] if "indices" in key or "feature" in key else [1]
    return result


def model_class(config: Any, inputs: Sequence[str] = TEXT) -> Any:
    """The class that the config names, or else the family's class that has all towers and a head. It must take one of
    `inputs`."""
    import transformers
    from transformers.models.auto import modeling_auto

    tables = [getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES") for task in _TASKS]
    for name in [*(getattr(config, "architectures", None) or ()), *(table.get(config.model_type) for table in tables)]:
        kind: Any = getattr(transformers, name if isinstance(name, str) else name[0], None) if name else None
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if is_model and not inspect.signature(kind.forward).parameters.keys().isdisjoint(inputs):
            return kind
    raise ValueError(f"expected a model that reads {' or '.join(inputs)}, got a {config.model_type}")


@torch.no_grad()
def _built(kind: Any, config: Any, most: int) -> nn.Module:
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in kind(copy.deepcopy(config)).parameters())
    if count > most:
        raise ValueError(f"expected it to shrink to at most {most:,} parameters, got {count:,}")
    model = kind(config).float().eval()
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            noise = 0.2 * min(float(parameter.abs().max()) or 1, 1)
            flat = parameter.dim() < 2 or parameter.numel() == 1 or parameter.std() == 0
            parameter.add_(torch.randn_like(parameter), alpha=noise if flat else 0.5 / parameter[0].numel() ** 0.5)
    return model


def small_model(config: Any, kind: Any = None, most: int = MOST_PARAMETERS) -> nn.Module:
    """Builds the small model in evaluation mode. All weights are random, since the usual 0 or 1 would hide mistakes.

    Shrinking can break a model that refers to layers by number, or that derives a width from several towers. So this
    returns the first attempt that runs with every kind of input, or else the first attempt that runs at all."""
    values, kind, tried = config.to_dict(), kind or model_class(config, (*TEXT, *MEDIA)), []
    for each in _configs(values):
        each.pop("quantization_config", None)
    fallback, errors = None, []
    for way, short in itertools.product(_WAYS, (True, False)):
        if fallback is not None and (way == "unchanged" or not short):
            continue
        try:
            narrowing = _Narrowing(values, way)
            if (small := narrowing(_shortened(values) if short else values, narrowing.least)) not in tried:
                tried.append(copy.deepcopy(small))
                model = _built(kind, type(config).from_dict(small), most)
                if not sample_inputs.sample(model, 2, 4).missing:
                    return model
                fallback = fallback or model
        except Exception as error:
            errors.append(error.with_traceback(None))  # the traceback would keep the failed model in memory
    if fallback is None:
        raise errors[0]
    return fallback
