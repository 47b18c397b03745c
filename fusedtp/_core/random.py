"""Random numbers on a grid: noise on a replicated tensor must be equal on all ranks, and noise on shards must differ.

Both kinds of state live in torch's default generators, because those are what activation checkpointing rewinds. The
*shared* state is the generators' own, copied from rank 0. A *per-rank* state is seeded from it for one module's call.
"""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedtp import _compat
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import agree
from fusedtp._core.hosts import Hosts
from fusedtp._core.sharding import Axes
from fusedtp.native import C

_SEED_BITS = 47


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(op: str, device: torch.device) -> None:
    if capturing(device):
        raise RuntimeError(f"{op}: dropout cannot be captured in a CUDA graph: every replay would use the same mask")


class Tracker:
    """The random state of one grid. It covers torch's generators for the CPU and the device, Python's and NumPy's."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.comm, self.device = comm, device

    def _generators(self) -> list[torch.Generator]:
        return list(dict.fromkeys([torch.default_generator, default_generator(self.device)]))

    def _state(self) -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(legacy=False), *map(_bytes_of, self._generators())

    def _set_state(self, state: tuple[Any, ...]) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        for generator, data in zip(self._generators(), state[2:], strict=True):
            generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """Seeds every generator with 0, and restores its state afterwards."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._set_state, self._state())
            random.seed(0)
            np.random.seed(0)
            for generator in self._generators():
                generator.manual_seed(0)
            yield

    def digest(self) -> int:
        """A checksum of this rank's state, by which a header shows whether the ranks' generators agree."""
        if capturing(self.device):
            return 0
        _, words, spare = random.getstate()
        of_numpy = np.random.get_state(legacy=False)
        values = [*of_numpy["state"].values(), of_numpy["gauss"], spare or 0.0, hash(words)]
        parts = [value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode() for value in values]
        return zlib.crc32(b"".join(parts), self.rewound_digest())

    def rewound_digest(self) -> int:
        """A checksum of torch's generators alone. Checkpointing rewinds only those for its recomputation."""
        return 0 if capturing(self.device) else zlib.crc32(b"".join(map(_bytes_of, self._generators())))

    def share(self, op: str, digests: Sequence[int] | None = None) -> None:
        """Gives every rank the state of rank 0. Pass all ranks' digests if a header has carried them already."""
        if digests is None:
            digests = [digest for (digest,) in agree(self.comm.group, op, lambda: ({}, [self.digest()]))]
        if len(set(digests)) > 1:
            with _compat.no_dispatch_modes():
                self._set_state(Hosts(self.comm.group).broadcast(op, self._state()))

    def _shard(self, axes: Axes) -> tuple[int, str]:
        """The index of this rank's shard of a tensor that `axes` split. It comes with the name of the grid's group if
        other ranks hold the same shard, and with "" if none does."""
        comm, shard = self.comm, 0
        if axes == comm.topology.names:
            return comm.rank, ""
        for axis in axes:
            shard = shard * comm.topology.size(axis) + comm.coordinate(axis)
        return shard, comm.name if len(axes) < len(comm.topology.names) else ""

    def fork(self, axes: Axes, always: bool = False) -> Callable[[], bool]:
        """Seeds the device's generator for draws that differ along `axes`, and agree along the other axes.

        The function that it returns restores the state, and says whether anything was drawn. If so, or with `always`,
        the state then moves on by one step, so that ranks with shards of different sizes stay in step."""
        fork = C.GeneratorFork(default_generator(self.device))
        fork.reseed(_seed_of_shard(fork.digest() % (1 << _SEED_BITS), *self._shard(axes)))

        def join() -> bool:
            drew = fork.restore()
            if drew or always:
                torch.rand((), device=self.device)
            return drew

        return join

    def mask(self, like: Tensor, keep: float, axes: Axes) -> Tensor:
        """A dropout mask that is drawn as after `fork(axes)`. It is an operator, so torch.compile can hold it."""
        seed = torch.randint(1 << _SEED_BITS, (), device="cpu")
        return torch.ops.fusedtp.dropout_mask(like.detach(), seed, keep, *self._shard(axes))


def _bytes_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _seed_of_shard(seed: int, shard: int, group: Any, shared: dict[str, Any] | None = None) -> int:
    """A seed for one shard. With a `group`, all ranks start from rank 0's seed, since the caller may be inside a
    per-rank state. The shards' seeds differ in their low 32 bits too, which are all that the CPU's generator reads."""
    if group:
        seed = agree(_compat.resolve_group(group), "Dropout", lambda: (shared or {}, [seed]))[0][0]
    return (seed + shard * 0x9E3779B97F4A7C15) % (1 << 63)


torch.library.define("fusedtp::dropout_mask", "(Tensor like, Tensor seed, float keep, int shard, str group) -> Tensor")


@torch.library.impl("fusedtp::dropout_mask", "CompositeExplicitAutograd")
def _mask(like: Tensor, seed: Tensor, keep: float, shard: int, group: str) -> Tensor:
    refuse_capture("Dropout", like.device)
    generator = torch.Generator(like.device).manual_seed(_seed_of_shard(int(seed), shard, group, {"p": 1 - keep}))
    return like.new_empty(like.shape, dtype=torch.bool).bernoulli_(keep, generator=generator)


@torch.library.register_fake("fusedtp::dropout_mask")
def _mask_shape(like: Tensor, *options: Any) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.bool)
