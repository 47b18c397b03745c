"""Transformers' experts, whose weights are stacked in tensors of three dimensions. Each rank has a part of every
expert's width, and runs the module's own forward on all tokens. The router stays where the tokens are."""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedtp import _compat
from fusedtp._core.sharding import Span, chunk, share
from fusedtp.hf import compat, lora

ALIGNMENT = 8  # elements: grouped matmuls want rows of whole 16 bytes


class Form(NamedTuple):
    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = True
    is_concatenated: bool = True


def routes(module: Any) -> bool:
    """Whether it takes the router's choices. Llama 4's experts take a copy of every token each, and state no form."""
    return all(hasattr(module, name) for name in Form.__annotations__)


def _form(module: Any) -> Form:
    return Form(*(getattr(module, name) for name in Form.__annotations__)) if routes(module) else Form()


def stacked(module: Any) -> bool:
    own = {name: parameter.dim() for name, parameter in module.named_parameters(recurse=False)}
    if routes(module):
        return "down_proj" in own
    return own == {"gate_up_proj": 3, "down_proj": 3} and len(inspect.signature(module.forward).parameters) == 1


def dimensions(module: Any) -> dict[str, int | None]:
    """For each parameter, the dimension that holds the experts' width. None for the last bias."""
    gated, biased, flip, _ = _form(module)
    up = "gate_up_proj" if gated else "up_proj"
    found: dict[str, int | None] = {up: 2 if flip else 1, "down_proj": 1 if flip else 2}
    return found | ({f"{up}_bias": 1, "down_proj_bias": None} if biased else {})


def spans(module: Any, name: str, width: int, parts: int, place: int) -> tuple[Span, ...]:
    """Of that dimension, what a rank computes with."""
    start, count = chunk(width, parts, place)
    if width % ALIGNMENT == 0 and width >= ALIGNMENT * parts:
        start, count = (ALIGNMENT * each for each in share(width // ALIGNMENT, parts, place))
    if name == "down_proj" or not _form(module).has_gate:
        return ((start, count),)
    return ((start, count), (width + start, count)) if _form(module).is_concatenated else ((2 * start, 2 * count),)


def splits(op: str, module: Any, parts: int) -> bool:
    """Whether the results for two halves of the width add up to the whole one. It is tried with small weights."""
    if lora.wraps(module):
        raise ValueError(f"{op}: expected LoRA on linears, got it on the experts. Leave them out of its targets.")
    dims, width, draw = dimensions(module), 6, torch.Generator().manual_seed(0)
    if {name for name, _ in module.named_parameters()} != set(dims):
        return False
    if chunk(module.down_proj.shape[dims["down_proj"]], parts, parts - 1)[1] == 0:
        return False

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=draw, device="cpu", dtype=torch.float32)

    wholes = {}
    for name, dim in dims.items():
        shape = list(getattr(module, name).shape)
        if dim:
            shape[dim] = sum(count for _, count in spans(module, name, width, 1, 0))
        wholes[name] = noise(1, *shape[1:]).expand(shape) / 4
    x = noise(3 if routes(module) else len(module.down_proj), module.down_proj.shape[3 - dims["down_proj"]])  # type: ignore[operator]
    routing = torch.tensor([[0], [1], [0]], device="cpu") % len(module.down_proj), noise(3, 1)

    @torch.no_grad()
    def result(parts: int, place: int) -> Tensor:
        probe, weights = copy.copy(module), {}
        if routes(module):
            probe.config = copy.copy(module.config)
            compat.use_plain_code(probe.config)
        for name, dim in dims.items():
            own = [wholes[name].narrow(dim, *span) for span in spans(module, name, width, parts, place)] if dim else []
            weights[name] = torch.cat(own, dim) if dim else wholes[name] * (place == 0)
        _compat.parameter_table(probe, weights)
        return type(module).forward(probe, x, *routing if routes(module) else ())

    try:
        with torch.device("cpu"):
            whole = result(1, 0)
            return bool((result(2, 0) + result(2, 1) - whole).norm() <= 1e-4 * whole.norm())
    except (RuntimeError, IndexError):
        return False
