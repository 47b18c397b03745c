"""save and load, on torch.distributed.checkpoint. Tensors are stored under their dense names and shapes, so any
grid, or none, can read them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fusedtp._core.headers import agree
from fusedtp.checkpoint import _folder, _safetensors
from fusedtp.checkpoint.full import check_fit, keys_by_tensor, materialize, own_state, restore_extras

T = TypeVar("T")
EXTRAS = "extras.pt"  # all that is not a tensor


def _dcp() -> Any:
    import torch.distributed.checkpoint  # takes a second, which `import fusedtp` should not pay

    return torch.distributed.checkpoint


def _on_first_rank(action: Callable[[], T]) -> T:
    """Every rank gets the result, or the error."""
    if not dist.is_initialized():
        return action()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [action()]
        except Exception as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, 0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _group_names(op: str, optimizer: Optimizer, state: Mapping[str, Any]) -> list[list[str]]:
    keys = keys_by_tensor(state)
    if any(parameter not in keys for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError(f"{op}: the optimizer holds parameters that the model does not. Make it after parallelize().")
    return [[keys[parameter][0] for parameter in group["params"]] for group in optimizer.param_groups]


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Writes a checkpoint to a folder that all ranks see, replacing the one in it. Every rank of the job calls it."""
    state = own_state(model)
    tensors = {f"model/{key}": value.detach() for key, value in state.items() if isinstance(value, Tensor)}
    extras: dict[str, Any] = {
        "ties": [keys for keys in keys_by_tensor(state).values() if len(keys) > 1],
        "optimizer": None,
    }
    extras["model"] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}

    def describe() -> tuple[dict[str, Any], list[int]]:
        if unfilled := [key for key, tensor in tensors.items() if tensor.is_meta]:
            raise ValueError(f"save: expected a model with values, got {unfilled[0]} on the meta device")
        if optimizer is not None:
            extras["optimizer"] = _flatten_optimizer(optimizer, state, tensors)
        return {"the path": os.fspath(path)[-400:], "whether there is an optimizer": optimizer is not None}, []

    if dist.is_initialized():
        world: Any = dist.group.WORLD
        agree(world, "save", describe)
    else:
        describe()
    data = _on_first_rank(lambda: _folder.begin(Path(path)))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is one process
        _dcp().save(tensors, checkpoint_id=data)

    def finish() -> None:
        torch.save(extras, data / EXTRAS)
        torch.load(data / EXTRAS, weights_only=True)  # what load() could not read must not replace what it can
        _folder.commit(data)

    _on_first_rank(finish)


def _flatten_optimizer(optimizer: Optimizer, state: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Adds its tensors to `tensors`, and returns the rest."""
    groups = [
        {**group, "params": names}
        for group, names in zip(optimizer.param_groups, _group_names("save", optimizer, state), strict=True)
    ]
    others: dict[str, dict[str, Any]] = {}
    for name in (name for group in groups for name in group["params"]):
        for key, value in optimizer.state.get(state[name], {}).items():
            if isinstance(value, Tensor):
                tensors[f"optimizer/{name}/{key}"] = value
            else:
                others.setdefault(name, {})[key] = value
    return {"class": type(optimizer).__name__, "groups": groups, "state": others}


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Reads a checkpoint from `save`, made on any grid, or a Hugging Face folder of safetensors.

    The model may be parallelized or dense, and may be on the meta device. Each rank reads its own blocks, and
    nothing travels. A checkpoint that does not fit raises before anything is changed.
    """
    path = Path(path)
    if not (path / _folder.MANIFEST).exists() and (files := _safetensors.files_in(path)):
        if optimizer is not None:
            raise ValueError(f"load: expected optimizer=None for {path}: safetensors hold no optimizer state")
        return _safetensors.load(files, model)

    data, op, state = _folder.current(path), f"load: {path}", own_state(model)
    extras = torch.load(data / EXTRAS, map_location="cpu", weights_only=True)
    stored = _dcp().FileSystemReader(data).read_metadata().state_dict_metadata
    check_fit(
        op, state, {key.removeprefix("model/"): item.size for key, item in stored.items() if key.startswith("model/")}
    )
    wanted = {}
    for tensor, keys in keys_by_tensor(state).items():
        present = [key for key in keys if f"model/{key}" in stored]
        if len(present) > 1 and not any(set(present) <= set(tie) for tie in extras["ties"]):
            raise ValueError(f"{op} has separate values for {present}, which the model ties")
        wanted[f"model/{present[0]}"] = tensor
    if optimizer is not None:
        _check_optimizer(op, optimizer, state, extras["optimizer"])

    materialize(op, model, state)
    tensors = {key: tensor.detach() for key, tensor in wanted.items()}
    moments = (
        {}
        if optimizer is None
        else {key: _buffer(key, item, state) for key, item in stored.items() if key.startswith("optimizer/")}
    )
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            _dcp().load(tensors | moments, checkpoint_id=data, no_dist=True)
    except _dcp().CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise ValueError(f"{op} is damaged, and the model may be partly loaded: {cause}") from cause
    restore_extras(model, extras["model"])
    if optimizer is not None:
        _restore_optimizer(optimizer, state, extras["optimizer"], moments)


def _check_optimizer(op: str, optimizer: Optimizer, state: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
    if saved is None:
        raise ValueError(f"{op} was saved without an optimizer")
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(f"{op} has the state of {saved['class']}, expected {type(optimizer).__name__}")
    ours, theirs = (
        [set(names) for names in _group_names("load", optimizer, state)],
        [set(group["params"]) for group in saved["groups"]],
    )
    if ours != theirs:
        raise ValueError(
            f"{op} has other parameter groups: sizes {[len(g) for g in theirs]}, expected {[len(g) for g in ours]}"
        )


def _buffer(key: str, item: Any, state: Mapping[str, Any]) -> Tensor:
    name, _, field = key.removeprefix("optimizer/").rpartition("/")
    if field != "step" and item.size == state[name].shape:
        return torch.empty_like(state[name].detach(), dtype=item.properties.dtype)
    if isinstance(state[name], DTensor) and len(item.size):
        raise ValueError(f"load: expected {key} to be a scalar or to have its parameter's shape, got {list(item.size)}")
    return torch.empty(item.size, dtype=item.properties.dtype)


def _restore_optimizer(
    optimizer: Optimizer, state: Mapping[str, Any], saved: Mapping[str, Any], moments: Mapping[str, Tensor]
) -> None:
    """Torch pairs saved state with parameters by position, and takes any hashable ids: here, the names."""
    by_name = {name: dict(values) for name, values in saved["state"].items()}
    for key, tensor in moments.items():
        name, _, field = key.removeprefix("optimizer/").rpartition("/")
        by_name.setdefault(name, {})[field] = tensor
    groups = [
        {**group, "params": names}
        for group, names in zip(saved["groups"], _group_names("load", optimizer, state), strict=True)
    ]
    optimizer.load_state_dict({"state": by_name, "param_groups": groups})
