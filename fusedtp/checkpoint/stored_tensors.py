"""Tensors whose values stay in a memory-mapped file until they are needed, so that a rank reads only its own block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat

aten = torch.ops.aten
_COMPARED_AT_ONCE = 1 << 20  # elements

# Fills a tensor of any dtype with the block of its shape that starts at these offsets.
Reader = Callable[[Tensor, list[int]], object]


class StoredTensor(Tensor):
    """Acts as a CPU tensor that cannot be changed, and takes no memory.

    Casting, slicing, transposing and joining give another StoredTensor, and `block.copy_(stored)` reads straight into
    `block`. Any other operator reads its operands whole, and returns a plain tensor."""

    read: Reader
    __torch_function__ = _compat.no_torch_function

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Reader) -> StoredTensor:
        tensor = _compat.without_storage(cls, shape, dtype=dtype, device="cpu")
        tensor.read = read
        return tensor

    @staticmethod
    def of(mapped: Tensor) -> StoredTensor:
        """`mapped` is a plain tensor whose memory is a file's."""
        return StoredTensor(mapped.shape, mapped.dtype, lambda out, at: out.copy_(block_of(mapped, at, out.shape)))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """A vector may get plain values, which then stay in memory. Transformers pads a tied head's bias that way."""
        if not isinstance(value, StoredTensor):
            if value.dim() > 1:
                raise ChangesStoredTensor("a weight was replaced before it had been read from its file")
            value = StoredTensor.of(value)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.read = value.read

    def whole(self) -> Tensor:
        self.read(out := torch.empty(self.shape, dtype=self.dtype, device="cpu"), [0] * self.dim())
        return out

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, StoredTensor) for tensor in _compat.written_arguments(op, args, kwargs)):
            raise ChangesStoredTensor(f"{op} changed a weight before it had been read from its file")
        if op in _RULES and (result := _RULES[op](*args, **kwargs)) is not None:
            return result
        args, kwargs = _compat.map_tensors(_plain, (args, kwargs))
        return op(*args, **kwargs)


class ChangesStoredTensor(Exception):
    """Some code tried to write to a `StoredTensor`."""


def block_of(whole: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
    return whole[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))]


def _plain(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, StoredTensor) else tensor


def _replaced(values: Sequence[int], dim: int, *new: int) -> list[int]:
    return [*values[:dim], *new, *values[dim + 1 :]]


# The rules. Each takes an operator's arguments, and returns None if it cannot serve them.


def _same(tensor: StoredTensor, **options: Any) -> Tensor:
    return StoredTensor(tensor.shape, tensor.dtype, tensor.read)


def _cast(tensor: StoredTensor, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
    if device is not None and device.type != "cpu":
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device) if device.type == "meta" else None
    dtype, read = dtype or tensor.dtype, tensor.read

    def rounded(out: Tensor, starts: list[int]) -> None:
        if out.dtype == dtype:
            read(out, starts)
        else:  # the values must be rounded to `dtype` on their way
            read(block := torch.empty(out.shape, dtype=dtype, device="cpu"), starts)
            out.copy_(block)

    return StoredTensor(tensor.shape, dtype, rounded)


def _slice(tensor: StoredTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor | None:
    dim, read = dim % tensor.dim(), tensor.read
    kept = range(tensor.shape[dim])[start:end]

    def shifted(out: Tensor, starts: list[int]) -> None:
        read(out, _replaced(starts, dim, starts[dim] + kept.start))

    return StoredTensor(_replaced(tensor.shape, dim, len(kept)), tensor.dtype, shifted) if step == 1 else None


def _split(tensor: StoredTensor, sizes: int | list[int], dim: int = 0) -> list[Tensor | None]:
    parts, start = [], 0
    for piece in torch.empty(tensor.shape, device="meta").split(sizes, dim):
        parts.append(_slice(tensor, dim, start, start := start + piece.shape[dim]))
    return parts


def _transpose(tensor: StoredTensor, first: int = 0, second: int = -1) -> Tensor:
    def swapped(values: Sequence[int]) -> list[int]:
        values = list(values)
        values[first], values[second] = values[second], values[first]
        return values

    read = tensor.read
    return StoredTensor(
        swapped(tensor.shape), tensor.dtype, lambda out, at: read(out.transpose(first, second), swapped(at))
    )


def _unsqueeze(tensor: StoredTensor, dim: int) -> Tensor:
    dim, read = dim % (tensor.dim() + 1), tensor.read
    shape = [*tensor.shape[:dim], 1, *tensor.shape[dim:]]
    return StoredTensor(shape, tensor.dtype, lambda out, starts: read(out.squeeze(dim), _replaced(starts, dim)))


def _cat(parts: list[Tensor], dim: int = 0) -> Tensor | None:
    if not all(isinstance(part, StoredTensor) for part in parts):
        return None
    like = torch.cat([torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts], dim)
    dim, readers = dim % like.dim(), [(part.shape[dim], part.read) for part in parts]  # type: ignore[attr-defined]

    def joined(out: Tensor, starts: list[int]) -> None:
        at = -starts[dim]  # where the next part begins, counted from the start of `out`
        for size, read in readers:
            first, end = max(at, 0), min(at + size, out.shape[dim])
            if first < end:
                read(out.narrow(dim, first, end - first), _replaced(starts, dim, first - at))
            at += size

    return StoredTensor(like.shape, like.dtype, joined)


def _copy(out: Tensor, tensor: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not isinstance(tensor, StoredTensor) or out.shape != tensor.shape:
        return None
    if out.numel():
        tensor.read(out, [0] * out.dim())
    return out


def _equal(first: Tensor, second: Tensor) -> bool | None:
    """Compares some rows at a time. Transformers compares the two tables that a config ties."""
    if first.shape != second.shape or not first.dim():
        return None
    rows = max(1, _COMPARED_AT_ONCE * len(first) // max(1, first.numel()))
    return all(torch.equal(_plain(a), _plain(b)) for a, b in zip(first.split(rows), second.split(rows), strict=True))


_RULES: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _same,
    aten.detach.default: _same,
    aten.clone.default: _same,
    _compat.cast_operator: _cast,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.unsqueeze.default: _unsqueeze,
    aten.cat.default: _cat,
    aten.stack.default: lambda parts, dim=0: _cat([part.unsqueeze(dim) for part in parts], dim),
    aten.copy_.default: _copy,
    aten.equal.default: _equal,
}
