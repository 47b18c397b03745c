"""PEFT's prompt learning. The prompt's encoder is small, so every rank runs all of it.

A prompt goes in front of the whole embeddings, and needs nothing more. A prefix is a KV cache, of which each rank takes
its own heads and samples.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.communicator import ALIKE
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import GridWrapper, replaced, wrappers_of
from fusedtp.checkpoint.model_state import gathered
from fusedtp.convert.block import BlockForward
from fusedtp.convert.regions import samples


@contextlib.contextmanager
def _unsharded(scheme: Scheme, encoder: nn.Module) -> Iterator[None]:
    """Shows the encoder whole copies of the parameters that `fully_shard` holds as shards. That is so outside the
    model's forward, as in `generate` and `save_pretrained`."""
    with contextlib.ExitStack() as undo:
        for module in () if torch.is_grad_enabled() else encoder.modules():
            table = {} if isinstance(module, fsdp_unit()) else _compat.parameter_table(module)
            for name, parameter in table.items():
                if isinstance(parameter, DTensor) and parameter.device_mesh.ndim > scheme.mesh.ndim:
                    undo.callback(table.__setitem__, name, parameter)
                    table[name] = gathered(parameter).to(scheme.device)
        yield


class Prompt(GridWrapper):
    """Wraps `get_prompt`."""

    def __init__(self, scheme: Scheme, model: nn.Module) -> None:
        super().__init__(scheme, model, "get_prompt")
        blocks = [each for module in model.modules() for each in wrappers_of(module) if isinstance(each, BlockForward)]
        # Each layer's attention, if that is split. It runs before the layer's other blocks, which have no cache.
        self.heads = {
            block.module.layer_idx: block.heads
            for block in reversed(blocks)
            if hasattr(block.module, "layer_idx") and block.heads.has_heads
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheme, encoder = self.scheme, self.module.prompt_encoder[self.module.active_adapter]
        with contextlib.ExitStack() as stack:
            stack.enter_context(_unsharded(scheme, encoder))
            weight = encoder.embedding.weight
            if self.module.active_peft_config.inference_mode and isinstance(weight, DTensor):  # PEFT reads it itself
                on_grid = weight.device_mesh.ndim == scheme.mesh.ndim
                local = scheme.comm.replicated([weight], ALIKE)[0] if on_grid else gathered(weight)
                stack.enter_context(replaced(encoder.embedding, "weight", local))
            prompt = self.proceed(args, kwargs)
        if isinstance(prompt, Tensor) or not scheme.comm.name:
            return prompt
        if not isinstance(getattr(prompt, "layers", None), list):
            raise ValueError(f"PREFIX_TUNING: expected a decoder with a plain KV cache, got a {type(prompt).__name__}")
        self._keep_own(prompt)
        return prompt

    def _keep_own(self, cache: Any) -> None:
        """Cuts the cache to this rank's heads and samples. Backward sums the ranks' gradients in one all-reduce."""
        scheme = self.scheme
        filled = {at: layer for at, layer in enumerate(cache.layers) if at in self.heads and layer.is_initialized}
        slots = [(at, layer, name) for at, layer in filled.items() for name in ("keys", "values")]
        wholes = scheme.comm.replicated([getattr(layer, name) for _, layer, name in slots], scheme.inner.axes)
        for (at, layer, name), whole in zip(slots, wholes, strict=True):
            own = samples(whole, *scheme.comm.span(scheme.inner.batch, scheme.padded(len(whole))))
            setattr(layer, name, own[:, self.heads[at].among(whole.shape[1])])


class SavePrompts(GridWrapper):
    """Wraps `save_pretrained`. PEFT runs each encoder to save its result, and only the rank that writes runs PEFT's
    code. So all ranks compute those results first."""

    def __init__(self, scheme: Scheme, model: nn.Module) -> None:
        super().__init__(scheme, model, "save_pretrained")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ready_to_save(self.scheme, self.module):
            return self.proceed(args, kwargs)


@contextlib.contextmanager
def ready_to_save(scheme: Scheme, model: Any) -> Iterator[None]:
    prompts = {}
    for name, encoder in model.prompt_encoder.items():
        with torch.no_grad(), _unsharded(scheme, encoder):
            prompts[name] = model.get_prompt_embedding_to_save(name)
    with replaced(model, "get_prompt_embedding_to_save", prompts.__getitem__):
        yield
