"""Reserves a process group for one thread during a whole call, from its header to its last operator. A second thread
that uses the group meanwhile gets an error.

Each operator also claims its own groups, so compiled code and backward need nothing from here. See
csrc/transport/claim.h.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fusedtp.native import C

Function = TypeVar("Function", bound=Callable[..., Any])


def names_of(*groups: Any) -> list[str]:
    """The names of those arguments that are groups of several ranks. The call's own checks refuse any other value."""
    return [group.group_name for group in groups if isinstance(group, dist.ProcessGroup) and group.size() > 1]


def claim(group: dist.ProcessGroup) -> Any:
    """A context manager that reserves the group for this thread."""
    return C.Claim(names_of(group))


def claiming(names: Callable[..., list[str]]) -> Callable[[Function], Function]:
    """Makes a function reserve, for its thread, the groups that `names` returns for its arguments. It must not run a
    backward pass: on a GPU that runs on another thread, which would be refused."""

    def decorate(function: Function) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            with C.Claim(names(*args, **kwargs)):
                return function(*args, **kwargs)

        # Torch.compile keeps only a few graphs for one code object, so each wrapped function gets its own.
        call.__code__ = call.__code__.replace(co_name=function.__qualname__)
        return functools.wraps(function)(call)

    return decorate


claims_grid = claiming(lambda self, *_, **__: [self.scheme.comm.name])
