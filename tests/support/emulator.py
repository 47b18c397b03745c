"""Reads the emulator's counters and plants faults in it, for the calling process alone. See docs/emulator.md."""

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

import pytest
import torch

_LIBRARY = ctypes.CDLL(None)
_MAX_PEERS = 256

ACTIVE = hasattr(_LIBRARY, "emulated_counters")
only = pytest.mark.skipif(not ACTIVE, reason="needs the emulator: tests/gpu/emulator/run")


def lacks(what: str) -> pytest.MarkDecorator:
    """Marks a test that cannot run on the emulator."""
    return pytest.mark.skipif(ACTIVE, reason=f"the emulator has no {what}")


@dataclass
class Counts:
    """What a process has done on its device. The fields follow the arrays `emulated_counters` and `emulated_sent`."""

    kernels: int = 0
    copies: int = 0
    nccl_launches: int = 0  # a group of NCCL calls counts as one launch
    host_syncs: int = 0
    races: int = 0
    send_recv_calls: int = 0  # ncclSend and ncclRecv together
    reductions: int = 0  # ncclAllReduce, ncclReduceScatter and ncclReduce
    stream_waits: int = 0
    # Payload bytes, by the peer's rank in its communicator. This rank, and peers that were sent none, are left out.
    pairwise_bytes: dict[int, int] = field(default_factory=dict)  # send/recv and all-to-all
    collective_bytes: dict[int, int] = field(default_factory=dict)  # as if each rank sent straight to the others


def counts() -> Counts:
    """The counts since the process began."""
    sent = (ctypes.c_int64 * _MAX_PEERS * 2).in_dll(_LIBRARY, "emulated_sent")
    numbers = (ctypes.c_int64 * (len(fields(Counts)) - len(sent))).in_dll(_LIBRARY, "emulated_counters")
    return Counts(*numbers, *({peer: size for peer, size in enumerate(row) if size} for row in sent))


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Counts what happens in the block. The yielded object is filled in when the block ends."""
    result, before = Counts(), vars(counts())
    yield result
    for name, value in vars(counts()).items():
        if isinstance(value, dict):
            grown = {peer: size - before[name].get(peer, 0) for peer, size in value.items()}
            setattr(result, name, {peer: size for peer, size in grown.items() if size})
        else:
            setattr(result, name, value - before[name])


@contextlib.contextmanager
def planted_races() -> Iterator[list[str]]:
    """Races in the block do not fail the run. Their reports are in the list when the block ends."""
    reports: list[str] = []
    torch.cuda.synchronize()
    _LIBRARY.emulated_begin_planting()
    try:
        yield reports
    finally:
        torch.cuda.synchronize()  # later work must not race with the block's
        _LIBRARY.emulated_end_planting.restype = ctypes.c_char_p
        reports += _LIBRARY.emulated_end_planting().decode().splitlines()


@contextlib.contextmanager
def dropped_wait(index: int) -> Iterator[None]:
    """Skips one of the block's calls of cudaStreamWaitEvent: the first for an `index` of 0, and so on."""
    _LIBRARY.emulated_drop_wait(index)
    try:
        yield
    finally:
        _LIBRARY.emulated_drop_wait(-1)


@contextlib.contextmanager
def pretended_capture() -> Iterator[None]:
    """In the block, every stream says that it is being captured in a graph. Work still runs at once."""
    _LIBRARY.emulated_pretend_capture(True)
    try:
        yield
    finally:
        _LIBRARY.emulated_pretend_capture(False)


@contextlib.contextmanager
def no_shareable_memory(here: bool) -> Iterator[None]:
    """If `here` is true, this process's allocations of symmetric memory fail in the block."""
    _LIBRARY.emulated_refuse_shareable_memory(here)
    try:
        yield
    finally:
        _LIBRARY.emulated_refuse_shareable_memory(False)


def guards_memory() -> bool:
    """Whether host code faults on device memory, which takes a CPU with protection keys."""
    return ACTIVE and bool(_LIBRARY.emulated_guards_memory())
