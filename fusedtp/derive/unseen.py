"""Finds what the trial of a model did not see: inputs that it could not supply, and code that it did not run.

The trial shows nothing about these, so whatever they can reach stays whole.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp.derive.skeleton import Skeleton
from fusedtp.derive.trace import Call, Trace
from fusedtp.hf import compat

# What the trial supplies, the embeddings that can stand in for its tokens, the cache, and switches.
_SEEN = re.compile(
    r"(input|position|token_type)_ids|attention_mask|inputs_embeds"
    r"|cache(_position|_params)?|past_key_values?|layer_past|(use|output|return)_\w+"
)
_NO_TENSOR = re.compile(r"(bool|int|float|str|None|class|typing|Optional|Union|\W)+")


@functools.cache
def inputs_of(forward: Any) -> tuple[str, ...]:
    """The arguments of a class's forward that may hold tensors, and that a trial does not supply."""
    return tuple(
        each.name
        for each in list(inspect.signature(forward).parameters.values())[1:]
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if not (_SEEN.fullmatch(each.name) or _NO_TENSOR.fullmatch(str(each.annotation)))
        if not isinstance(each.default, bool | int | float | str)
    )


def given_to(base: nn.Module, arguments: dict[str, Any]) -> list[str]:
    """The arguments of this call that no trial supplies. They are those that the model names, and features or masks
    that its `**kwargs` take to a layer that names them."""
    found = [name for name in inputs_of(type(base).forward) if arguments.get(name) is not None]
    for name, value in arguments.items():
        rich = (
            isinstance(value, Tensor) and value.dim() > 1 and (value.is_floating_point() or value.dtype == torch.bool)
        )
        if rich and name not in found and not _SEEN.fullmatch(name):
            layers = [module for module in base.modules() if isinstance(module, compat.decoder_layer())]
            found += [name] if any(name in inputs_of(type(layer).forward) for layer in layers) else []
    return found


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _callable_children(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


class Unseen:
    def __init__(self, skeleton: Skeleton, trace: Trace) -> None:
        self.skeleton, self.trace, self.inputs = skeleton, trace, inputs_of(type(skeleton.root).forward)
        if getattr(skeleton.root.config, "add_cross_attention", None) is False:  # it has no use for an encoder's output
            self.inputs = tuple(name for name in self.inputs if not name.startswith("encoder_"))
        self.read = {owner for owner, _ in skeleton.readers}
        # The modules with a forward of the user's that holds the real module, so that only their class was tried.
        self.patched = [module for module, patch in skeleton.patches.items() if not patch]
        self.in_patched = {module for top in self.patched for module in top.modules()}

    def _idle(self, module: nn.Module) -> bool:
        """Whether it has parameters, and the trial neither called any part of it nor read them."""
        used = any(part in self.trace.calls or part in self.read for part in module.modules())
        return not used and any(True for _ in module.parameters())

    def reaches(self, block: nn.Module) -> bool:
        """Whether this attention, MLP or stack of experts may do what the trial did not see."""
        if not self.in_patched.isdisjoint(block.modules()):
            return True
        # A caller that passes on an input of the model gave None for it in the trial.
        empty = [name for call in self.trace.calls[block] for name in call.empty if not _SEEN.fullmatch(name)]
        return bool(self.inputs) and (bool(empty) or any(map(self._idle, _callable_children(block))))

    def among(self, layers: list[Call]) -> str:
        """What may run on the activations from the first layer to the last, though the trial did not. Or ""."""
        names, first = self.skeleton.names, layers[0]
        siblings: Any = first.caller and first.caller.children
        between = siblings[siblings.index(first) : siblings.index(layers[-1])] if layers[-1] in siblings else []
        region = {part for call in layers + between for part in call.module.modules()}
        for module in self.patched:
            if not region.isdisjoint(module.modules()):
                return f"the forward that was set on {names[module] or 'it'} could not be tried"
        idle = self.idle_parts(layers)
        return f"{names[idle[0]]} did not run in a trial on text" if idle else ""

    def idle_parts(self, layers: list[Call]) -> list[nn.Module]:
        """The layers, and the children of layers, that did not run."""
        ran = {call.module for call in layers}
        lists = [m for m in self.skeleton.names if isinstance(m, nn.ModuleList) and not ran.isdisjoint(m.children())]
        owners = dict.fromkeys([*lists, *(call.module for call in layers)])
        return [child for owner in owners for child in _callable_children(owner) if self._idle(child)]
