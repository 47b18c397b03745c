"""The private names and the classes of Transformers, PEFT, TRL and Accelerate that we rely on, in one place. Only the
private steps of Trainer are elsewhere: `trainer/mixin.py` overrides them. No library is imported until it is needed."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

TESTED = {"transformers": (5, 27), "peft": (0, 22), "trl": (1, 20), "accelerate": (1, 16)}
STOPPING_CRITERIA = "_get_stopping_criteria"  # the method that makes the list of criteria for one `generate`
INIT_WEIGHTS = "_init_weights"  # the method of a model that initializes one of its modules
PREPARED = "_is_accelerate_prepared"  # `Accelerator.prepare_model` tests this attribute before it changes a model


def untested() -> str:
    """Returns a sentence to append to an error if a library in use is newer than the tested version."""
    newer = []
    for name, tested in TESTED.items():
        version = getattr(sys.modules.get(name), "__version__", "0")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > tested:
            newer.append(f"{name} {version} is newer than the tested {tested[0]}.{tested[1]}")
    return f" Note that {', and '.join(newer)}." if newer else ""


@contextlib.contextmanager
def naming_untested() -> Iterator[None]:
    """Adds the sentence of `untested` as a note to any exception that leaves the block."""
    try:
        yield
    except Exception as error:
        if note := untested():
            error.add_note(note.strip())
        raise


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows an attribute or a method of one object for the length of the block. It bypasses `__setattr__`."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)


def _loaded(module: str, name: str) -> Callable[[], Any]:
    """Makes a function that returns a class for `isinstance`, without importing the class's module. While that module
    is not imported, the function returns `()`, which matches nothing."""
    return lambda: getattr(sys.modules.get(module), name, ())


cache = _loaded("transformers.cache_utils", "Cache")
decoder_layer = _loaded("transformers.modeling_layers", "GradientCheckpointingLayer")
pretrained_config = _loaded("transformers.configuration_utils", "PreTrainedConfig")
pretrained_model = _loaded("transformers.modeling_utils", "PreTrainedModel")
lora_layer = _loaded("peft.tuners.lora.layer", "LoraLayer")
peft_model = _loaded("peft.peft_model", "PeftModel")
tuner = _loaded("peft.tuners.tuners_utils", "BaseTuner")  # lies between a PeftModel and the model that it adapts
tuner_layer = _loaded("peft.tuners.tuners_utils", "BaseTunerLayer")


def adapter_tensors(model: Any, state: dict[str, Any], options: Mapping[str, Any]) -> list[Any] | None:
    """Returns the tensors that `save_pretrained(**options)` takes from `state`, or None if it saves the whole model."""
    if not isinstance(model, peft_model()):
        adapted = getattr(model, "_hf_peft_config_loaded", False)
        return list(model.get_adapter_state_dict(state_dict=state).values()) if adapted else None
    from peft import get_peft_model_state_dict

    tables = options.get("save_embedding_layers", "auto")
    parts = [get_peft_model_state_dict(model, state, name, save_embedding_layers=tables) for name in model.peft_config]
    return [tensor for part in parts for tensor in part.values()]


def set_cache_reordering(model: Any, function: Callable[..., Any]) -> None:
    model._reorder_cache = function


def _no_shape() -> None:
    return None


def allocate_caches_late(model: Any) -> None:
    """Makes a static cache take its shapes from the first key tensors, since the config counts all ranks' heads."""
    model._get_static_cache_init_shape = _no_shape


def set_mixed_batch_forward(lora: Any, function: Callable[..., Any]) -> None:
    lora._mixed_batch_forward = function


def ignored_keys(model: Any) -> list[str]:
    """Returns patterns of keys that the model's files may hold although the model has no such tensor."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def key_renamer(model: Any, state: Mapping[str, Any]) -> Callable[[str], tuple[str, int | None]]:
    """Returns a function from a key in a file to the model's key and a section. A file may spell its keys as an older
    Transformers did, or without the base model's prefix. The section is None unless the key is one expert's part of a
    stacked tensor. It is then 1 for the up projection that follows the gate in such a tensor, and otherwise 0."""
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


def use_plain_code(config: Any) -> None:
    """Selects eager attention and eager experts, which run on any device in any dtype. Sub-configs do not change."""
    vars(config).update(_attn_implementation_internal="eager", _experts_implementation_internal="eager")


def recordable(model: Any) -> list[str]:
    """Returns each X for which the model's forward takes `output_X=True`."""
    return list(getattr(model, "_can_record_outputs", None) or ("hidden_states", "attentions"))


def forget_recording_hooks(module: Any) -> None:
    vars(module).pop("_output_capturing_hooks_installed", None)


def uses_flash(module: Any) -> bool:
    return "flash" in (getattr(getattr(module, "config", None), "_attn_implementation", None) or "")


def picks_kernel(experts: Any) -> bool:
    """Whether Transformers chooses the experts' kernel anew at each call, by their size and their device."""
    return experts.config._experts_implementation == "auto"


def best_kernel(experts: Any, tokens: Any, choices: Any) -> str:
    from transformers.integrations.moe import get_best_experts_implementation

    return get_best_experts_implementation(experts, tokens, choices)


def kernel_setting(kernel: str) -> dict[str, Any]:
    """Returns the attribute of a config that selects this kernel for the experts."""
    return {"_experts_implementation": kernel}


def calls_gate(experts: Any) -> bool:
    """Whether the experts' kernel calls the method that `before_gate` replaces, on the result of its first matmul."""
    return experts.config._experts_implementation in ("auto", "grouped_mm", "batched_mm")


def before_gate(experts: Any, before: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns the attributes to set on the experts so that `before` is applied to the input of their activation."""
    gate = experts._apply_gate
    return {"_apply_gate": lambda product: gate(before(product))}


def only_moves(forward: Any) -> bool:
    """Whether `forward` is Accelerate's wrapper, which only moves tensors between devices around the module's own."""
    return getattr(getattr(forward, "func", None), "__globals__", {}).get("__name__") == "accelerate.hooks"


# TRL


def trl_output(**fields: Any) -> Any:
    from trl.trainer.utils import FusedCausalLMOutput

    return FusedCausalLMOutput(**fields)


def balancing_loss(router_logits: Any, config: Any, attention_mask: Any, like: Any) -> Any:
    """Computes the routers' load-balancing loss as TRL does: with Mixtral's function, for every family."""
    if not router_logits:
        return like.new_zeros(())
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return load_balancing_loss_func(
        router_logits, router_logits[0].shape[-1], config.num_experts_per_tok, attention_mask
    )


# Trainer


def run_folder(trainer: Any, trial: Any) -> str:
    """Returns the folder of the checkpoints. It is `output_dir`, or a subfolder in a search for hyperparameters."""
    return trainer._get_output_dir(trial)


def has_unlogged_steps(trainer: Any) -> bool:
    return trainer.state.global_step > trainer._globalstep_last_logged
