"""The public functions that save and load a model. They join `checkpoint/`, which serves any module, with the parts of
`hf/` that know the files and the buffers of a Transformers model."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fusedtp._core.comparisons import settle_all
from fusedtp.checkpoint import model_state, sharded
from fusedtp.checkpoint.manifest import StoredData
from fusedtp.checkpoint.model_state import keys_by_tensor, own_state
from fusedtp.checkpoint.staging import MANIFEST
from fusedtp.hf.methods import generation_config, loading


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint to a folder that all ranks see, replacing the one in it. Every rank of the job calls it.

    The checkpoint also holds each rank's default random generators and each rank's `extra`: plain values,
    `torch.Generator`s, and objects with a `state_dict`, such as a scheduler. A save that fails raises on every rank,
    and leaves the folder as it was.
    """
    sharded.save(path, own_state(model), optimizer, extra, partial(generation_config.write, model))


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: MutableMapping[str, Any] | None = None,
    generators: bool = False,
) -> None:
    """Reads a checkpoint from `save`, made on any grid, or a Hugging Face folder of safetensors.

    The model may be parallelized or dense, and may be on the meta device. Each rank reads its own shards. A checkpoint
    that is damaged or does not fit raises before anything is changed, on all ranks that hold a part of the model.

    Args:
        path: a folder. To choose between a checkpoint and safetensors in one folder, give the path of its
            `fusedtp.json`, or of its safetensors file or index.
        extra: is filled in place. Its objects are given their saved state, and its plain values are replaced.
        generators: whether to restore each rank's default generators. That needs as many ranks as saved them.
    """
    state = own_state(model)

    def prepare() -> sharded.PreparedLoad:
        if not isinstance(generators, bool):
            raise TypeError(f"load: expected generators to be a bool, got {generators!r}. Put your own in extra.")
        names_manifest = Path(path).name == MANIFEST and not Path(path).is_dir()
        folder = Path(path).parent if names_manifest else Path(path)
        if not names_manifest and not (folder / MANIFEST).exists() and (files := loading.safetensors_at(folder)):
            if optimizer is not None:
                raise ValueError(f"load: expected optimizer=None for {folder}: safetensors hold no optimizer state")
            if extra or generators:
                raise ValueError(f"load: expected no extra and no generators for {folder}: safetensors hold neither")
            tensors = loading.open_checked(files, model, state)
            prepared = sharded.PreparedLoad("safetensors", [partial(model_state.fill, state, tensors)])
            settings = files[0].parent / generation_config.FILE
        else:
            data = StoredData(folder)
            open_export = dict if names_manifest else partial(loading.open_export, folder, model, state)
            prepared = sharded.prepare_load(data, model, state, optimizer, extra, generators, open_export)
            if (settings := data.path / generation_config.FILE).exists():
                data.check(settings.name, {0: "the settings for generate"})
        prepared.steps.insert(0, partial(loading.fill_unsaved_buffers, f"load: {folder}", model, state))
        prepared.steps.append(generation_config.prepare(model, settings))
        return prepared

    sharded.load_together(state, prepare)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns the dense model's state dict, as plain CPU tensors, on every rank. All ranks call it. Tied keys share one
    tensor."""
    settle_all()
    state = own_state(model)
    for tensor, keys in keys_by_tensor(state).items():
        state.update(dict.fromkeys(keys, model_state.gathered(tensor, "cpu")))
    return state


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Loads a dense model's state dict, which every rank passes. The model may be on the meta device."""
    op = "load_full_state_dict: the state"
    if not isinstance(state, Mapping) or any(isinstance(value, DTensor) for value in state.values()):
        raise TypeError("load_full_state_dict: expected a mapping of plain whole tensors, as full_state_dict() gives")
    own = own_state(model)
    wholes = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    for first, *others in model_state.match_keys(op, own, {key: wholes[key].shape for key in wholes}).values():
        if any(wholes[key] is not wholes[first] and not torch.equal(wholes[key], wholes[first]) for key in others):
            raise ValueError(f"{op} has different values for {[first, *others]}, which the model ties")
    loading.fill_unsaved_buffers(op, model, own)
    model_state.fill(own, wholes)
    others = [key for key, value in own.items() if not isinstance(value, Tensor) and key in state]
    model_state.set_extra_states(model, {key: state[key] for key in others})
