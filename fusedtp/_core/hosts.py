"""Communication between the ranks' hosts: comparing headers, exchanging Python objects, and sharing failures.

Nothing here touches a GPU. torch's own object collectives are not used, because in its debug mode they refuse a private
Gloo group, and on NCCL they take device memory, some of it for connections that stay open."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp._compat import timeout_of
from fusedtp._core.headers import Describe, Description, agree, encoded, host_group, raise_first

T = TypeVar("T")


class Hosts:
    """A set of ranks: one process group, a mesh (pass this rank's group along each axis), or this process alone.

    All of these ranks must call each method. `op` names the operation in errors, and if the ranks pass different names,
    all raise. `rank` is this rank's index among them, and `size` is their number. The "first rank" has the index 0.
    """

    def __init__(self, *groups: dist.ProcessGroup) -> None:
        self.groups = [group for group in groups if group.size() > 1]
        self.rank, self.size = 0, math.prod([group.size() for group in self.groups])
        for group in reversed(self.groups):
            self.rank = self.rank * group.size() + group.rank()

    @classmethod
    def of_job(cls) -> Hosts:
        return cls() if dist.group.WORLD is None else cls(dist.group.WORLD)

    @classmethod
    def holding(cls, values: Iterable[Any]) -> Hosts:
        """The ranks that hold parts of the DTensors among `values`."""
        meshes = dict.fromkeys(value.device_mesh for value in values if isinstance(value, DTensor))
        return cls(*dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))

    # Headers

    def agree(self, op: str, describe: Describe = lambda: ({}, [])) -> list[list[int]]:
        """Runs `headers.agree` along each axis, and returns the sizes of the ranks along the last one. An error found
        along one axis is sent as the header along the next, and so reaches every rank."""
        if not self.groups:
            return [list(describe()[1])]
        for group in self.groups[:-1]:
            try:
                agree(group, op, describe)
            except (ValueError, TypeError, IndexError) as error:
                describe = functools.partial(_reraise, error)
        return agree(self.groups[-1], op, describe)

    # Objects

    def all_gather(self, op: str, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value]
        for group in self.groups:
            sent, received = _buffers(group, op, [values], group.size())
            host_group(group).allgather([received], sent).wait()
            values = [each for part in received for each in _loaded(part)]
        return values

    def by_job_rank(self, op: str, value: T) -> dict[int, T]:
        """Every rank's value, keyed by that rank's number in the default process group."""
        return dict(self.all_gather(op, (_job_rank(), value)))

    def broadcast(self, op: str, value: T) -> T:
        """The first rank's value. That rank keeps the original, and the others get a copy."""
        for group in self.groups:
            first = group.rank() == 0
            sent, received = _buffers(group, op, [value] * first, not first)
            host_group(group).broadcast((sent + received)[0], 0).wait()
            value = value if first else _loaded(received[0])
        return value

    def gather(self, op: str, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others. For one group only."""
        if not self.groups:
            return [value]
        (group,) = self.groups
        sent, received = _buffers(group, op, [value], self.size * (self.rank == 0))
        host_group(group).gather([received] if received else [], sent).wait()
        return list(map(_loaded, received))

    def scatter(self, op: str, values: Sequence[T]) -> T:
        """This rank's entry of the first rank's `values`. The other ranks pass none. For one group only."""
        if not self.groups:
            return values[0]
        (group,) = self.groups
        sent, received = _buffers(group, op, values, 1)
        host_group(group).scatter(received, [sent] if sent else []).wait()
        return _loaded(received[0])

    # Actions that fail on all ranks if they fail on one

    def on_all(
        self,
        op: str,
        action: Callable[[], T],
        undo: Callable[[], Any] | None = None,
        at_once: tuple[type[Exception], ...] = (),
        patience: timedelta | None = None,
    ) -> T:
        """Every rank runs `action` and gets its own result. If it raises on any rank, all run `undo`, wait for each
        other, and raise the same error.

        An exception of a kind in `at_once` is raised on its own rank straight away. Such an error can occur between
        two collectives of `action`, where the other ranks would never come to hear of it.

        A rank waits for the slowest for as long as `patience`, if that is longer than the group's timeout."""
        result, own = _attempt(action, at_once)
        self._wait_for_all(patience)
        outcomes = self.by_job_rank(op, None if own is None else encoded(op, own))
        if undo and any(outcomes.values()):
            with contextlib.suppress(OSError):  # the first error is the one to report
                undo()
            self.agree(op)
        if own is not None and len(set(outcomes.values())) == 1:  # all ranks failed alike, so each keeps its traceback
            raise own
        raise_first(outcomes, own)
        return result

    def on_first(self, op: str, action: Callable[[], T], patience: timedelta | None = None) -> T:
        """The first rank runs `action`. Every rank gets its result, or raises the same error.

        The others wait for as long as `patience`, if that is longer than the group's timeout. The first rank's death
        ends the wait at once."""
        if not self.groups:
            return action()
        result, own = _attempt(action if self.rank == 0 else lambda: None)
        self._wait_for_all(patience)
        result, first, failure = self.broadcast(op, (result, _job_rank(), None if own is None else encoded(op, own)))
        raise_first({first: failure}, own)
        return result

    def _wait_for_all(self, patience: timedelta | None) -> None:
        if patience is not None:
            for group in self.groups:
                options = dist.AllreduceOptions()
                options.timeout = max(patience, timeout_of(group))
                host_group(group).allreduce([torch.zeros(self.size, device="cpu")], options).wait()


def _job_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _reraise(error: Exception) -> NoReturn:
    raise error


def _attempt(action: Callable[[], Any], at_once: tuple[type[Exception], ...] = ()) -> tuple[Any, Exception | None]:
    try:
        return action(), None
    except at_once:
        raise
    except Exception as error:
        return None, error


def _buffers(
    group: dist.ProcessGroup, op: str, sent: Sequence[Any], received: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns a buffer with the pickle of each value in `sent`, and `received` empty buffers. All are as long as
    the longest pickle of any rank, which a header finds. Unpickling ignores the padding."""
    pickles: list[bytes] = []

    def describe() -> Description:
        try:
            pickles.extend(map(pickle.dumps, sent))
        except Exception as error:
            raise TypeError(f"{op}: expected a value that can be pickled, got one that raises: {error}") from error
        return {}, [max(map(len, pickles), default=0)]

    length = max(row[0] for row in agree(group, op, describe))
    buffers = [
        torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8) for data in pickles + [b""] * received
    ]
    return buffers[: len(sent)], buffers[len(sent) :]


def _loaded(buffer: Tensor) -> Any:
    return pickle.loads(buffer.numpy().data)
