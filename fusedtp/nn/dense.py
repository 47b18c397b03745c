"""Which dense modules a layer of ours may replace, and what it takes over from them."""

from __future__ import annotations

import functools
from typing import Any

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


def carry_over(module: nn.Module, layer: nn.Module) -> None:
    """Gives the new layer the dense module's hooks, training mode, buffers and other attributes."""
    for name, table in _compat.hook_state(module).items():
        vars(layer)[name] = getattr(layer, name) | table if isinstance(table, dict) else table
    for name, value in vars(module).items():
        if name not in _compat.MODULE_STATE and not hasattr(layer, name):
            setattr(layer, name, value)
    for name, buffer in _compat.tables(module)[1].items():
        if not hasattr(layer, name):
            layer.register_buffer(name, buffer, _compat.is_persistent(module, name))
    layer.training = module.training


def with_hooks_of(dense: Tensor, parameter: nn.Parameter) -> nn.Parameter:
    """Has the dense tensor's gradient hooks run for the new parameter. They stay in the dense tensor's tables, so their
    handles still remove them."""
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
