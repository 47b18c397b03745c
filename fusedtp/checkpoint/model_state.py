"""Moves values between a model's shards and whole tensors. A rank's block is its shard of a DTensor, or all of a plain
tensor. `state` is always a result of `own_state`, or a part of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.buckets import fsdp_unit


def own_state(model: nn.Module) -> dict[str, Any]:
    """Returns the state dict with the model's own tensor objects, and without torch.compile's prefix in the keys."""
    return {key.replace(_compat.COMPILED_PREFIX, ""): value for key, value in model.state_dict(keep_vars=True).items()}


def reshard(model: nn.Module) -> None:
    """Makes `fully_shard` show its shards as the parameters. After a forward pass with no backward, its outermost unit
    still shows all-gathered copies."""
    for module in model.modules():
        if isinstance(module, fsdp_unit()):
            module.reshard()


def keys_by_tensor(state: Mapping[str, Any]) -> dict[Tensor, list[str]]:
    """Lists the keys of each tensor. A tied tensor has several."""
    keys: dict[Tensor, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            keys.setdefault(value, []).append(key)
    return keys


def gathered(tensor: Tensor, device: str | None = None) -> Tensor:
    """All-gathers a DTensor, or copies a plain tensor. The result shares no memory with `tensor`."""
    whole = tensor.detach()
    if isinstance(whole, DTensor):
        whole = torch.empty(whole.shape, dtype=whole.dtype, device="meta") if whole.is_meta else whole.full_tensor()
    return whole.to(device or whole.device, copy=True).contiguous()


@torch.no_grad()
def own_block(tensor: Tensor) -> tuple[Tensor, Any]:
    """Returns this rank's block, and the index that selects the block from the whole tensor."""
    block, offsets = tensor, (0,) * tensor.dim()
    if isinstance(tensor, DTensor):
        block, offsets = tensor.to_local(), tuple(_compat.offsets_of(tensor))
    return block, tuple(slice(at, at + size) for at, size in zip(offsets, block.shape, strict=True)) or ...


@torch.no_grad()
def keep_block(tensor: Tensor, whole: Tensor, bump_version: bool = False) -> None:
    """Overwrites this rank's block with its part of `whole`. Autograd notices the change only with `bump_version`."""
    block, index = own_block(tensor)
    if block.numel() and not block.is_meta:
        (block if bump_version else block.data).copy_(whole[index])


def equal_blocks(first: Tensor, second: Tensor) -> bool:
    """Compares two tensors in the narrower of their dtypes. NaN equals NaN."""
    dtype = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    first, second = first.to("cpu", dtype), second.to("cpu", dtype)
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def check_has_values(op: str, state: Mapping[str, Any]) -> None:
    if unfilled := [key for key, value in state.items() if isinstance(value, Tensor) and value.is_meta]:
        raise ValueError(f"{op}: expected a model with values, got {unfilled[0]} on the meta device")


def first_five(keys: Sequence[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def match_keys(op: str, state: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[Tensor, list[str]]:
    """Returns the stored keys of each of the model's tensors. `shapes` has all stored keys. Raises unless they fit the
    model, for which one key of a tied tensor is enough."""
    tensors = keys_by_tensor(state)
    stored = {tensor: [key for key in keys if key in shapes] for tensor, keys in tensors.items()}
    problems = {
        "lacks": [keys[0] for tensor, keys in tensors.items() if not stored[tensor]],
        "has keys that the model lacks:": [key for key in shapes if key not in state],
        "has other shapes:": [
            f"{key} is {list(shapes[key])}, expected {list(tensor.shape)}"
            for tensor, keys in stored.items()
            for key in keys
            if tuple(shapes[key]) != tensor.shape
        ],
    }
    if found := [f"It {problem} {first_five(keys)}." for problem, keys in problems.items() if keys]:
        raise ValueError(f"{op} does not fit the model. {' '.join(found)}")
    return stored


def device_type_of(state: Mapping[str, Any]) -> str:
    """Returns the device type of the model's mesh, or "cpu" if the model has no DTensor."""
    return next((value.device_mesh.device_type for value in state.values() if isinstance(value, DTensor)), "cpu")


def with_storage(tensor: Tensor, device: str) -> Tensor:
    """Allocates an empty tensor like `tensor`: a plain one on `device`, and a DTensor on its mesh's device."""
    device = tensor.device_mesh.device_type if isinstance(tensor, DTensor) else device
    return torch.empty_like(tensor.detach(), device=device)


def materialize(state: Mapping[str, Any]) -> None:
    """Gives the tensors on the meta device storage. They stay the same objects, so ties and optimizers still hold."""
    device = device_type_of(state)
    for tensor in keys_by_tensor(state):
        if tensor.is_meta:
            stored = with_storage(tensor, device)
            stored = nn.Parameter(stored, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else stored
            torch.utils.swap_tensors(tensor, stored)


def fill(state: Mapping[str, Any], wholes: Mapping[str, Tensor]) -> None:
    """Copies each rank's blocks from `wholes`, which have passed `match_keys`. The ranks do not communicate."""
    materialize(state)
    for tensor, keys in keys_by_tensor(state).items():
        keep_block(tensor, next(wholes[key] for key in keys if key in wholes), bump_version=True)


def set_extra_states(model: nn.Module, entries: Mapping[str, Any]) -> None:
    """Hands the entries of a state dict that are not tensors to the modules whose `get_extra_state` made them."""
    for key, value in entries.items():
        model.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
