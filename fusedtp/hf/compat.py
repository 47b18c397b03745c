"""Every private name of Transformers and PEFT that we use. Neither is imported until a model of theirs is met."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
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


def peft_model() -> Any:
    return _loaded("peft.peft_model", "PeftModel")


def tuner() -> Any:
    """What a PeftModel has around the model that it adapts."""
    return _loaded("peft.tuners.tuners_utils", "BaseTuner")


def tuner_layer() -> Any:
    return _loaded("peft.tuners.tuners_utils", "BaseTunerLayer")


def cache() -> Any:
    return _loaded("transformers.cache_utils", "Cache")


def adapter_tensors(model: Any, state: dict[str, Any], options: Mapping[str, Any]) -> list[Any] | None:
    """What `save_pretrained(**options)` takes from `state`, if it saves adapters alone."""
    if not isinstance(model, peft_model()):
        adapted = getattr(model, "_hf_peft_config_loaded", False)
        return list(model.get_adapter_state_dict(state_dict=state).values()) if adapted else None
    from peft import get_peft_model_state_dict

    tables = options.get("save_embedding_layers", "auto")
    parts = [get_peft_model_state_dict(model, state, name, save_embedding_layers=tables) for name in model.peft_config]
    return [tensor for part in parts for tensor in part.values()]


def initializer_of(model: Any) -> Callable[[Any], None] | None:
    return getattr(model, "_init_weights", None)


def set_initializer(model: Any, function: Callable[[Any], None]) -> None:
    model._init_weights = function


def set_cache_reordering(model: Any, function: Callable[..., Any]) -> None:
    model._reorder_cache = function


def _no_shape() -> None:
    return None


def allocate_caches_late(model: Any) -> None:
    """A static cache then takes each layer's shape from its first keys, and not from the config."""
    model._get_static_cache_init_shape = _no_shape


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


# Trainer and Accelerate


def prepared_mark(model: Any) -> Any:
    """`Accelerator.prepare_model` asks whether this is true, before it changes the model."""
    return getattr(model, "_is_accelerate_prepared", False)


def set_prepared_mark(model: Any, value: Any) -> None:
    model._is_accelerate_prepared = value


class TrainerSteps:
    """Gives plain names to the private steps of Trainer that the mixin replaces. `stock` is Trainer's own step."""

    write_model: Callable[[str | None, Callable[..., None]], None]
    write_checkpoint: Callable[[Callable[[], None]], None]
    write_training_state: Callable[[str], None]
    check_checkpoint: Callable[[str], None]
    read_training_state: Callable[[str], None]
    read_best_model: Callable[[], None]

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self.write_model(output_dir, super()._save)  # type: ignore[misc]

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        stock = super()._save_checkpoint  # type: ignore[misc]
        self.write_checkpoint(lambda: stock(*args, **kwargs))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.write_training_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.check_checkpoint(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.read_training_state(checkpoint)

    def _load_best_model(self) -> None:
        self.read_best_model()

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """It is on its grid's device already."""
