"""PEFT's LoRA wrappers. The adapter's two linears pass through the outer layout, with the rank as its features.

Around a column linear, A stays in the outer layout and B is a column linear. Around a row linear, A is a row
linear and B stays in the outer layout.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from fusedtp import plan
from fusedtp.hf import compat


def wraps(module: nn.Module) -> bool:
    return isinstance(module, compat.lora_layer())


def parts(op: str, module: Any, entry: plan.Column | plan.Row, outer: Any) -> dict[str, Any]:
    """The entries for its children. `outer` is the one for a linear that stays in the outer layout."""
    if getattr(module, "lora_variant", None):
        kinds = [type(variant).__name__ for variant in module.lora_variant.values()]
        raise ValueError(f"{op}: expected plain LoRA adapters, got {kinds}")
    column, found = isinstance(entry, plan.Column), {"base_layer": entry}  # type: bool, dict[str, Any]
    for name in module.lora_A:
        found[f"lora_A.{name}"], found[f"lora_B.{name}"] = (outer, entry) if column else (entry, outer)
        if isinstance(module.lora_dropout[name], nn.Dropout):
            found[f"lora_dropout.{name}"] = plan.Dropout("outer" if column else "inner")
    return found


def _refuse_mixed_batch(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("LoRA: adapter_names= picks samples from a whole batch, and a parallelized layer sees a part")


def adapt(module: nn.Module) -> None:
    compat.set_mixed_batch_forward(module, _refuse_mixed_batch)
