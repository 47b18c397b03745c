"""Refuses to pickle a model's `state_dict()` on the first rank alone, and to load another rank's shards.

A pickled DTensor holds one rank's shard, so every rank must save and load a file of its own. The ranks check this
through the job's store, because a collective would hang if one of them never saved.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fusedtp import _compat

WAIT_SECONDS = 60.0  # how long a rank waits for the others to begin the same save or load
_ADVICE = (
    "Call fusedtp.save(folder, model) and fusedtp.load(folder, model) on every rank. For one file, call "
    "fusedtp.full_state_dict(model) on every rank, and pass the result to torch.save on one."
)
# How many exchanges each set of ranks has completed, for saving and for loading. It makes the store's keys unique.
_meetings: collections.Counter[tuple[str, tuple[int, ...]]] = collections.Counter()


def watch(module: nn.Module, outermost: bool) -> None:
    """Installs the hooks on `module`. So that a state dict is checked once, they act only if the module is the
    `outermost` one that has them, or if `state_dict` or `load_state_dict` was called on the module itself."""
    tables = [table for table in _compat.hook_state(module).values() if isinstance(table, dict)]
    hooks = [hook for table in tables for hook in table.values() if isinstance(hook, _Hooks)]
    for hook in hooks:
        hook.outermost = outermost
    if not hooks:
        hook = _Hooks(outermost)
        module.register_state_dict_post_hook(hook)
        module.register_load_state_dict_pre_hook(hook.before_load)


class _Hooks:
    """A call marks the split tensors of a new state dict. `before_load` checks those that have no mark."""

    def __init__(self, outermost: bool) -> None:
        self.outermost = outermost

    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Any) -> None:
        for _, value, ranks in self._split(state, prefix):
            if not isinstance(value, nn.Parameter):
                value.fusedtp_shard = _mark(ranks)

    def before_load(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        notes: dict[tuple[int, ...], str] = {}
        for key, value, ranks in self._split(state, prefix):
            if not isinstance(getattr(value, "fusedtp_shard", None), _Mark):  # a tensor from a file has lost its mark
                notes[ranks] = notes.get(ranks) or _misplaced(key, value)
        found = [each for ranks, note in notes.items() for each in _meet("load", ranks, note) or [note] if each]
        if found:
            raise ValueError(
                f"load_state_dict: expected each rank's own shards, got {found[0]}. A file from "
                f"torch.save(model.state_dict()) holds only the part of the rank that wrote it. {_ADVICE}"
            )

    def _split(self, state: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any, tuple[int, ...]]]:
        """Each of the module's tensors that is split, with the ranks whose shards make it whole."""
        ranks_of = functools.cache(_ranks)
        for key, value in state.items() if self.outermost or not prefix else ():
            if isinstance(value, DTensor) and key.startswith(prefix):
                ranks = ranks_of(value.device_mesh, tuple([each.is_replicate() for each in value.placements]))
                if len(ranks) > 1:
                    yield key, value, ranks


def _own_coordinates(mesh: DeviceMesh) -> list[int]:
    """This rank's coordinates in `mesh`, or none if it is outside. On an unpickled mesh, `get_coordinate` would give
    those of the rank that pickled it."""
    return (mesh.mesh == dist.get_rank()).nonzero().flatten().tolist()


def _ranks(mesh: DeviceMesh, replicated: tuple[bool, ...]) -> tuple[int, ...]:
    """The ranks of `mesh` that share this rank's coordinates along the `replicated` dimensions."""
    index = [at if same else slice(None) for at, same in zip(_own_coordinates(mesh), replicated, strict=False)]
    return tuple(sorted(mesh.mesh[tuple(index)].flatten().tolist())) if index else ()


def _misplaced(key: str, value: DTensor) -> str:
    """An empty string if `value` holds this rank's shard, or else words for an error that say whose it holds."""
    mesh, writer = value.device_mesh, tuple(value.device_mesh.get_coordinate() or ())
    by_dim = zip(value.placements, writer, _own_coordinates(mesh), strict=False)
    if all([placement.is_replicate() or theirs == own for placement, theirs, own in by_dim]):
        return ""
    return f"rank {int(mesh.mesh[writer])}'s shard of {key} on rank {dist.get_rank()}"


@dataclass(frozen=True)
class _Mark:
    """Is set as an attribute of each split tensor in a state dict, so that pickling the tensor calls `__reduce__`.
    That checks that all of `ranks` are saving. The file gets an empty set, and so loads without this package."""

    ranks: tuple[int, ...]

    def __deepcopy__(self, memo: dict[int, Any]) -> _Mark:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the first rank waits. It is often late itself because it writes logs, which must not fail the others.
        if dist.is_initialized() and _meet("save", self.ranks, "", waits=dist.get_rank() == self.ranks[0]) is None:
            raise ValueError(
                f"torch.save: expected each of the ranks {list(self.ranks)} to save its model.state_dict(), since each "
                f"has only its own shards, but some had not begun after {WAIT_SECONDS:g} seconds. {_ADVICE}"
            )
        return set, ()


_mark = functools.cache(_Mark)  # tensors share one mark, so a pickler runs the check once for a file


def _meet(topic: str, ranks: tuple[int, ...], note: str, waits: bool = True) -> list[str] | None:
    """Leaves `note` in the store, and returns the notes of all `ranks` for their next save or load (the `topic`).
    Returns None if some do not arrive in time, and an empty list at once if this rank does not wait."""
    store = _compat.default_store()
    keys = {rank: f"fusedtp/{topic}/{hash(ranks)}/{_meetings[topic, ranks]}/{rank}" for rank in ranks}
    store.set(keys[dist.get_rank()], note)
    awaited = list(keys.values()) if waits else []
    try:
        if awaited:
            store.wait(awaited, timedelta(seconds=WAIT_SECONDS))
    except RuntimeError:
        store.delete_key(keys[dist.get_rank()])
        return None
    _meetings[topic, ranks] += 1
    return [store.get(key).decode() for key in awaited]
