"""Adds tokens and adapters to an opened model, with the libraries' own code."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fusedtp.checkpoint.stored_tensors import ChangesStoredTensor
from fusedtp.hf.pretrained.opening import OP


def resized(model: Any, tokens: int | None) -> nn.Module:
    """Reads the embedding and the head whole, because Transformers draws the new rows around the mean of the others."""
    if tokens is not None:
        tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
        slots = [(table, name, old) for table in tables for name, old in table.named_parameters(recurse=False)]
        wholes = {old: nn.Parameter(torch.empty_like(old).copy_(old.detach())) for old in {slot[2] for slot in slots}}
        for table, name, old in slots:
            setattr(table, name, wholes[old])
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
