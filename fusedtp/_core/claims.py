"""Keeps a process group to one thread for a whole call, from its header to its last operator. The operators claim their
groups themselves, so compiled code and backward need nothing from here. See csrc/transport/claim.h."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fusedtp.native import C

Function = TypeVar("Function", bound=Callable[..., Any])


def names_of(*groups: Any) -> list[str]:
    """What is no group is left to the call's own checks."""
    return [group.group_name for group in groups if isinstance(group, dist.ProcessGroup) and group.size() > 1]


def claim(group: dist.ProcessGroup) -> Any:
    """A context."""
    return C.Claim(names_of(group))


def claiming(names: Callable[..., list[str]]) -> Callable[[Function], Function]:
    """`names` is given the call's arguments. The call must run no backward pass, which on a GPU is another thread's."""

    def decorate(function: Function) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            with C.Claim(names(*args, **kwargs)):
                return function(*args, **kwargs)

        # torch.compile keeps only a few graphs for one code object.
        call.__code__ = call.__code__.replace(co_name=function.__qualname__)
        return functools.wraps(function)(call)

    return decorate


claims_grid = claiming(lambda self, *_, **__: [self.scheme.comm.name])
