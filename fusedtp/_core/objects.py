"""Python objects between a group's hosts. torch's object collectives refuse a private Gloo group in its debug mode, and
on NCCL they take device memory, also for send/recv connections that stay open."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fusedtp._compat import timeout_of
from fusedtp._core.headers import agree, host_group

T = TypeVar("T")


def _buffers(
    group: dist.ProcessGroup, op: str, sent: Sequence[Any], received: int
) -> tuple[list[Tensor], list[Tensor]]:
    """All have one length, since unpickling ignores what follows a pickle."""
    pickles = [pickle.dumps(value) for value in sent]
    length = max(row[0] for row in agree(group, op, lambda: ({}, [max(map(len, pickles), default=0)])))
    buffers = [
        torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8) for data in pickles + [b""] * received
    ]
    return buffers[: len(sent)], buffers[len(sent) :]


def _loaded(buffer: Tensor) -> Any:
    return pickle.loads(buffer.numpy().data)


def all_gather(group: dist.ProcessGroup, op: str, value: T) -> list[T]:
    sent, received = _buffers(group, op, [value], group.size())
    host_group(group).allgather([received], sent).wait()
    return list(map(_loaded, received))


def gather(group: dist.ProcessGroup, op: str, value: T) -> list[T]:
    """Empty on all but the first rank."""
    sent, received = _buffers(group, op, [value], group.size() * (group.rank() == 0))
    host_group(group).gather([received] if received else [], sent).wait()
    return list(map(_loaded, received))


def scatter(group: dist.ProcessGroup, op: str, values: Sequence[T]) -> T:
    """`values` has one for each rank on the first, and none on the others."""
    sent, received = _buffers(group, op, values, 1)
    host_group(group).scatter(received, [sent] if sent else []).wait()
    return _loaded(received[0])


def broadcast(group: dist.ProcessGroup, op: str, value: T) -> T:
    """The first rank's, which itself keeps the original."""
    first = group.rank() == 0
    sent, received = _buffers(group, op, [value] * first, not first)
    host_group(group).broadcast((sent + received)[0], 0).wait()
    return value if first else _loaded(received[0])


def wait_for_first(group: dist.ProcessGroup, limit: timedelta) -> None:
    """Until it calls this too, for longer than the group's timeout if need be. Its death ends the wait at once."""
    options = dist.BroadcastOptions()
    options.rootRank, options.timeout = 0, max(limit, timeout_of(group))
    host_group(group).broadcast([torch.zeros(1, device="cpu")], options).wait()
