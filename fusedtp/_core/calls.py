"""Ways into a module's call. They are objects, not closures, so that a deep copy of the model gets its own."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from fusedtp import _compat

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Arguments:
    """Reads and replaces a module's arguments by name, however they were passed."""

    def __init__(self, module: nn.Module) -> None:
        self.names = list(inspect.signature(module.forward).parameters)

    def named(self, call: Call) -> dict[str, Any]:
        return {**dict(zip(self.names, call[0], strict=False)), **call[1]}

    def get(self, call: Call, name: str) -> Any:
        return call[0][self.names.index(name)] if name in self.names[: len(call[0])] else call[1].get(name)

    def put(self, call: Call, name: str, value: Any) -> Call:
        args, kwargs = call
        if name not in self.names[: len(args)]:
            return args, {**kwargs, name: value}
        index = self.names.index(name)
        return (*args[:index], value, *args[index + 1 :]), kwargs


class Around:
    """Stands in for a module's `forward`, and calls it. Unlike a hook, it lies inside all of the user's hooks, and
    also serves a wrapper that calls `forward` directly."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.inner = module, vars(module).get("forward")
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner or MethodType(type(self.module).forward, self.module)

    def proceed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.inner(*args, **kwargs) if self.inner else type(self.module).forward(self.module, *args, **kwargs)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch's wrappers for checkpointing and compiling."""
    inner = [child for name, child in module.named_children() if name in _compat.WRAPPED_NAMES]
    return unwrapped(inner[0]) if inner else module


def wrappers_of(module: nn.Module) -> list[Around]:
    """The outermost comes first."""
    found, forward = [], vars(module).get("forward")
    while isinstance(forward, Around):
        found.append(forward)
        forward = forward.inner
    return found
