"""Refuses, by name, the methods of PEFT and the options of LoRA that a grid would get wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn

from fusedtp._core.schemes import Scheme
from fusedtp.hf import compat

# With these methods a model is split as it is without them.
SPLIT_METHODS = (
    *("LORA", "TRAINABLE_TOKENS"),
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CARTRIDGE"),
)
# PEFT's own code for these runs on whole weights, so each module that they adapt stays whole, and so does its block.
WHOLE_METHODS = (
    *("BEFT", "BOFT", "C3A", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA", "HIRA", "HRA", "IA3", "LILY"),
    *("LN_TUNING", "LOHA", "LOKR", "MISS", "OFT", "PEANUT", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING"),
    *("TINYLORA", "UNILORA", "VBLORA", "VERA", "WAVEFT"),
)
# The values of `init_lora_weights` that neither read nor change the weight of the linear.
_OWN_STARTS = (True, False, "gaussian", "orthogonal", "eva", "nora")


def configs_in(model: nn.Module) -> list[Any]:
    holders = [m for m in model.modules() if isinstance(m, (compat.peft_model(), compat.pretrained_model()))]
    found = [config for m in (model, *holders) for config in getattr(m, "peft_config", {}).values()]
    return list({id(config): config for config in found}.values())


def _check_configs(op: str, configs: Iterable[Any], against_whole: str) -> None:
    """`against_whole` is a phrase that says why `WHOLE_METHODS` are refused, or is empty."""
    for config in configs:
        if (method := config.peft_type.value) not in SPLIT_METHODS and (against_whole or method not in WHOLE_METHODS):
            reason = against_whole if method in WHOLE_METHODS else "which does not work on a parallelized model"
            raise ValueError(f"{op}: expected a method of PEFT such as LORA or PREFIX_TUNING, got {method}, {reason}")
        variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
        if found := [name for name in variants if name != "use_dora" and getattr(config, name)]:
            raise ValueError(f"{op}: expected plain LoRA or DoRA, got the variant of LoRA that {found[0]} selects")
        if getattr(config, "target_modules_to_tie", None):
            raise ValueError(
                f"{op}: expected ensure_weight_tying=False with LoRA on a tied embedding, since PEFT ties those "
                "adapters by sharing their memory"
            )


def check_added(op: str, configs: Iterable[Any]) -> None:
    """Checks the configs of adapters for a model that is parallelized already."""
    for config in configs:
        _check_configs(op, [config], "which must be added before parallelize")
        start = getattr(config, "init_lora_weights", True)
        if start not in _OWN_STARTS or getattr(config, "layer_replication", None):
            option = "layer_replication" if start in _OWN_STARTS else f"init_lora_weights={start!r}"
            raise ValueError(
                f"{op}: expected an adapter that leaves the model's own weights alone, got one with {option}. Add it "
                "before parallelize."
            )


def check_model(op: str, model: nn.Module, scheme: Scheme) -> None:
    one_axis = scheme.comm.topology.names in ((), ("y",))
    _check_configs(op, configs_in(model), "" if one_axis else "which needs Grid('1d')")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, compat.tokens_layer())}
    holders = [m for m in model.modules() if isinstance(m, compat.pretrained_model())] if layers else []
    in_heads = {part for m in holders if (head := m.get_output_embeddings()) is not None for part in head.modules()}
    for name, layer in layers.items():
        table = layer.base_layer
        if not (hasattr(table, "num_embeddings") or table in in_heads):
            raise ValueError(f"{op}: expected trainable tokens on an embedding or the head, got them on {name}")
        for tokens in layer.token_indices.values():
            if outside := [token for token in tokens if not 0 <= token < len(table.weight)]:
                raise ValueError(f"{op}: expected trainable tokens from 0 to {len(table.weight) - 1}, got {outside}")


def check_linear(op: str, wrapper: Any) -> None:
    """Refuses any wrapper around a sharded linear but LoRA's own."""
    if type(wrapper) is not compat.lora_linear():
        kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
        raise ValueError(f"{op}: expected PEFT's LoRA or DoRA around a linear that is split, got {kind}")
