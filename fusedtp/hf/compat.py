"""Every private name of Transformers' models and of PEFT that we use. Neither is imported until it is needed."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

TESTED = {"transformers": (5, 27), "peft": (0, 22), "trl": (1, 20), "accelerate": (1, 16)}
STOPPING_CRITERIA = "_get_stopping_criteria"  # the method that makes the list of criteria for one `generate`


def untested() -> str:
    """For the end of an error's message, if a library in use is newer than the tested one."""
    newer = []
    for name, tested in TESTED.items():
        version = getattr(sys.modules.get(name), "__version__", "0")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > tested:
            newer.append(f"{name} {version} is newer than the tested {tested[0]}.{tested[1]}")
    return f" Note that {', and '.join(newer)}." if newer else ""


@contextlib.contextmanager
def naming_untested() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if note := untested():
            error.add_note(note.strip())
        raise


def _loaded(module: str, name: str) -> Any:
    """The class for `isinstance`, which has no instances unless its module was imported."""
    return getattr(sys.modules.get(module), name, ())


def conv1d() -> Any:
    """A linear whose weight is [in, out]."""
    return _loaded("transformers.pytorch_utils", "Conv1D")


def pretrained_model() -> Any:
    return _loaded("transformers.modeling_utils", "PreTrainedModel")


def decoder_layer() -> Any:
    return _loaded("transformers.modeling_layers", "GradientCheckpointingLayer")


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


def key_renamer(model: Any, state: dict[str, Any]) -> Callable[[str], tuple[str, int | None]]:
    """A file may spell its keys as an older Transformers did, or with no prefix for the base model. It may hold each
    expert's matrices apart: such a key also gets the place of its rows, 0 for gates and 1 for values."""
    if not hasattr(model, "base_model_prefix"):
        return lambda key: (key, None)
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    steps = conversion_mapping.get_model_conversion_mapping(model)
    renamings, converters = ([s for s in steps if isinstance(s, WeightRenaming) == kind] for kind in (True, False))
    by_pattern = {pattern: step for step in reversed(converters) for pattern in step.source_patterns}
    stacking = [("MergeModulelist", 0), ("Concatenate", 1)]

    def rename(key: str) -> tuple[str, int | None]:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if pattern is None or name not in state:
            return key if key in state else name, None
        operations = [(type(op).__name__, getattr(op, "dim", None)) for op in by_pattern[pattern].operations]
        if operations not in (stacking[:1], stacking):
            raise ValueError(
                f"load: Transformers rearranges {key} as it reads it. Expected from_pretrained, and then parallelize."
            )
        return name, by_pattern[pattern].source_patterns.index(pattern)

    return rename


def set_queries_per_head(attention: Any, count: int) -> None:
    if hasattr(attention, "num_key_value_groups"):
        attention.num_key_value_groups = count


def pretrained_config() -> Any:
    return _loaded("transformers.configuration_utils", "PreTrainedConfig")


def use_plain_code(config: Any) -> None:
    """Attention and experts that run on any device, in any dtype. Its sub-configs are left alone."""
    vars(config).update(_attn_implementation_internal="eager", _experts_implementation_internal="eager")


def recordable(model: Any) -> list[str]:
    """Each X for which the model takes `output_X=True`."""
    return list(getattr(model, "_can_record_outputs", None) or ("hidden_states", "attentions"))


def forget_recording_hooks(module: Any) -> None:
    vars(module).pop("_output_capturing_hooks_installed", None)


def uses_flash(module: Any) -> bool:
    return "flash" in (getattr(getattr(module, "config", None), "_attn_implementation", None) or "")


def picks_kernel(experts: Any) -> bool:
    """Whether Transformers chooses their kernel at each call, by their size and their device."""
    return experts.config._experts_implementation == "auto"


def best_kernel(experts: Any, tokens: Any, choices: Any) -> str:
    from transformers.integrations.moe import get_best_experts_implementation

    return get_best_experts_implementation(experts, tokens, choices)


def kernel_setting(kernel: str) -> dict[str, Any]:
    """The attribute of a config that selects this kernel for the experts."""
    return {"_experts_implementation": kernel}


def calls_gate(experts: Any) -> bool:
    """Whether its implementation passes the first product through `before_gate`'s function."""
    return experts.config._experts_implementation in ("auto", "grouped_mm", "batched_mm")


def before_gate(experts: Any, before: Callable[[Any], Any]) -> dict[str, Any]:
    """The attributes that put `before` in front of the experts' activation."""
    gate = experts._apply_gate
    return {"_apply_gate": lambda product: gate(before(product))}


def only_moves(forward: Any) -> bool:
    """Whether it is Accelerate's, which calls the module's own after moving tensors between devices."""
    return getattr(getattr(forward, "func", None), "__globals__", {}).get("__name__") == "accelerate.hooks"


def only_records(hook: Any) -> bool:
    """Whether it is a hook that keeps outputs, in the passes that ask for them."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


# TRL


def trl_output(**fields: Any) -> Any:
    from trl.trainer.utils import FusedCausalLMOutput

    return FusedCausalLMOutput(**fields)


def balancing_loss(router_logits: Any, config: Any, attention_mask: Any, like: Any) -> Any:
    """TRL takes Mixtral's for every family."""
    if not router_logits:
        return like.new_zeros(())
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return load_balancing_loss_func(
        router_logits, router_logits[0].shape[-1], config.num_experts_per_tok, attention_mask
    )


# Accelerate


def prepared_mark(model: Any) -> Any:
    """`Accelerator.prepare_model` asks whether this is true, before it changes the model."""
    return getattr(model, "_is_accelerate_prepared", False)


def set_prepared_mark(model: Any, value: Any) -> None:
    model._is_accelerate_prepared = value
