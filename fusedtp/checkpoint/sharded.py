"""save and load. Tensors are stored under their dense names and shapes, so any grid, or none, can read them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedtp._core.comparisons import settle_all
from fusedtp._core.failures import name_ranks
from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint import _beside, _extra, _folder, _generation, _optimizer, _safetensors
from fusedtp.checkpoint.full import check_fit, keys_by_tensor, materialize, own_state, restore_extras

T = TypeVar("T")
EXTRAS = "extras.pt"  # all but the model's and the optimizer's tensors


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint to a folder that all ranks see, replacing the one in it. Every rank of the job calls it.

    It also holds each rank's default generators, and its `extra`: plain values, `torch.Generator`s, and objects with a
    `state_dict`, such as a scheduler. A save that fails raises on every rank, and leaves the folder as it was.
    """
    from fusedtp.checkpoint import _tensors

    state, job = own_state(model), Hosts.of_job()
    tensors = {f"model/{key}": value.detach() for key, value in state.items() if isinstance(value, Tensor)}
    extras: dict[str, Any] = {
        "ties": [keys for keys in keys_by_tensor(state).values() if len(keys) > 1],
        "optimizer": None,
    }
    extras["model"] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}

    def describe() -> tuple[dict[str, Any], list[int]]:
        settle_all()
        if unfilled := [key for key, tensor in tensors.items() if tensor.is_meta]:
            raise ValueError(f"save: expected a model with values, got {unfilled[0]} on the meta device")
        if optimizer is not None:
            extras["optimizer"] = _optimizer.flatten(optimizer, state, tensors)
        return {"the path": os.fspath(path)[-400:], "whether there is an optimizer": optimizer is not None}, []

    job.agree("save", describe)
    own = job.on_all("save", lambda: _extra.pack({} if extra is None else extra, state.values()))
    packed = job.gather("save", own)
    draft = _folder.Draft(Path(path))  # only the first rank begins it

    def step(action: Callable[[], T]) -> T:
        def named() -> T:
            try:
                return action()
            except OSError as error:
                text = f"save: could not write {os.fspath(path)}: {error.strerror or error}"
                raise (OSError(error.errno, text) if error.errno else OSError(text)) from error

        return job.on_all("save", named, draft.discard)

    def begin() -> str:
        extras["safetensors"] = _beside.stamps(Path(path))
        rest = _extra.serialized("the model's and the optimizer's state", extras | _extra.merge(packed))
        name = draft.begin()
        (draft.data / EXTRAS).write_bytes(rest)
        _generation.write(draft.data, model)
        return name

    data = Path(path, job.broadcast("save", step(lambda: begin() if job.rank == 0 else "")))
    records = _tensors.write(data, tensors, step)
    step(lambda: draft.commit(records) if job.rank == 0 else None)


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: MutableMapping[str, Any] | None = None,
    generators: bool = False,
) -> None:
    """Reads a checkpoint from `save`, made on any grid, or a Hugging Face folder of safetensors.

    The model may be parallelized or dense, and may be on the meta device. Each rank reads its own blocks. A checkpoint
    that is damaged or does not fit raises before anything is changed, on all ranks that hold a part of the model.

    Args:
        path: a folder. If it holds both kinds, this may be its `fusedtp.json`, or its safetensors file or index.
        extra: is filled in place. Its objects are given their saved state, and its plain values are replaced.
        generators: whether to restore each rank's default generators, which takes as many ranks as saved them.
    """
    hosts = Hosts.holding(own_state(model).values())

    def prepare() -> tuple[str, _extra.Restorer | None, Callable[[], None]]:
        named = Path(path).name == _folder.MANIFEST and not Path(path).is_dir()
        folder = Path(path).parent if named else Path(path)
        if not isinstance(generators, bool):
            raise TypeError(f"load: expected generators to be a bool, got {generators!r}. Put your own in extra.")
        if not named and not (folder / _folder.MANIFEST).exists() and (files := _safetensors.files_in(folder)):
            if optimizer is not None:
                raise ValueError(f"load: expected optimizer=None for {folder}: safetensors hold no optimizer state")
            if extra or generators:
                raise ValueError(f"load: expected no extra and no generators for {folder}: safetensors hold neither")
            return "safetensors", None, _safetensors.prepare(files, model, opened)
        stored = _folder.Stored(folder)
        return stored.data.name, *_prepare(stored, model, optimizer, {} if extra is None else extra, generators, named)

    with contextlib.ExitStack() as opened:
        own, restorer, finish = hosts.on_all("load", prepare)
        found = hosts.by_job_rank("load", own)
        if len(names := dict.fromkeys(found.values())) > 1:
            listed = [f"{name} on {name_ranks([at for at in sorted(found) if found[at] == name])}" for name in names]
            raise ValueError(f"load: expected all ranks to find the same checkpoint, got {'; '.join(listed)}")
        if restorer is not None:
            hosts.on_all("load", restorer.restore_objects, restorer.undo)
        hosts.on_all("load", finish, restorer.undo if restorer else None)


def _prepare(
    stored: _folder.Stored,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: MutableMapping[str, Any],
    generators: bool,
    named: bool,
) -> tuple[_extra.Restorer, Callable[[], None]]:
    """Checks all that this rank will read, and changes nothing. Returns the restorer of `extra`, and a function that
    loads the rest. `named` says that the caller chose the checkpoint over any safetensors beside it."""
    from fusedtp.checkpoint import _tensors

    op, state = f"load: {stored.data.parent}", own_state(model)
    stored.check(EXTRAS, {0: "the extra state"})
    try:
        extras = torch.load(stored.data / EXTRAS, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        file = stored.data / EXTRAS
        raise ValueError(f"load: {file} is damaged, or holds more than tensors and plain values") from error
    metadata = _tensors.metadata_of(stored)
    items = metadata.state_dict_metadata
    check_fit(
        op, state, {key.removeprefix("model/"): item.size for key, item in items.items() if key.startswith("model/")}
    )
    weights, templates = {}, {}
    for tensor, keys in keys_by_tensor(state).items():
        present = [key for key in keys if f"model/{key}" in items]
        if len(present) > 1 and not any(set(present) <= set(tie) for tie in extras["ties"]):
            raise ValueError(f"{op} has separate values for {present}, which the model ties")
        weights[f"model/{present[0]}"] = tensor
    if optimizer is not None:
        _optimizer.check(op, optimizer, state, extras["optimizer"])
        templates = {key: _optimizer.template(key, items[key], state) for key in items if key.startswith("optimizer/")}
    restorer = _extra.Restorer(op, extras, extra, generators)
    _tensors.check(stored, metadata, weights | templates)
    stored.check_whole(_generation.FILE, "the settings for generate")
    set_generation = _generation.prepare(stored.data, model)
    read = functools.partial(_tensors.read, op, stored, metadata)
    if not named:
        _beside.check(stored.data.parent, extras.get("safetensors"), model, weights, read)

    def finish() -> None:
        materialize(op, model, state)
        moments = {
            key: torch.empty_like(like.detach(), dtype=items[key].properties.dtype) for key, like in templates.items()
        }
        read({key: tensor.detach() for key, tensor in weights.items()} | moments)
        restore_extras(model, extras["model"])
        if optimizer is not None:
            _optimizer.restore(optimizer, state, extras["optimizer"], moments)
        set_generation()
        restorer.restore_rest(state.values())

    return restorer, finish
