"""Saves and loads sharded checkpoints. Tensors are stored under their dense names and shapes, so any grid can read
them, and so can the dense model. `state` is the result of `own_state`, or the part of it that is to be stored."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedtp._core.comparisons import settle_all
from fusedtp._core.headers import name_ranks
from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint import extra_state, model_state, optimizer_state, quantized_state
from fusedtp.checkpoint.files import read_pickle
from fusedtp.checkpoint.manifest import NewData, StoredData
from fusedtp.checkpoint.model_state import keys_by_tensor
from fusedtp.checkpoint.staging import MANIFEST

T = TypeVar("T")
EXTRAS = "extras.pt"  # holds everything but the tensors of the model and of the optimizer


def save(
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    optimizer: Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
    add_files: Callable[[Path], None] = lambda data: None,
) -> None:
    """All ranks of the job write a checkpoint together. On rank 0, `add_files` may add files to its data folder."""
    from fusedtp.checkpoint import tensor_files

    job = Hosts.of_job()
    tensors = {f"model/{key}": value.detach() for key, value in state.items() if isinstance(value, Tensor)}
    extras: dict[str, Any] = {
        "ties": [keys for keys in keys_by_tensor(state).values() if len(keys) > 1],
        "optimizer": None,
        "model": {key: value for key, value in state.items() if not isinstance(value, Tensor)},
    }

    def describe() -> tuple[dict[str, Any], list[int]]:
        settle_all()
        model_state.check_has_values("save", state)
        if optimizer is not None:
            extras["optimizer"] = optimizer_state.flatten(optimizer, state, tensors)
        return {"the path": os.fspath(path)[-400:], "whether there is an optimizer": optimizer is not None}, []

    job.agree("save", describe)
    own = job.on_all("save", lambda: extra_state.pack({} if extra is None else extra, state.values()))
    packed = job.gather("save", own)
    data = NewData(Path(path))  # only rank 0 creates its folder, and tells the others the name

    def step(action: Callable[[], T]) -> T:
        def naming_the_path() -> T:
            try:
                return action()
            except OSError as error:
                text = f"save: could not write {os.fspath(path)}: {error.strerror or error}"
                raise (OSError(error.errno, text) if error.errno else OSError(text)) from error

        return job.on_all("save", naming_the_path, data.discard)

    def begin() -> None:
        extras["safetensors"] = _stamps(Path(path))
        rest = extra_state.serialized("the model's and the optimizer's state", extras | extra_state.merge(packed))
        data.begin()
        (data.path / EXTRAS).write_bytes(rest)
        add_files(data.path)

    step(lambda: begin() if job.rank == 0 else None)
    records = tensor_files.write(Path(path, job.broadcast("save", data.path.name)), tensors, step)
    step(lambda: data.finish(records) if job.rank == 0 else None)


@dataclass
class PreparedLoad:
    """A load that has passed this rank's checks, and has changed nothing yet."""

    source: str  # tells checkpoints apart, so that the ranks can check that they all found the same one
    steps: list[Callable[[], None]]  # these change the model, the optimizer and the rest of `extra`
    restorer: extra_state.Restorer = field(default_factory=lambda: extra_state.Restorer("load", {}, {}, False))


def load_together(state: Mapping[str, Any], prepare: Callable[[], PreparedLoad]) -> None:
    """Runs a load on all ranks that hold a part of `state`. Nothing changes until `prepare` has passed on each."""
    hosts = Hosts.holding(state.values())
    load = hosts.on_all("load", prepare)
    found = hosts.by_job_rank("load", load.source)
    if len(names := dict.fromkeys(found.values())) > 1:
        listed = [f"{name} on {name_ranks([at for at in sorted(found) if found[at] == name])}" for name in names]
        raise ValueError(f"load: expected all ranks to find the same checkpoint, got {'; '.join(listed)}")
    for step in (load.restorer.restore_objects, *load.steps):
        hosts.on_all("load", step, load.restorer.undo)


def prepare_load(
    data: StoredData,
    model: nn.Module,
    state: Mapping[str, Any],
    optimizer: Optimizer | None,
    extra: MutableMapping[str, Any] | None = None,
    generators: bool = False,
    open_export: Callable[[], Mapping[str, Tensor]] = dict,
) -> PreparedLoad:
    """Checks all that this rank will read. `open_export` returns the tensors of the safetensors beside the checkpoint,
    under the model's keys. It is called if they may be newer, and their values must then be those of the checkpoint."""
    from fusedtp.checkpoint import tensor_files

    folder = data.path.parent
    op = f"load: {folder}"
    data.check(EXTRAS, {0: "the extra state"})
    extras = read_pickle("load", data.path / EXTRAS)
    metadata = tensor_files.metadata_of(data)
    items: Mapping[str, Any] = metadata.state_dict_metadata
    shapes = {key.removeprefix("model/"): item.size for key, item in items.items() if key.startswith("model/")}
    stored_keys: dict[Tensor, str] = {}
    for tensor, keys in model_state.match_keys(op, state, shapes).items():
        if len(keys) > 1 and not any(set(keys) <= set(tie) for tie in extras["ties"]):
            raise ValueError(f"{op} has separate values for {keys}, which the model ties")
        stored_keys[tensor] = f"model/{keys[0]}"
    templates, quantized = {}, []
    if optimizer is not None:
        optimizer_state.check(op, optimizer, state, extras["optimizer"])
        keys = [key for key in items if key.startswith("optimizer/")]
        templates = {key: optimizer_state.template(key, items[key], state) for key in keys}
        quantized = quantized_state.stored_moments(op, items, state)
    restorer = extra_state.Restorer(op, extras, {} if extra is None else extra, generators)
    blocks = {key: like for moment in quantized for key, like in moment.templates().items()}
    tensor_files.check(data, metadata, {key: tensor for tensor, key in stored_keys.items()} | templates | blocks)
    read = functools.partial(tensor_files.read, op, data, metadata)
    export = open_export() if _export_may_be_newer(folder, extras.get("safetensors")) else {}
    for name, exported in export.items():
        if isinstance(like := state.get(name), Tensor) and not _is_stored(exported, stored_keys[like], like, read):
            raise ValueError(
                f"load: expected one model in {folder}, got a checkpoint and safetensors that may be newer, with "
                f"different values for {name}. Give the path of {MANIFEST} to load the checkpoint, or that of "
                "the safetensors file or its index to load those."
            )

    def finish() -> None:
        model_state.materialize(state)
        moments = {
            key: torch.empty_like(like.detach(), dtype=items[key].properties.dtype) for key, like in templates.items()
        }
        read({key: tensor.detach() for tensor, key in stored_keys.items()} | moments)
        model_state.set_extra_states(model, extras["model"])
        if optimizer is not None:
            optimizer_state.restore(optimizer, state, extras["optimizer"], moments)
            for moment in quantized:
                optimizer.state[moment.parameter][moment.field] = moment.load(optimizer, read)
        restorer.restore_rest(state.values())

    return PreparedLoad(data.path.name, [finish], restorer)


# A folder may hold both a checkpoint and an export. `load` reads the checkpoint, so that must not be the older model.
# A checkpoint records the size and the time of each safetensors file that was there before it. If those have changed
# since, or the folder was copied, `load` compares the values of the export with those of the checkpoint.


def _stamps(folder: Path) -> dict[str, list[int]]:
    files = sorted(filter(Path.is_file, folder.glob("*.safetensors")))
    return {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in files}


def _export_may_be_newer(folder: Path, recorded: Mapping[str, list[int]] | None) -> bool:
    """Whether a safetensors file may be newer than the checkpoint. `recorded` has the `_stamps` from the time of the
    save. It is None for a checkpoint of an earlier release, which leaves only the files' times to go by."""
    if recorded is None:
        return any(time >= (folder / MANIFEST).stat().st_mtime_ns for _, time in _stamps(folder).values())
    return any(recorded.get(name) != stamp for name, stamp in _stamps(folder).items())


def _is_stored(exported: Tensor, key: str, like: Tensor, read: Callable[[dict[str, Tensor]], None]) -> bool:
    """Whether this rank's block of the model's tensor `like` is equal in the export and in the checkpoint, from which
    `read` takes it under `key`. The model does not change."""
    if exported.shape != like.shape:
        return False
    read({key: (saved := model_state.with_storage(like, "cpu"))})
    block, index = model_state.own_block(saved)
    return not block.numel() or model_state.equal_blocks(exported[index], block)
