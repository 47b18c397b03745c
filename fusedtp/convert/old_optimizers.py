"""Refuses the step of an optimizer that was made before `parallelize`, and so holds the dense parameters."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


def watch(parameters: Iterable[nn.Parameter], op: str = "parallelize") -> None:
    """Watches these replaced parameters for as long as one of them is alive. A step is allowed if one has a gradient,
    since it then belongs to some other model too."""
    alive = {id(parameter): parameter.requires_grad for parameter in parameters}

    def check(optimizer: Any, args: Any, kwargs: Any) -> None:
        held = [p for group in optimizer.param_groups for p in group["params"] if alive.get(id(p))]
        if held and all(parameter.grad is None for parameter in held):
            raise RuntimeError(
                f"{type(optimizer).__name__}.step: expected the model's parameters, got those that {op} has "
                f"replaced. Make the optimizer after {op}."
            )

    def forget(key: int) -> None:
        del alive[key]
        if not alive:
            handle.remove()

    if alive:
        handle = register_optimizer_step_pre_hook(check)
        for parameter in parameters:
            weakref.finalize(parameter, forget, id(parameter))
