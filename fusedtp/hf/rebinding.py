"""Runs a library's function with other values for some of its module's names, and leaves that module unchanged.

TRL's trainers, for example, call `accelerate.utils.gather`, which a subclass cannot override. Patching that name would
reach every trainer of the process, and a copy of the calling method would fall behind TRL's own.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any


def names_in(function: Callable[..., Any]) -> set[str]:
    """The global names that a function reads, in its nested functions too."""

    def of_code(code: CodeType) -> set[str]:
        own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
        return own.union(*(of_code(each) for each in code.co_consts if isinstance(each, CodeType)))

    return of_code(inspect.unwrap(function).__code__)


def rebound(function: Any, names: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns a function with the same code that finds `names` among its globals. It looks through decorators."""
    cells, scope = function.__closure__, function.__globals__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = {**scope, **names}
    elif any(cell.cell_contents is inner for cell in cells or ()):
        cells = tuple(CellType(rebound(inner, names)) if cell.cell_contents is inner else cell for cell in cells)
    else:
        raise TypeError(f"fusedtp: expected {function.__qualname__} to have only decorators that are closures")
    twin = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
