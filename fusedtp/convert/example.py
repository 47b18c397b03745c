"""A user's example batch, from which the plan of any module is derived, and the check that later calls are like it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core.wrappers import Arguments, Call
from fusedtp.convert.passes import CallRules


def call_of(batch: Any) -> Call:
    """Returns the arguments in a user's batch: a tensor, a tuple of arguments, or a mapping of keyword arguments."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}


def inputs_of(op: str, model: nn.Module, example: Any) -> dict[str, Any]:
    """Returns the example as keyword arguments for a trial, which runs in float32."""
    args, kwargs = call_of(example)
    try:
        bound = inspect.signature(model.forward).bind(*args, **kwargs)
        if any(bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL for name in bound.arguments):
            raise TypeError("each needs a name, which *args does not give")
    except TypeError as error:
        raise TypeError(f"{op}: expected example to hold the arguments of the model's forward: {error}") from None
    named = Arguments(model).named((args, kwargs))
    if not (tensors := _compat.tensors_in(named)) or any(x.is_meta for x in tensors):
        raise TypeError(f"{op}: expected example to hold tensors with values, got {type(example).__name__} with none")

    def for_trial(x: Tensor) -> Tensor:
        return x.detach().to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)

    return _compat.map_tensors(for_trial, named)


class LikeExample(CallRules):
    """Refuses a call that may take another path through the model's code than the example did."""

    def __init__(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        self.defaults = {name: each.default for name, each in inspect.signature(model.forward).parameters.items()}
        self.kinds = {name: _kind(value) for name, value in (self.defaults | inputs).items()}

    def check(self, op: str, base: nn.Module, arguments: dict[str, Any]) -> None:
        for name, value in (self.defaults | arguments).items():
            expected = self.kinds.get(name, _kind(None))
            # A call may leave out a tensor. For example, generation passes no targets.
            if not (_kind(value) == expected or name == "return_dict" or (value is None and expected == "a tensor")):
                raise ValueError(
                    f"{op}: expected {name} to be {expected}, as in the plan's example, got {_kind(value)}. The plan "
                    "covers only the code that the example ran. For several kinds of call, write a plan."
                )
            if name.endswith("mask") and getattr(value, "requires_grad", False) and torch.is_grad_enabled():
                raise ValueError(f"{op}: expected {name} to need no gradient: a rank would have only its heads' part")


def _kind(value: Any) -> str:
    """Describes as much of an argument as must be the same in all calls."""
    if value is None or value is False or value is inspect.Parameter.empty:
        return "None or False"
    return repr(value) if isinstance(value, bool | str) else "a tensor" if _compat.tensors_in(value) else "a value"
