"""Merges the results of a run of `tune` into the tuning file."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fusedtp.native.json_files import MOST_BYTES
from fusedtp.native.tuning_file import FORMAT, PeerResult, Problem, Setup, read

# The fields of `Machine` that depend on the cap on NCCL's blocks.
_LINK_RATES = ("bandwidth", "latency", "pair_bandwidth", "nccl_multiprocessors", "collectives")


def prepare(path: Path) -> None:
    """Makes the file's folder. Raises if storing would fail, so that `tune` stops before it measures anything."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the folder of {path} is not writable")
    if path.exists():
        read(path)


def _write(path: Path, setups: Sequence[Setup]) -> None:
    """Replaces the file atomically, so that a job which starts meanwhile never reads half a file."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    text = json.dumps({"format": FORMAT, "setups": [dataclasses.asdict(setup) for setup in setups]}, indent=1) + "\n"
    if len(text) > MOST_BYTES:  # `read` would refuse the file
        raise ValueError(f"the tuning file {path} would grow past its limit of {MOST_BYTES >> 20} MiB")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _merged(old: Setup, new: Setup) -> Setup:
    if not new.choices:  # a run without layers tries none of NCCL's settings, so the old settings stay
        new = replace(new, carve_out=old.carve_out, nccl_window_bytes=old.nccl_window_bytes)
        if old.nccl_max_ctas:  # the old link rates stay too, because they were measured under this cap
            machine = replace(new.machine, **{name: getattr(old.machine, name) for name in _LINK_RATES})
            new = replace(new, machine=machine, nodes=old.nodes, nccl_max_ctas=old.nccl_max_ctas)
    choices = {choice.problem: choice for choice in old.choices + new.choices}
    return replace(new, choices=tuple(choices.values()), peer=new.peer or old.peer)


def add_setup(path: Path, setup: Setup) -> None:
    """Stores `setup` as the file's last entry, merged with any older entry for the same kind of group and dtype."""
    others = []
    for old in read(path) if path.exists() else []:
        if (old.group_kind, old.dtype) == (setup.group_kind, setup.dtype):
            setup = _merged(old, setup)
        else:
            others.append(old)
    _write(path, [*others, setup])


def add_peer_result(path: Path, setup: Setup, result: PeerResult, tried: Iterable[tuple[str, Problem]] = ()) -> None:
    """Stores the `result` of trying peer memory on the (direction, problem) pairs in `tried`. Older results for
    other problems stay. A failure replaces all older results for this kind of group, in every dtype."""
    replaced = set(tried)

    def updated(old: Setup) -> Setup:
        if old.group_kind != setup.group_kind or (old.dtype != setup.dtype and not result.failure):
            return old
        if old.peer is None or result.failure:
            return replace(old, peer=result)
        forward = tuple(each for each in old.peer.forward if ("forward", each.problem) not in replaced)
        backward = tuple(each for each in old.peer.backward if ("backward", each.problem) not in replaced)
        return replace(old, peer=PeerResult("", forward + result.forward, backward + result.backward))

    _write(path, [updated(old) for old in read(path)])
