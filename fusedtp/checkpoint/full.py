"""A model's state as whole tensors, and what every way of loading shares."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.comparisons import settle_all
from fusedtp.hf import compat as hf

Read = Callable[[str, tuple[slice, ...]], Tensor]  # a block of the whole tensor under a key


def own_state(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors, under the keys that they have without torch.compile's wrapper."""
    return {key.replace(_compat.COMPILED_PREFIX, ""): value for key, value in model.state_dict(keep_vars=True).items()}


def keys_by_tensor(state: Mapping[str, Any]) -> dict[Tensor, list[str]]:
    """Tied tensors have several keys."""
    keys: dict[Tensor, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            keys.setdefault(value, []).append(key)
    return keys


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Plain CPU tensors under every dense key, on every rank. All ranks call it. Tied keys share one tensor."""
    settle_all()
    state = own_state(model)
    for tensor, keys in keys_by_tensor(state).items():
        whole = tensor.detach()
        whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
        state.update(dict.fromkeys(keys, whole.to("cpu", copy=True).contiguous()))
    return state


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def check_fit(
    op: str, state: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], spare: Collection[str] = ()
) -> None:
    """Raises unless `shapes` describes the model's tensors. One key of a tied tensor is enough."""
    tensors = keys_by_tensor(state)
    problems = {
        "lacks": [keys[0] for keys in tensors.values() if not any(key in shapes for key in keys)],
        "has keys that the model lacks:": [key for key in shapes if key not in state and key not in spare],
        "has other shapes:": [
            f"{key} is {list(shapes[key])}, expected {list(tensor.shape)}"
            for tensor, keys in tensors.items()
            for key in keys
            if key in shapes and tuple(shapes[key]) != tensor.shape
        ],
    }
    if found := [f"It {problem} {_some(keys)}." for problem, keys in problems.items() if keys]:
        raise ValueError(f"{op} does not fit the model. {' '.join(found)}")


def with_storage(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty tensor like this one, on its mesh's device, or on `device` if it is a plain one."""
    return torch.empty_like(
        tensor.detach(), device=tensor.device_mesh.device_type if isinstance(tensor, DTensor) else device
    )


def materialize(op: str, model: nn.Module, state: Mapping[str, Any]) -> None:
    """Gives meta tensors storage, in place, so that ties and optimizers keep pointing at them."""
    tensors = keys_by_tensor(state)
    meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
    device = torch.device(meshes[0].device_type if meshes else "cpu")

    # No file holds a buffer that is not persistent, such as rotary frequencies. Transformers can work them out.
    initialize = hf.initializer_of(model)
    for path, module in model.named_modules():
        lost = {name: b for name, b in module.named_buffers(recurse=False) if b.is_meta and b not in tensors}
        harmless = lost and all(p.is_meta for p in module.parameters())
        if harmless and initialize and all(buffer.is_floating_point() for buffer in lost.values()):
            for name, buffer in lost.items():
                setattr(module, name, with_storage(buffer, device).fill_(float("nan")))
            initialize(module)
        for name, buffer in lost.items():
            if getattr(module, name).is_meta or getattr(module, name).isnan().any():
                setattr(module, name, buffer)
                raise ValueError(
                    f"{op}: the buffer {path}.{name} is on the meta device and is never saved. Fill it first."
                )

    for tensor in tensors:
        if tensor.is_meta:
            stored = with_storage(tensor, device)
            torch.utils.swap_tensors(
                tensor, nn.Parameter(stored, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else stored
            )


def own_block(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """This rank's block, and its place in the whole tensor."""
    block, offsets = tensor, (0,) * tensor.dim()
    if isinstance(tensor, DTensor):
        block, offsets = tensor.to_local(), tuple(_compat.offsets_of(tensor))
    return block, tuple(slice(at, at + size) for at, size in zip(offsets, block.shape, strict=True))


def equal_blocks(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal in the narrower of their dtypes. NaN equals NaN."""
    dtype = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    first, second = first.to("cpu", dtype), second.to("cpu", dtype)
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


@torch.no_grad()
def fill(
    op: str, model: nn.Module, shapes: Mapping[str, Sequence[int]], read: Read, spare: Collection[str] = ()
) -> None:
    """Each rank reads its own blocks, and nothing travels."""
    state = own_state(model)
    check_fit(op, state, shapes, spare)
    materialize(op, model, state)
    for tensor, keys in keys_by_tensor(state).items():
        block, place = own_block(tensor)
        if block.numel():
            block.copy_(read(next(key for key in keys if key in shapes), place))


def restore_extras(model: nn.Module, extras: Mapping[str, Any]) -> None:
    """The entries of a state dict that are no tensors."""
    for key, value in extras.items():
        model.get_submodule(key.rpartition(".")[0]).set_extra_state(value)


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Loads a dense model's state dict, which every rank passes. The model may be on the meta device."""
    op = "load_full_state_dict: the state"
    if not isinstance(state, Mapping) or any(isinstance(value, DTensor) for value in state.values()):
        raise TypeError("load_full_state_dict: expected a mapping of plain whole tensors, as full_state_dict() gives")
    own = own_state(model)
    for first, *others in ([key for key in keys if key in state] or [""] for keys in keys_by_tensor(own).values()):
        if any(state[key] is not state[first] and not torch.equal(state[key], state[first]) for key in others):
            raise ValueError(f"{op} has different values for {[first, *others]}, which the model ties")
    shapes = {key: value.shape for key, value in state.items() if isinstance(value, Tensor)}
    fill(op, model, shapes, lambda key, block: state[key][block])
    restore_extras(
        model, {key: state[key] for key, value in own.items() if not isinstance(value, Tensor) and key in state}
    )
