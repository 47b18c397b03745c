"""Wraps one method of one module, and reads or replaces the arguments of a call."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from fusedtp import _compat
from fusedtp._core.schemes import Scheme

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Arguments:
    """Reads and replaces a module's arguments by name, however they were passed."""

    def __init__(self, module: nn.Module) -> None:
        self.names = list(inspect.signature(module.forward).parameters)

    def named(self, call: Call) -> dict[str, Any]:
        return {**dict(zip(self.names, call[0], strict=False)), **call[1]}

    def get(self, call: Call, name: str) -> Any:
        args, kwargs = call
        return args[self.names.index(name)] if args and name in self.names[: len(args)] else kwargs.get(name)

    def put(self, call: Call, name: str, value: Any) -> Call:
        args, kwargs = call
        if not args or name not in self.names[: len(args)]:
            return args, {**kwargs, name: value}
        index = self.names.index(name)
        return (*args[:index], value, *args[index + 1 :]), kwargs


class Wrapper:
    """Takes the place of a method on one module. A subclass defines `__call__`, which calls `proceed`.

    A wrapper of `forward` runs inside all of the module's hooks, and also when other code calls `forward` directly.
    Several of those nest. A wrapper of any other method replaces an earlier one of its own class, so that converting a
    model twice does no harm. It is an object and not a closure, so that a deep copy of the model gets its own.
    """

    hides_children = False  # whether the module's children get tensors from which the dense ones cannot be put together

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        # PEFT's models hand some methods on to the model inside them, so their class may lack the method.
        inner = vars(module).get(name) if hasattr(type(module), name) else getattr(module, name)
        self.module: Any = module
        self.name = name
        self.inner: Callable[..., Any] | None = inner
        if name != "forward" and isinstance(inner, type(self)):
            self.inner = inner.inner
        vars(module)[name] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner or MethodType(getattr(type(self.module), self.name), self.module)

    def proceed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the method that was there before."""
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)


class GridWrapper(Wrapper):
    """A wrapper on a grid. `arguments` are those of the module's `forward`, and `op` names the module in errors."""

    def __init__(self, scheme: Scheme, module: nn.Module, name: str = "forward") -> None:
        self.scheme, self.arguments, self.op = scheme, Arguments(module), type(module).__name__
        super().__init__(module, name)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows an attribute or a method of one object for the length of the block. It bypasses `__setattr__`."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch's wrappers for checkpointing and compiling."""
    inner = [child for name, child in module.named_children() if name in _compat.WRAPPED_NAMES]
    return unwrapped(inner[0]) if inner else module


def wrappers_of(module: nn.Module) -> list[Wrapper]:
    """The wrappers of the module's `forward`, the outermost first."""
    found, forward = [], vars(module).get("forward")
    while isinstance(forward, Wrapper):
        found.append(forward)
        forward = forward.inner
    return found
