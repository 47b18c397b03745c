"""DoRA around a sharded linear. It scales each row of the adapted weight to a trained magnitude."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedtp._core.wrappers import Wrapper
from fusedtp.checkpoint.model_state import gathered, keep_block
from fusedtp.nn import low_rank
from fusedtp.nn.linear import ColumnLinear, RowLinear


class DoraForward(Wrapper):
    """Replaces the forward of PEFT's module for the magnitude, which needs the whole weight for the rows' norms. As
    there, the norms get no gradient, and the result is what to add to the base layer's output."""

    def __call__(
        self,
        x: Tensor,
        *,
        lora_A: Any,
        lora_B: Any,
        scaling: float,
        base_layer: Any,
        base_result: Tensor | None = None,
        adapter_name: str = "",
    ) -> Tensor:
        magnitude = self.module.weight
        norms = low_rank.row_norms(base_layer, lora_A.weight, lora_B.weight, scaling)
        scale = low_rank.for_output(base_layer, magnitude / norms.to(magnitude.dtype))
        if base_result is None:  # `x` has been through dropout
            base_result = base_layer(x.to(base_layer.weight.dtype))
        if base_layer.bias is not None:
            base_result = base_result - low_rank.bias_for_output(base_layer)
        return (scale - 1) * base_result + scale * lora_B(lora_A(x)) * scaling


@torch.no_grad()
def reset_magnitude(wrapper: Any, adapter: str) -> None:
    """Sets an adapter's magnitude to its start value: the norms of the rows, with which DoRA equals LoRA."""
    base, magnitude = wrapper.get_base_layer(), wrapper.lora_magnitude_vector[adapter]
    scaling = wrapper.scaling[adapter]
    if adapter in wrapper.lora_A:
        down, up = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    else:
        down, up = wrapper.lora_embedding_A[adapter], wrapper.lora_embedding_B[adapter]
    if isinstance(base, ColumnLinear | RowLinear):
        norms = low_rank.row_norms(base, down, up, scaling)
    else:
        weight = gathered(base.weight)
        update = gathered(up).flatten(1) @ gathered(down).flatten(1)
        norms = magnitude.get_weight_norm(weight, update.view(weight.shape) if weight.dim() > 2 else update, scaling)
    keep_block(magnitude.weight, norms)
