"""Every private name of Transformers and PEFT that we use. Neither is imported until a model of theirs is met."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def _loaded(module: str, name: str) -> Any:
    """The class for `isinstance`, which has no instances unless its module was imported."""
    return getattr(sys.modules.get(module), name, ())


def conv1d() -> Any:
    """A linear whose weight is [in, out]."""
    return _loaded("transformers.pytorch_utils", "Conv1D")


def pretrained_model() -> Any:
    return _loaded("transformers.modeling_utils", "PreTrainedModel")


def lora_layer() -> Any:
    return _loaded("peft.tuners.lora.layer", "LoraLayer")


def initializer_of(model: Any) -> Callable[[Any], None] | None:
    return getattr(model, "_init_weights", None)


def set_initializer(model: Any, function: Callable[[Any], None]) -> None:
    model._init_weights = function


def set_cache_reordering(model: Any, function: Callable[..., Any]) -> None:
    model._reorder_cache = function


def set_mixed_batch_forward(lora: Any, function: Callable[..., Any]) -> None:
    lora._mixed_batch_forward = function


def ignored_keys(model: Any) -> list[str]:
    """Patterns of the keys that its files may hold in vain."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def key_renamer(model: Any, state: dict[str, Any]) -> Callable[[str], str]:
    """A file may spell its keys as an older Transformers did, or with no prefix for the base model."""
    if not hasattr(model, "base_model_prefix"):
        return str
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    steps = [
        step for step in conversion_mapping.get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)
    ]
    return lambda key: key if key in state else rename_source_key(key, steps, [], model.base_model_prefix, state)[0]


def set_queries_per_head(attention: Any, count: int) -> None:
    if hasattr(attention, "num_key_value_groups"):
        attention.num_key_value_groups = count
