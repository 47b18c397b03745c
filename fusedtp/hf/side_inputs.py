"""The inputs of a Transformers model other than text: images, sound, and what an encoder hands to a decoder.

A trial passes made-up ones, so that the plan covers them. Models of many families know them by the same names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp.derive.skeleton import Noise

TEXT = ("input_ids", "decoder_input_ids")
MEDIA = ("pixel_values", "input_features", "input_values")
_STATES = 3  # how many vectors a made-up encoder's output has
_ROW_MASK, _POSITIONS, _FEATURES = "full_text_row_masked_out_mask", "visual_pos_masks", "deepstack_visual_embeds"


def medium(name: str, model: Any, noise: Noise, batch: int) -> dict[str, Tensor]:
    """Makes the input of an encoder for images or sound."""
    config = model.config
    if name == "pixel_values":
        channels, size = [m.in_channels for m in model.modules() if isinstance(m, nn.Conv2d)], config.image_size
        return {name: noise.dense((batch, [*channels, 3][0], *([size] * 2 if isinstance(size, int) else size)))}
    shape = (batch, config.num_mel_bins, 2 * config.max_source_positions) if name == "input_features" else (batch, 4000)
    return {name: noise.dense(shape), "attention_mask": torch.ones(batch, shape[-1], dtype=torch.int64)}


def from_encoder(config: Any, noise: Noise, batch: int, length: int) -> dict[str, Any]:
    """Makes each kind of input that a decoder may get from an encoder."""
    width = getattr(config, "hidden_size", 1)
    states, some = noise.dense((batch, _STATES, width)), torch.arange(batch * length).view(batch, length) % 3 > 0
    return {
        "encoder_hidden_states": states,
        "encoder_attention_mask": (torch.arange(_STATES) < _STATES - torch.arange(batch)[:, None]).long(),
        "cross_attention_states": states,
        "cross_attention_mask": noise.dense((batch, 1, length, _STATES)),
        _ROW_MASK: some[:, None, :, None].float(),  # Mllama multiplies an MLP's output by it
        _POSITIONS: some,  # Qwen3-VL adds the features to these tokens, after each of its first layers
        _FEATURES: [noise.dense((int(some.sum()), width))],
    }


def own_inputs(arguments: dict[str, Any], tokens: Callable[[int], slice], summed: Callable[[Tensor], Tensor]) -> Any:
    """Cuts the inputs that the model applies token by token to a rank's tokens. See `OwnInputs`."""
    found: dict[str, Any] = {}
    if (rows := arguments.get(_ROW_MASK)) is not None:
        found[_ROW_MASK] = rows[:, :, tokens(rows.shape[2])]
    if (mask := arguments.get(_POSITIONS)) is not None and arguments.get(_FEATURES) is not None:
        own = tokens(mask.shape[1])
        indices = (mask.flatten().cumsum(0) - 1).view(mask.shape)[:, own][mask[:, own]]
        found |= {_POSITIONS: mask[:, own], _FEATURES: [summed(each)[indices] for each in arguments[_FEATURES]]}
    return found
