"""Stores an optimizer's state under the names of its parameters. `state` is always the state dict of the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fusedtp import _compat
from fusedtp.checkpoint import quantized_state
from fusedtp.checkpoint.model_state import keys_by_tensor


def _group_names(op: str, optimizer: Optimizer, state: Mapping[str, Any]) -> list[list[str]]:
    keys = keys_by_tensor(state)
    if any(parameter not in keys for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError(f"{op}: the optimizer holds parameters that the model does not. Make it after parallelize().")
    return [[keys[parameter][0] for parameter in group["params"]] for group in optimizer.param_groups]


def flatten(optimizer: Optimizer, state: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Adds the optimizer's tensors to `tensors`, and returns the rest of its state."""
    groups = [
        {**group, "params": names}
        for group, names in zip(optimizer.param_groups, _group_names("save", optimizer, state), strict=True)
    ]
    others: dict[str, dict[str, Any]] = {}
    for name in (name for group in groups for name in group["params"]):
        for key, value in optimizer.state.get(state[name], {}).items():
            if key != "step" and _compat.quantizes_moments(optimizer):
                tensors |= quantized_state.flatten(name, key, state[name], value)
            elif isinstance(value, Tensor):
                tensors[f"optimizer/{name}/{key}"] = value
            else:
                others.setdefault(name, {})[key] = value
    return {"class": type(optimizer).__name__, "groups": groups, "state": others}


def check(op: str, optimizer: Optimizer, state: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
    if saved is None:
        raise ValueError(f"{op} was saved without an optimizer")
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(f"{op} has the state of {saved['class']}, expected {type(optimizer).__name__}")
    ours = [set(names) for names in _group_names("load", optimizer, state)]
    theirs = [set(group["params"]) for group in saved["groups"]]
    if ours != theirs:
        raise ValueError(
            f"{op} has other parameter groups: sizes {[len(g) for g in theirs]}, expected {[len(g) for g in ours]}"
        )


def template(key: str, item: Any, state: Mapping[str, Any]) -> Tensor:
    """Returns a tensor with the shape and the sharding that the optimizer's tensor `key` will have once it is loaded.
    `item` is torch's metadata of the stored tensor."""
    name, _, field = key.removeprefix("optimizer/").rpartition("/")
    if field != "step" and item.size == state[name].shape:
        return state[name]
    if isinstance(state[name], DTensor) and len(item.size):
        raise ValueError(f"load: expected {key} to be a scalar or to have its parameter's shape, got {list(item.size)}")
    return torch.empty(item.size, dtype=item.properties.dtype)


def _on_same_device(saved: Any, current: Any) -> Any:
    """Moves a saved setting that is a tensor to the device of the current one. A CUDA graph would treat a learning rate
    on the CPU as a constant."""
    like = next(iter(_compat.tensors_in(current)), None)
    return saved if like is None else _compat.map_tensors(lambda tensor: tensor.to(like.device), saved)


def restore(
    optimizer: Optimizer, state: Mapping[str, Any], saved: Mapping[str, Any], moments: Mapping[str, Tensor]
) -> None:
    """torch matches the ids in each saved group with the optimizer's parameters by position. The names serve as ids."""
    by_name = {name: dict(values) for name, values in saved["state"].items()}
    for key, tensor in moments.items():
        name, _, field = key.removeprefix("optimizer/").rpartition("/")
        by_name.setdefault(name, {})[field] = tensor
    groups = [
        {key: _on_same_device(value, current.get(key)) for key, value in group.items()} | {"params": names}
        for group, current, names in zip(
            saved["groups"], optimizer.param_groups, _group_names("load", optimizer, state), strict=True
        )
    ]
    optimizer.load_state_dict({"state": by_name, "param_groups": groups})
