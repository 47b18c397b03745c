"""PEFT's prompt learning. The prompt's encoder is small, so every rank runs all of it.

A prompt goes in front of the whole embeddings, and needs nothing more. A prefix is a KV cache, of which each rank takes
its own heads and samples.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.communicator import ALIKE
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import GridWrapper, Wrapper, replaced, wrappers_of
from fusedtp.checkpoint.model_state import gathered
from fusedtp.convert.block import BlockForward
from fusedtp.convert.regions import samples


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
            weight = encoder.embedding.weight
            if self.module.active_peft_config.inference_mode and isinstance(weight, DTensor):
                # PEFT reads this weight outside its module's call, where a unit of `fully_shard` has only a shard.
                on_grid = weight.device_mesh.ndim == scheme.mesh.ndim
                local = scheme.comm.replicated([weight], ALIKE)[0] if on_grid else gathered(weight.to(scheme.device))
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


class SavePrompts(Wrapper):
    """Wraps PEFT's own `save_pretrained`, which rank 0 runs alone on a state dict of whole tensors. PEFT takes a prompt
    from its encoder and not from that state dict, so it is shown dense encoders that have those tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = kwargs.get("state_dict") or {}
        with replaced(self.module, "prompt_encoder", _dense(self.module.prompt_encoder, state, "prompt_encoder.")):
            return self.proceed(args, kwargs)


def _dense(module: nn.Module, state: Mapping[str, Any], prefix: str) -> nn.Module:
    """Returns a copy of the module that has no hooks, and its parameters from `state`."""
    twin, (parameters, _, children) = copy.copy(module), _compat.tables(module)
    vars(twin).update({name: {} for name, table in _compat.hook_state(twin).items() if isinstance(table, dict)})
    own = {name: p for name, p in parameters.items() if p is not None}
    if missing := [prefix + name for name in own if prefix + name not in state]:
        raise ValueError(f"expected the state_dict to hold {missing[0]}, from which PEFT computes the prompt")
    wholes = {
        name: torch.empty(p.shape, dtype=p.dtype, device="cpu").copy_(state[prefix + name]) for name, p in own.items()
    }
    twins = {name: _dense(child, state, f"{prefix}{name}.") for name, child in children.items()}
    vars(twin).update(zip(_compat.MEMBER_TABLES, (parameters | wholes, _compat.tables(module)[1], twins), strict=True))
    return twin
