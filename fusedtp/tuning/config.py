"""A model's sizes, from its Transformers config."""

from __future__ import annotations

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GATED = ("llama", "mistral", "qwen2", "qwen3")
FAMILIES = (*GATED, "gpt2", "vit")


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

    def linears(self) -> list[tuple[bool, int, int]]:
        """One layer's (column, in, out). Projections that share a gather count as one."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return [
            (True, self.hidden, queries + 2 * keys),
            (False, queries, self.hidden),
            (True, self.hidden, self.inner * (2 if self.gated else 1)),
            (False, self.inner, self.hidden),
        ]


def load(source: str) -> Any:
    path = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if path.exists() or path.suffix == ".json" or path.is_absolute() or source.startswith("."):
        return json.loads(path.read_bytes())
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise ValueError("there is no such file, and a model's name needs Transformers") from None
    return transformers.PretrainedConfig.get_config_dict(source)[0]


def read(source: str) -> Sizes:
    """`source` is a config.json, its folder, or a model's name on the Hub."""
    try:
        config = load(source)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"expected --config to be a config.json, its folder or a model's name: {source}: {error}"
        ) from None
    family = config.get("model_type") if isinstance(config, dict) else None
    if family not in FAMILIES:
        raise ValueError(f"expected a model_type among {', '.join(FAMILIES)} in {source}, got {family!r}")

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key) is not None), default)
        if type(value) is not int or not 0 < value < 2**31:
            raise ValueError(f"expected {keys[0]} in {source} to be a positive integer, got {value!r}")
        return value

    hidden, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
    return Sizes(
        layers=size("num_hidden_layers", "n_layer"),
        hidden=hidden,
        inner=size("intermediate_size", "n_inner", default=4 * hidden if family == "gpt2" else None),
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_dim=size("head_dim", default=hidden // heads),
        vocabulary=0 if family == "vit" else size("vocab_size"),
        gated=family in GATED,
        tied=bool(config.get("tie_word_embeddings", family == "gpt2")),
    )
