"""Stores the moments of torchao's 8-bit and 4-bit optimizers.

Each rank quantizes its own block of a moment, or keeps it in floats if its size does not suit. The blocks therefore do
not join into one tensor, and each is stored as it is, under a key that says where it lies. A rank with the same block
gets the same bits back. Any other rank dequantizes the blocks that overlap its own, and quantizes its part again.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat
from fusedtp.checkpoint.model_state import own_block

PREFIX = "quantized/"  # a key goes on with the parameter's name, the moment's, the block's bounds, and the part's name
_FLOATS = "values"  # the only part of a block that is not quantized

Bounds = tuple[tuple[int, int], ...]  # a block's start and stop in each dimension
Parts = dict[str, Tensor]


def _bounds(parameter: Tensor) -> Bounds:
    index = own_block(parameter)[1]
    return tuple((each.start, each.stop) for each in index) if parameter.dim() else ()


def _parts(block: Any) -> Parts:
    names = block.__tensor_flatten__()[0] if hasattr(block, "__tensor_flatten__") else ()
    return {name: getattr(block, name) for name in names} or {_FLOATS: block}


def _key(name: str, field: str, bounds: Bounds, part: str) -> str:
    return f"{PREFIX}{name}/{field}/{json.dumps(bounds)}/{part}"


def flatten(name: str, field: str, parameter: Tensor, moment: Tensor) -> Parts:
    """Returns the tensors that hold this rank's block of a moment, by their keys."""
    parts = _parts(_compat.unwrap([moment])[0][0])
    return {_key(name, field, _bounds(parameter), part): each for part, each in parts.items() if each.numel()}


@dataclasses.dataclass
class StoredMoment:
    """`blocks` has the stored blocks that overlap this rank's, with their parts on the meta device."""

    name: str
    field: str
    parameter: Tensor
    blocks: dict[Bounds, Parts] = dataclasses.field(default_factory=dict)

    def templates(self) -> Parts:
        return {key: each for bounds, parts in self.blocks.items() for key, each in self._keyed(bounds, parts).items()}

    def _keyed(self, bounds: Bounds, parts: Parts) -> Parts:
        return {_key(self.name, self.field, bounds, part): each for part, each in parts.items()}

    def load(self, optimizer: Any, read: Callable[[Parts], None]) -> Tensor:
        signed, own = self.field == "exp_avg", _bounds(self.parameter)
        moment = _compat.new_moment(optimizer, self.parameter, signed)
        block = _compat.unwrap([moment])[0][0]
        if own in self.blocks and _kinds(self.blocks[own]) == _kinds(_parts(block)):
            read(self._keyed(own, _parts(block)))
            return moment
        values = torch.empty(block.shape, dtype=torch.promote_types(block.dtype, torch.float32), device=block.device)
        for bounds, parts in self.blocks.items():
            stored = parts.get(_FLOATS, torch.empty([stop - start for start, stop in bounds], device="meta"))
            stored = torch.empty_like(stored, device=block.device)
            if _FLOATS not in parts:
                stored = _compat.quantized_like(optimizer, stored, signed, stored.numel() // parts["scale"].numel())
            read(self._keyed(bounds, _parts(stored)))
            values[_within(own, bounds)] = (stored if _FLOATS in parts else stored.dequantize())[_within(bounds, own)]
        block.copy_(values)
        return moment


def _kinds(parts: Parts) -> dict[str, Any]:
    return {name: (each.shape, each.dtype) for name, each in parts.items()}


def _within(block: Bounds, other: Bounds) -> tuple[slice, ...]:
    """Returns the index that selects, from `block`, what it has in common with `other`."""
    return tuple(slice(max(a, c) - a, min(b, d) - a) for (a, b), (c, d) in zip(block, other, strict=True))


def stored_moments(op: str, items: Mapping[str, Any], state: Mapping[str, Any]) -> list[StoredMoment]:
    """Finds the moments among torch's metadata of the stored tensors, and checks that they cover this rank's blocks."""
    found: dict[tuple[str, str], StoredMoment] = {}
    for key in [key for key in items if key.startswith(PREFIX)]:
        name, field, text, part = key.removeprefix(PREFIX).rsplit("/", 3)
        moment, bounds = StoredMoment(name, field, state[name]), tuple(map(tuple, json.loads(text)))
        moment = found.setdefault((name, field), moment)
        if all(each.start < each.stop for each in _within(_bounds(moment.parameter), bounds)):
            like = torch.empty(items[key].size, dtype=items[key].properties.dtype, device="meta")
            moment.blocks.setdefault(bounds, {})[part] = like
    for moment in found.values():
        own = torch.empty(own_block(moment.parameter)[0].shape, device="meta")
        if sum(own[_within(_bounds(moment.parameter), bounds)].numel() for bounds in moment.blocks) != own.numel():
            raise ValueError(f"{op} is damaged: its blocks of {moment.name}'s {moment.field} do not cover it once")
    return list(found.values())
