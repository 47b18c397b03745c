"""A user's example batch, from which the plan of any module is derived, and the check that later calls are like it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Arguments
from fusedtp.convert.passes import CallRules


def inputs_of(op: str, model: nn.Module, example: Any) -> dict[str, Any]:
    """Returns the example as keyword arguments for a trial, which runs in float32."""
    args = () if isinstance(example, Mapping) else tuple(example) if isinstance(example, tuple | list) else (example,)
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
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
        self.op = type(model).__name__
        self.tensors = {name for name, value in inputs.items() if _compat.tensors_in(value)}
        defaults = {name: each.default for name, each in inspect.signature(model.forward).parameters.items()}
        self.defaults = {name: value for name, value in defaults.items() if isinstance(value, bool | str)}
        self.flags = self._flags(inputs)

    def _flags(self, arguments: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in arguments.items() if isinstance(value, bool | str)}
        return {name: value for name, value in (self.defaults | given).items() if name != "return_dict"}

    def check(self, op: str, base: nn.Module, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if name not in self.tensors and _compat.tensors_in(value):
                raise ValueError(
                    f"{op}: expected no tensor as {name}, since the plan's example had none. Add it to the example."
                )
            if name.endswith("mask") and getattr(value, "requires_grad", False) and torch.is_grad_enabled():
                raise ValueError(f"{op}: expected {name} to need no gradient: a rank would have only its heads' part")

    def own_inputs(self, scheme: Scheme, arguments: dict[str, Any]) -> dict[str, Any]:
        """Under sequence parallelism, a flag might make the model return or mix the tokens of one rank."""
        for name, value in self._flags(arguments).items():
            if self.flags.get(name, value) != value:
                raise ValueError(
                    f"{self.op}: expected {name}={self.flags[name]!r}, as in the plan's example, got {value!r}. To "
                    "change it between calls, use Grid('1d', sequence_parallel=False)."
                )
        return {}
