"""Steps of saving and loading, which fail on all ranks if they fail on one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fusedtp._core.headers import agree, host_group, name_ranks

T = TypeVar("T")
Groups = Sequence[dist.ProcessGroup]
_KINDS = (FileNotFoundError, OSError, ValueError, TypeError)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def of_job() -> list[Any]:
    return [dist.group.WORLD] if dist.is_initialized() else []


def holding(values: Iterable[Any]) -> Groups:
    """This rank's line along each axis of the tensors' meshes. Plain tensors have none."""
    meshes = dict.fromkeys(value.device_mesh for value in values if isinstance(value, DTensor))
    return list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))


def _gathered(groups: Groups, op: str, value: T) -> dict[int, T]:
    """By rank in the job. What one line has collected passes on along the next. Only the hosts talk."""
    values = {rank(): value}
    for group in (group for group in groups if group.size() > 1):
        agree(group, op, lambda: ({}, []))
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, values, host_group(group))
        values = dict(sorted((pair for part in parts for pair in part.items()), key=lambda pair: pair[0]))
    return values


def _portable(error: Exception) -> tuple[type[Exception], int | None, str]:
    """Not every exception can be pickled."""
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
    number = error.errno if isinstance(error, OSError) else None
    text = str(error).removeprefix(f"[Errno {number}] ")
    return kind, number, text if isinstance(error, kind) else f"{type(error).__name__}: {text}"


def together(
    groups: Groups,
    op: str,
    action: Callable[[], T],
    undo: Callable[[], Any] | None = None,
    at_once: tuple[type[Exception], ...] = (),
) -> dict[int, T]:
    """Each rank's result of `action`. If it raises on any, all run `undo`, wait for each other, and raise alike.

    The kinds `at_once` are not shared. They can strike between two collectives, where the others would never answer.
    """
    result, own = None, None
    try:
        result = action()
    except at_once:
        raise
    except Exception as error:
        own = error
    outcomes: dict[int, Any] = _gathered(groups, op, (result, None if own is None else _portable(own)))
    failures = {at: failure for at, (_, failure) in outcomes.items() if failure}
    if not failures:
        return {at: value for at, (value, _) in outcomes.items()}
    if undo:
        with contextlib.suppress(OSError):  # the first error is the one to report
            undo()
        _gathered(groups, op, None)
    kind, number, text = first = next(iter(failures.values()))
    alike = [at for at, failure in failures.items() if failure == first]
    if own is not None and len(alike) == len(outcomes):
        raise own
    text = f"{text} (on {name_ranks(alike)})"
    raise (kind(text) if number is None else OSError(number, text)) from own
