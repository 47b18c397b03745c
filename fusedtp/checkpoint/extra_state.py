"""Stores what a run needs besides its model and optimizer to continue exactly: the user's `extra`, and the default
random generators. Each rank's value is stored, or a single one if the ranks' values are equal."""

from __future__ import annotations

import contextlib
import copy
import io
import json
import pickle
import random
import warnings
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.headers import by_rank
from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint.model_state import equal_blocks

# One rank's state, serialized: the `_kind` and the value of each entry of `extra`, and then the default generators.
Packed = tuple[dict[str, tuple[str | None, bytes]], bytes]


def serialized(what: str, value: Any) -> bytes:
    """Serializes `value` and reads it back, so that a checkpoint that cannot be loaded never replaces a good one."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        _parsed(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"save: expected {what} to hold only what torch.load(weights_only=True) reads, such as tensors and "
            f"Python's numbers, strings, lists and dicts, got a {type(value).__name__} that does not"
        ) from error
    return stream.getvalue()


def _parsed(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _kind(value: Any) -> str | None:
    """Names the class of an object that is restored in place, and returns None for a plain value."""
    if isinstance(value, torch.Generator):
        return f"torch.Generator({value.device.type!r})"
    return type(value).__name__ if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") else None


def _gpu(state: Iterable[Any]) -> torch.device | None:
    for value in state:
        if isinstance(value, Tensor) and value.is_cuda:
            return value.device
        if isinstance(value, DTensor) and value.device_mesh.device_type == "cuda":  # fully_shard offloaded it
            return torch.device("cuda", torch.cuda.current_device())
    return None


def pack(extra: Mapping[str, Any], state: Iterable[Any]) -> Packed:
    """Serializes this rank's state. `state` has the model's tensors, which tell which GPU's generator to store."""
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        got = f"the keys {list(extra)}" if isinstance(extra, Mapping) else type(extra).__name__
        raise TypeError(f"save: expected extra to be a dict with strings for keys, got {got}")
    entries = {}
    for key, value in extra.items():
        if kind := _kind(value):
            value = _state_of(value)
        if any(isinstance(tensor, DTensor) for tensor in _compat.tensors_in(value)):
            raise TypeError(
                f"save: expected plain tensors in extra[{key!r}], got a DTensor. Give a second model a checkpoint of "
                "its own."
            )
        entries[key] = kind, serialized(f"extra[{key!r}]", _compat.map_tensors(lambda t: t.detach().cpu(), value))
    gpu = _gpu(state)
    generators = {
        "cpu": torch.get_rng_state(),
        "cuda": gpu and torch.cuda.get_rng_state(gpu),
        "python": json.dumps(random.getstate()),  # one string unpickles far faster than 625 numbers
        "numpy": json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist),
    }
    return entries, serialized("the generators", generators)


def merge(packed: Sequence[Packed]) -> dict[str, Any]:
    """Joins the results of `pack` on all ranks into the entries that the checkpoint stores."""

    def values(parts: list[bytes]) -> list[Any]:
        return [_parsed(part) for part in (parts if len(set(parts)) > 1 else parts[:1])]

    kinds = [{key: entries[key][0] for key in sorted(entries)} for entries, _ in packed]
    if any(each != kinds[0] for each in kinds):
        spelled = [[f"{key}: {kind}" if kind else key for key, kind in each.items()] for each in kinds]
        raise ValueError(f"save: ranks disagree on the entries of extra: {by_rank(spelled)}")
    return {
        "ranks": len(packed),
        "extra": {
            key: {"kind": kind, "values": values([entries[key][1] for entries, _ in packed])}
            for key, kind in kinds[0].items()
        },
        "generators": values([generators for _, generators in packed]),
    }


def _equal(first: Any, second: Any) -> bool:
    """Compares two loaded values. Their bytes may differ although they are equal."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and equal_blocks(first, second)
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first == second or (first != first and second != second)


def _state_of(target: Any) -> Any:
    return target.get_state() if isinstance(target, torch.Generator) else target.state_dict()


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, torch.Generator):
        target.set_state(state)
    else:
        target.load_state_dict(state)


class Restorer:
    """Restores `extra` and the default generators. Making one checks that `saved` fits, and changes nothing. `saved`
    has the entries from `merge`, which a checkpoint of format 1 lacks."""

    def __init__(self, op: str, saved: Mapping[str, Any], extra: MutableMapping[str, Any], generators: bool) -> None:
        if not isinstance(extra, MutableMapping):
            raise TypeError(f"load: expected extra to be a dict, got {type(extra).__name__}")
        job = Hosts.of_job()
        entries, same_ranks = saved.get("extra", {}), saved.get("ranks") == job.size
        if missing := [key for key in extra if key not in entries]:
            raise ValueError(f"{op} was saved without {missing} in extra, which has {list(entries)}")

        def own(values: Sequence[Any]) -> Any:
            return values[job.rank if same_ranks and len(values) > 1 else 0]

        why = f"was saved on {saved['ranks']} ranks, and is loaded on {job.size}" if "ranks" in saved else None
        for key, target in extra.items():
            ours, theirs, values = _kind(target), entries[key]["kind"], entries[key]["values"]
            if ours != theirs and ((ours and theirs) or isinstance(target, torch.Generator)):
                raise ValueError(f"{op} has the state of {theirs or 'no object'} in extra[{key!r}], expected {ours}")
            if not same_ranks and not all(_equal(values[0], value) for value in values[1:]):
                raise ValueError(
                    f"{op} {why}. Expected one value for extra[{key!r}], got different ones from the ranks that saved "
                    "it. Leave that key out of extra, or load on as many ranks."
                )
        self.op, self.extra = op, extra
        self.before: dict[str, Any] = {}
        self.values = {key: own(entries[key]["values"]) for key in extra}
        self.generators = own(saved["generators"]) if generators and same_ranks else None
        if generators and not same_ranks:
            text = f"{op} {why or 'is of format 1'}. Not restored: the default generators. Random numbers will differ."
            warnings.warn(text, stacklevel=1)

    def restore_objects(self) -> None:
        """Only an object's own `load_state_dict` can tell whether a state fits it. So the objects are restored before
        all else, and `undo` puts them back if one of them raises, on any rank."""
        for key, target in self.extra.items():
            if _kind(target):
                before = _state_of(target)
                if any(tensor.is_meta for tensor in _compat.tensors_in(before)):
                    raise ValueError(f"load: expected extra[{key!r}] to have storage, got tensors on the meta device")
                self.before[key] = copy.deepcopy(before)
                try:
                    _set_state(target, self.values[key])
                except Exception as error:
                    raise ValueError(f"{self.op} has a state that does not fit extra[{key!r}]: {error}") from error

    def undo(self) -> None:
        for key, state in reversed(self.before.items()):
            with contextlib.suppress(Exception):  # the first error is the one to report, and other ranks are waiting
                _set_state(self.extra[key], state)

    def restore_rest(self, state: Iterable[Any]) -> None:
        """Restores the plain values and the generators, once the model has been loaded."""
        for key, value in self.values.items():
            if not _kind(target := self.extra[key]):
                self.extra[key] = value
            elif isinstance(target, torch.optim.Optimizer | torch.Generator):
                # These are restored a second time. An optimizer's parameters may have been on the meta device the
                # first time, and another object's `state_dict` may have drawn from a generator since.
                _set_state(target, value)
        if self.generators is None:
            return
        torch.set_rng_state(self.generators["cpu"])
        version, words, spare = json.loads(self.generators["python"])
        random.setstate((version, tuple(words), spare))
        np.random.set_state(json.loads(self.generators["numpy"]))
        gpu, on_gpu = _gpu(state), self.generators["cuda"]
        if gpu and on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, gpu)
        elif gpu or on_gpu is not None:
            warnings.warn(f"{self.op} was saved on another kind of device. Random numbers will differ.", stacklevel=1)
