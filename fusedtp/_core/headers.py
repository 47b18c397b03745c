"""Before data moves, the ranks exchange a small header between their hosts, which describes the call.

It tells each rank the others' sizes. It also turns a mismatch, or one rank's bad argument, into the same error on every
rank, where the transfer would hang.
"""

from __future__ import annotations

import functools
import json
import os
import secrets
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fusedtp import _compat
from fusedtp._compat import timeout_of
from fusedtp._core.claims import claim
from fusedtp.native import C

HEADER_BYTES = 1020  # a checksum of 4 bytes follows them
LARGEST_SIZE = 1 << 48
CONNECT_TIMEOUT = timedelta(seconds=60)
NEEDS_EVEN = (
    "fusedtp: the ranks compare their shapes on the host here, which a compiled graph cannot hold. For fullgraph=True, "
    "make the grid, or call the function, with even=True."
)

Fields = dict[str, Any]  # what must be equal on all ranks, under the names that an error will use
Description = tuple[Fields, Sequence[int]]  # a header's content: the fields, and this rank's own sizes
Describe = Callable[[], Description]  # checks a call's arguments. If it raises on one rank, all ranks raise

_host_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode
_KINDS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, ValueError, TypeError, IndexError)}


def _reaches_cpus(group: dist.ProcessGroup) -> bool:
    return torch.device("cpu") in _compat.devices_of(group)


def host_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A group of the same ranks that carries CPU tensors. A NCCL group gets a private Gloo group on first use."""
    if group not in _host_groups:
        if _reaches_cpus(group):
            return group
        _host_groups[group] = _private_gloo(group)
    return _host_groups[group]


def from_all(group: dist.ProcessGroup, value: int) -> list[int]:
    """All-gathers one integer over the group's own backend, which needs no host group. It is also a barrier."""
    device = "cpu" if _reaches_cpus(group) else group.bound_device_id or _compat.devices_of(group)[0]
    values = torch.empty(group.size(), dtype=torch.int64, device=device)
    dist.all_gather(list(values.split(1)), values.new_tensor([value]), group=group)
    return values.tolist()


def _connect(group: dist.ProcessGroup, store: dist.Store) -> dist.ProcessGroupGloo:
    """Connects the group's ranks over Gloo, or raises on all of them. A rank that fails leaves its peers waiting, so
    the timeout is short, and the ranks then tell each other who has connected."""
    backend, cause = None, ""
    try:
        backend = dist.ProcessGroupGloo(store, group.rank(), group.size(), min(timeout_of(group), CONNECT_TIMEOUT))
    except RuntimeError as error:
        cause = f" On this rank: {error}"
    if failed := [rank for rank, connected in enumerate(from_all(group, backend is not None)) if not connected]:
        raise RuntimeError(
            f"fusedtp: ranks compare shapes over Gloo, which could not connect on {name_ranks(failed)}. Set "
            "GLOO_SOCKET_IFNAME to a network interface on which the hosts reach each other, as NCCL_SOCKET_IFNAME "
            f"does for NCCL. Here it is {os.environ.get('GLOO_SOCKET_IFNAME') or 'not set'}.{cause}"
        )
    assert backend is not None
    return backend


def _private_gloo(group: dist.ProcessGroup) -> dist.ProcessGroup:
    # new_group() would need every rank of the job, whereas a prefix in the job's store needs only the group's ranks.
    # The prefix is random, because the group's name can differ between its ranks.
    prefix = f"fusedtp/host/{from_all(group, secrets.randbits(63))[0]}"
    store = dist.PrefixStore(prefix, _compat.default_store())
    host = _compat.gloo_group(prefix, store, _connect(group, store))
    host.set_timeout(timeout_of(group))
    return host


class Failure(NamedTuple):
    """An exception as plain values, since a header is JSON and not every exception can be pickled."""

    kind: str
    errno: int | None
    text: str


def encoded(op: str, error: Exception) -> Failure:
    """Keeps the kinds in `_KINDS`. Any other becomes a RuntimeError whose text names `op` and the original kind."""
    number = error.errno if isinstance(error, OSError) else None
    for name, kind in _KINDS.items():
        if isinstance(error, kind):
            return Failure(name, number, str(error).removeprefix(f"[Errno {number}] "))
    return Failure("RuntimeError", None, f"{op}: {type(error).__name__}: {error}")


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def raise_first(outcomes: Mapping[int, Failure | None], own: Exception | None = None) -> None:
    """Raises the failure of the lowest rank that has one, and names the ranks that failed in the same way.
    `own` is this rank's exception, which becomes the cause."""
    if not (failed := sorted(rank for rank, failure in outcomes.items() if failure)):
        return
    first = outcomes[failed[0]]
    assert first is not None
    alike = [rank for rank in failed if outcomes[rank] == first]
    text = f"{first.text} (on {name_ranks(alike)})"
    raise (_KINDS.get(first.kind, RuntimeError)(text) if first.errno is None else OSError(first.errno, text)) from own


def by_rank(values: Sequence[Any]) -> str:
    """Lists the ranks' values for an error message, as in '6 on rank 0; 8 on ranks 1, 2'."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(rank)
    return "; ".join(f"{value} on {name_ranks(found)}" for value, found in ranks.items())


def _write(op: str, describe: Describe) -> bytes:
    """This rank's header: the description as JSON, or the error that `describe` raised, and a checksum."""
    try:
        shared, sizes = describe()
        text = _encode([{"the operation": op, **shared}, list(sizes), None])
        if len(text) > HEADER_BYTES:
            raise ValueError(f"{op}: the arguments take more than {HEADER_BYTES} bytes to describe")
    except (ValueError, TypeError, IndexError) as error:
        kind, number, message = encoded(op, error)
        message = message[:HEADER_BYTES].encode("ascii", "replace").decode()
        while len(text := _encode([{}, [], [kind, number, message]])) > HEADER_BYTES:
            message = message[:-64]
    return _sealed(text.encode().ljust(HEADER_BYTES))


def _sealed(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4)


def _read(op: str, rank: int, record: bytes) -> tuple[Fields, list[int], Failure | None]:
    """Parses the header of `rank`, and checks its sizes before anything is allocated from them."""
    try:
        shared, sizes, error = json.loads(record[:HEADER_BYTES])
        sound = all(type(size) is int and 0 <= size < LARGEST_SIZE for size in sizes)
        if sound and isinstance(shared, dict) and record == _sealed(record[:HEADER_BYTES]):
            return shared, sizes, Failure(*error) if error else None
    except (ValueError, TypeError):
        pass
    raise ValueError(f"{op}: rank {rank} sent a damaged header: {record[:HEADER_BYTES].strip()[:120]!r}")


def agree(group: dist.ProcessGroup, op: str, describe: Describe) -> list[list[int]]:
    """Exchanges headers, and returns every rank's sizes in rank order. Raises on all ranks if their operations or
    fields differ, or if `describe` raises on any."""
    if group.size() == 1:
        return [list(describe()[1])]
    if torch.compiler.is_compiling():
        _compat.graph_break(NEEDS_EVEN)
        return _outside_graph(group, op, describe)
    header = _write(op, describe)
    # The exchange is hidden from dispatch modes, or a selective checkpoint would expect it again in recomputation.
    with claim(group), _compat.no_dispatch_modes():
        return _compare(op, *C.share_headers(host_group(group).group_name, header))


_outside_graph = _compat.disable_compiler(agree)


@functools.lru_cache(maxsize=256)
def _compare(op: str, *records: bytes) -> list[list[int]]:
    parsed = {record: _read(op, records.index(record), record) for record in dict.fromkeys(records)}
    headers = [parsed[record] for record in records]

    raise_first({rank: failure for rank, (_, _, failure) in enumerate(headers)})
    first = headers[0][0]
    if any(shared != first for shared, _, _ in parsed.values()):
        for field in dict.fromkeys(field for shared, _, _ in headers for field in shared):
            values = [shared.get(field) for shared, _, _ in headers]
            if any(value != values[0] for value in values):
                raise ValueError(f"{first.get('the operation')}: ranks disagree on {field}: {by_rank(values)}")
    table = [sizes for _, sizes, _ in headers]
    if len(set(map(len, table))) > 1:
        raise ValueError(f"{op}: expected as many sizes from every rank, got {by_rank(table)}")
    return table
