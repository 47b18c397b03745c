"""Steps of saving and loading, which fail on all ranks if they fail on one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fusedtp._core import objects
from fusedtp._core.headers import name_ranks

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


def gathered(groups: Groups, op: str, value: T) -> dict[int, T]:
    """By rank in the job. What one line has collected passes on along the next."""
    values = {rank(): value}
    for group in (group for group in groups if group.size() > 1):
        parts = objects.all_gather(group, op, values)
        values = dict(sorted((pair for part in parts for pair in part.items()), key=lambda pair: pair[0]))
    return values


def to_first(op: str, value: T) -> list[T]:
    """The values of the job's ranks on its first, and none on the others."""
    return objects.gather(of_job()[0], op, value) if count() > 1 else [value]


def dealt(op: str, values: Sequence[T]) -> T:
    """This rank's entry of the first rank's `values`. The others pass none."""
    return objects.scatter(of_job()[0], op, values) if count() > 1 else values[0]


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
) -> T:
    """The result of `action`. If it raises on any rank, all run `undo`, wait for each other, and raise alike.

    The kinds `at_once` are not shared. They can strike between two collectives, where the others would never answer.
    """
    result, own = None, None  # type: Any, Exception | None
    try:
        result = action()
    except at_once:
        raise
    except Exception as error:
        own = error
    outcomes = gathered(groups, op, None if own is None else _portable(own))
    failures = {at: failure for at, failure in outcomes.items() if failure}
    if not failures:
        return result
    if undo:
        with contextlib.suppress(OSError):  # the first error is the one to report
            undo()
        gathered(groups, op, None)
    kind, number, text = first = next(iter(failures.values()))
    alike = [at for at, failure in failures.items() if failure == first]
    if own is not None and len(alike) == len(outcomes):
        raise own
    text = f"{text} (on {name_ranks(alike)})"
    raise (kind(text) if number is None else OSError(number, text)) from own
