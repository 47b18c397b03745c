"""Which dense modules a layer of ours may stand in for, and what it takes over from them."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from fusedtp import _compat


def expect(op: str, module: Any, kind: type[nn.Module]) -> None:
    """Refuses a module that does anything that `kind` does not."""
    found = f"{type(module).__module__}.{type(module).__name__}"
    if isinstance(module, nn.Module) and any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        raise ValueError(f"{op}: it is distributed already. Convert it once, before fully_shard.")
    if not isinstance(module, kind):
        raise TypeError(f"{op}: expected an nn.{kind.__name__}, got {found}")
    if "forward" in vars(module) or (type(module).forward, type(module).__call__) != (kind.forward, nn.Module.__call__):
        raise TypeError(
            f"{op}: expected an nn.{kind.__name__} with its stock forward, got a {found} with one of its own, which "
            "would be lost. Move that code into a forward hook, or into a module around this one."
        )
    if others := [name for name, _ in module.named_parameters() if name not in ("weight", "bias")]:
        raise TypeError(
            f"{op}: expected a plain weight and bias, got a {found} with the parameters {others}. Remove its "
            "parametrization, or leave it unconverted."
        )


@torch.no_grad()
def rms_epsilon(module: nn.Module) -> float | None:
    """The epsilon with which an `nn.RMSNorm` computes the same as this module, if there is one. Families of models
    have classes that look alike and differ, so only the numbers can tell."""
    shapes = {name: tuple(tensor.shape) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or any(True for _ in module.children()):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    probe, draw = copy.copy(module), torch.Generator().manual_seed(0)
    weight, x = torch.randn(4, *shapes["weight"], generator=draw, device="cpu", dtype=torch.float32).split([1, 3])
    x = (x + 1) * x.new_tensor([[1e3], [1], [1e-6]])
    _compat.parameter_table(probe, {"weight": weight[0]})
    with torch.autocast("cpu", enabled=False):
        y = type(module).forward(probe, x[None])[0]
    rates = [value for value in vars(module).values() if type(value) is float and value >= 0]
    fits = [
        eps for eps in rates if y.shape == x.shape and y.allclose(F.rms_norm(x, x.shape[1:], weight[0], eps), 1e-5, 0)
    ]
    return fits[0] if fits else None


def carry_over(module: nn.Module, layer: nn.Module) -> None:
    """Its hooks, mode, buffers and other attributes."""
    for name, table in _compat.hook_state(module).items():
        vars(layer)[name] = getattr(layer, name) | table if isinstance(table, dict) else table
    for name, value in vars(module).items():
        if name not in _compat.MODULE_STATE and not hasattr(layer, name):
            setattr(layer, name, value)
    _compat.copy_buffers(module, layer)
    layer.training = module.training


def with_hooks_of(dense: Tensor, parameter: nn.Parameter) -> nn.Parameter:
    """The hooks stay in the dense tensor's tables, so their handles still remove them."""
    before, after = _compat.gradient_hooks(dense)
    trains = parameter.requires_grad
    if before:
        parameter.requires_grad_().register_hook(functools.partial(_run_hooks, before))
    if after:
        parameter.requires_grad_().register_post_accumulate_grad_hook(
            functools.partial(_run_hooks, after, changes=False)
        )
    return parameter.requires_grad_(trains)  # type: ignore[return-value]


def _run_hooks(hooks: dict[int, Any], value: Any, changes: bool = True) -> Tensor | None:
    with implicit_replication():  # a hook may use whole tensors, such as a mask
        for hook in list(hooks.values()):
            if (result := hook(value)) is not None:
                value = result.redistribute(placements=value.placements)
    return value if changes else None
