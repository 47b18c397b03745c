"""Refuses the step of an optimizer that was made before `parallelize`, and so holds the dense parameters."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

_replaced_by: dict[int, str] = {}  # the operation that replaced each parameter that is still alive, by its id
# The hook is never removed. The garbage collector could otherwise remove it while a step runs through torch's hooks.
_register_once = functools.cache(register_optimizer_step_pre_hook)


def watch(parameters: Iterable[nn.Parameter], op: str = "parallelize") -> None:
    """Watches these replaced parameters for as long as they are alive."""
    for parameter in parameters:
        if parameter.requires_grad:
            _register_once(_check)
            _replaced_by[id(parameter)] = op
            weakref.finalize(parameter, _replaced_by.pop, id(parameter), None)


def _check(optimizer: Any, args: Any, kwargs: Any) -> None:
    """A step is allowed if a replaced parameter has a gradient, since it then belongs to some other model too."""
    if not _replaced_by:
        return
    held = [p for group in optimizer.param_groups for p in group["params"] if id(p) in _replaced_by]
    if held and all(parameter.grad is None for parameter in held):
        op = _replaced_by[id(held[0])]
        raise RuntimeError(
            f"{type(optimizer).__name__}.step: expected the model's parameters, got those that {op} has "
            f"replaced. Make the optimizer after {op}."
        )
