"""Adds tokens and adapters to an opened model, with the libraries' own code."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from fusedtp.checkpoint.stored_tensors import ChangesStoredTensor, StoredTensor
from fusedtp.hf.pretrained.opening import OP


def resized(model: Any, tokens: int | None) -> nn.Module:
    """Reads the embedding and the head whole, because Transformers draws the new rows around the mean of the others."""
    if tokens is not None:
        tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
        slots = [(table, name, old) for table in tables for name, old in table.named_parameters(recurse=False)]
        stored = {old for _, _, old in slots if isinstance(old, StoredTensor)}  # a tied table is read once
        wholes: dict[Tensor, Tensor] = {old: nn.Parameter(old.whole()) for old in stored}
        for table, name, old in slots:
            setattr(table, name, wholes.get(old, old))
        model.resize_token_embeddings(tokens)
    return model


def with_adapters(model: Any, configs: dict[str, Any]) -> nn.Module:
    for index, (name, config) in enumerate(configs.items()):
        import peft

        try:
            if index:
                model.add_adapter(name, config)
            else:
                model = peft.get_peft_model(model, config, adapter_name=name)
        except ChangesStoredTensor:
            raise ValueError(
                f"{OP}: expected a peft_config that leaves the base model's weights as they are, got init_lora_weights="
                f"{getattr(config, 'init_lora_weights', None)!r}. Add it to the dense model, and call parallelize."
            ) from None
    return model
