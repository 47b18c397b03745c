"""What a run needs besides its model and optimizer to continue exactly: the user's `extra`, and the default generators.
Each rank's own is stored, or one copy if all are equal."""

from __future__ import annotations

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

Packed = tuple[dict[str, tuple[str | None, bytes]], bytes]  # each entry's kind and state; the generators' states


def serialized(what: str, value: Any) -> bytes:
    """What `load` could not read must not replace what it can."""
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
    """None for a plain value."""
    if isinstance(value, torch.Generator):
        return f"torch.Generator({value.device.type!r})"
    return type(value).__name__ if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") else None


def _gpu(state: Iterable[Any]) -> torch.device | None:
    for value in state:
        if isinstance(value, Tensor) and value.is_cuda:
            return value.device
        if isinstance(value, DTensor) and value.device_mesh.device_type == "cuda":  # offloaded by fully_shard
            return torch.device("cuda", torch.cuda.current_device())
    return None


def pack(extra: Mapping[str, Any], state: Iterable[Any]) -> Packed:
    """This rank's part. `state` has the model's tensors, whose GPU's generator is the one to keep."""
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        got = f"the keys {list(extra)}" if isinstance(extra, Mapping) else type(extra).__name__
        raise TypeError(f"save: expected extra to be a dict with strings for keys, got {got}")
    entries = {}
    for key, value in extra.items():
        if kind := _kind(value):
            value = value.get_state() if isinstance(value, torch.Generator) else value.state_dict()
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
    """All ranks' parts, as they are stored."""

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


class Restorer:
    """Making one checks and warns, and changes nothing. `saved` is from `merge`, or is empty in format 1."""

    def __init__(self, op: str, saved: Mapping[str, Any], extra: MutableMapping[str, Any], generators: bool) -> None:
        if not isinstance(extra, MutableMapping):
            raise TypeError(f"load: expected extra to be a dict, got {type(extra).__name__}")
        job = Hosts.of_job()
        entries, same_ranks = saved.get("extra", {}), saved.get("ranks") == job.size
        if missing := [key for key in extra if key not in entries]:
            raise ValueError(f"{op} was saved without {missing} in extra, which has {list(entries)}")

        def own(values: Sequence[Any]) -> Any:
            return values[job.rank if same_ranks and len(values) > 1 else 0]

        self.op, self.extra, self.values = op, extra, dict[str, Any]()
        skipped, differing = ["the default generators"] if generators and not same_ranks else [], []
        for key, target in extra.items():
            ours, theirs, is_generator = _kind(target), entries[key]["kind"], isinstance(target, torch.Generator)
            if ours != theirs and ((ours and theirs) or is_generator):
                raise ValueError(f"{op} has the state of {theirs or 'no object'} in extra[{key!r}], expected {ours}")
            if is_generator and not same_ranks:
                skipped.append(f"extra[{key!r}]")
                continue
            self.values[key] = own(entries[key]["values"])
            if not same_ranks and len(entries[key]["values"]) > 1:
                differing.append(key)
        self.generators = own(saved["generators"]) if generators and same_ranks else None

        why = f"was saved on {saved['ranks']} ranks, and is loaded on {job.size}" if "ranks" in saved else None
        if skipped:
            _warn(f"{op} {why or 'is of format 1'}. Not restored: {', '.join(skipped)}. Random numbers will differ.")
        if differing:
            _warn(f"{op} {why}. The ranks had different values for {differing} in extra, and all get rank 0's.")

    def restore(self, state: Iterable[Any]) -> None:
        for key, value in self.values.items():
            if isinstance(target := self.extra[key], torch.Generator):
                target.set_state(value)
            elif _kind(target):
                target.load_state_dict(value)
            else:
                self.extra[key] = value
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
            _warn(f"{self.op} was saved on another kind of device. Random numbers will differ.")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
