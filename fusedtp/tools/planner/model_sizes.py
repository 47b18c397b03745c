"""Reads a model's sizes from its Transformers config."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from fusedtp.native.json_files import read_json

WITH_EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe")
GATED = ("llama", "mistral", "qwen2", "qwen3", *WITH_EXPERTS)
FAMILIES = (*GATED, "gpt2", "vit")
# Transformers' defaults for keys that a config may lack, where a default does not follow from the other sizes.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen2_moe": {"num_key_value_heads": 16},
    "qwen3_moe": {"num_key_value_heads": 4},
    "gpt2": {"tie_word_embeddings": True, "activation_function": "gelu_new"},
}

Linear = tuple[bool, int, int]  # whether it is column-wise, its input features and its output features


@dataclass(frozen=True)
class Experts:
    layers: int  # how many layers have experts in place of an MLP
    count: int
    chosen: int  # how many experts each token goes to
    inner: int
    shared: int = 0  # the width of the shared MLP that runs beside the experts, or 0


@dataclass(frozen=True)
class Layer:
    linears: tuple[Linear, ...]  # projections that share one all-gather, such as q, k and v, count as one linear
    inner: int  # the width of the layer's MLP, or 0 if it has none
    experts: Experts | None


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int  # 0 for an image model
    gated: bool
    tied: bool
    experts: Experts | None = None
    head_norms: bool = False  # whether queries and keys have norms of their own
    composite_gelu: bool = False  # whether GELU is several operators, each of which saves a tensor for backward

    def _layer(self, inner: int, experts: Experts | None) -> Layer:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention = (True, self.hidden, queries + 2 * keys), (False, queries, self.hidden)
        mlp = (True, self.hidden, inner * (2 if self.gated else 1)), (False, inner, self.hidden)
        return Layer(attention + mlp if inner else attention, inner, experts)

    def kinds(self) -> list[tuple[int, Layer]]:
        """Returns (count, layer) for each kind of layer: with an MLP, and with experts."""
        routed = [(self.experts.layers, self._layer(self.experts.shared, self.experts))] if self.experts else []
        dense = self.layers - sum(count for count, _ in routed)
        return [(dense, self._layer(self.inner, None))] + routed if dense else routed

    def linears(self) -> list[Linear]:
        """The linears of the first kind of layer, and those of the second kind's MLP. Experts are not included."""
        return [linear for index, (_, layer) in enumerate(self.kinds()) for linear in layer.linears[2 * index :]]


class _Fields:
    """Reads a config's values and refuses wrong types. It converts nothing, since `bool("false")` would be true."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values, self.source = values, source

    def refuse(self, key: str, expected: str, value: Any) -> NoReturn:
        raise ValueError(f"expected {key} in {self.source} to be {expected}, got {value!r}")

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        key = next((key for key in keys if self.values.get(key) is not None), keys[0])
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not int or not least <= value < 2**31:
            self.refuse(key, "a positive integer" if least else "an integer of 0 or more", value)
        return value

    def flag(self, key: str) -> bool:
        value = self.values.get(key)
        if value is not None and type(value) is not bool:
            self.refuse(key, "true or false, without quotes", value)
        return bool(value)

    def indices(self, key: str) -> set[int]:
        value = self.values.get(key)
        if value is not None and not (type(value) is list and all(type(each) is int for each in value)):
            self.refuse(key, "a list of integers", value)
        return set(value or ())


def load(source: str) -> Any:
    path = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if path.exists() or path.suffix == ".json" or path.is_absolute() or source.startswith("."):
        return read_json(path)
    try:
        import transformers
    except ImportError:
        raise ValueError("there is no such file, and a model's name needs Transformers") from None
    return transformers.PretrainedConfig.get_config_dict(source)[0]


def _experts(fields: _Fields, family: str, layers: int) -> Experts | None:
    count, chosen = fields.size("num_experts", "num_local_experts"), fields.size("num_experts_per_tok")
    if chosen > count:
        fields.refuse("num_experts_per_tok", f"at most the {count} experts", chosen)
    if not family.startswith("qwen"):
        return Experts(layers, count, chosen, fields.size("intermediate_size"))
    step = fields.size("decoder_sparse_step", default=1)
    plain = [index for index in fields.indices("mlp_only_layers") if 0 <= index < layers and (index + 1) % step == 0]
    shared = fields.size("shared_expert_intermediate_size", least=0) if family == "qwen2_moe" else 0
    experts = Experts(layers // step - len(plain), count, chosen, fields.size("moe_intermediate_size"), shared)
    return experts if experts.layers else None


def read(source: str) -> Sizes:
    """`source` is a config.json, its folder, or a model's name on the Hub."""
    try:
        config = load(source)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(
            f"expected --config to be a config.json, its folder or a model's name: {source}: {error}"
        ) from None
    family = config.get("model_type") if isinstance(config, dict) else None
    if family not in FAMILIES:
        raise ValueError(f"expected a model_type among {', '.join(FAMILIES)} in {source}, got {family!r}")

    fields = _Fields(DEFAULTS.get(family, {}) | config, source)
    hidden, heads = fields.size("hidden_size", "n_embd"), fields.size("num_attention_heads", "n_head")
    layers, kv_heads = fields.size("num_hidden_layers", "n_layer"), fields.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
    return Sizes(
        layers=layers,
        hidden=hidden,
        inner=fields.size("intermediate_size", "n_inner", default=4 * hidden if family == "gpt2" else None),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=fields.size("head_dim", default=hidden // heads),
        vocabulary=0 if family == "vit" else fields.size("vocab_size"),
        gated=family in GATED,
        tied=fields.flag("tie_word_embeddings"),
        experts=_experts(fields, family, layers) if family in WITH_EXPERTS else None,
        head_norms=family in ("qwen3", "qwen3_moe", "olmoe"),
        composite_gelu=fields.values.get("activation_function") == "gelu_new",
    )
