"""Small summaries of tensors, made on their device, by which ranks can tell whether they hold the same values.

Integers get a hash. Floats get a random projection, which keeps distances: two tensors that differ only by rounding
have fingerprints that are as close as they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedtp._core.checks import FLOATS

_COLUMNS, _ROWS = 8, 4  # a projection reduces a matrix to this many columns and rows
WORDS = _COLUMNS * _ROWS // 2  # a fingerprint's length in int64 words, each of which holds two float32 values
_MOST_ELEMENTS = 1 << 24  # work is done in pieces, so that no temporary tensor has more elements than this
# A tensor of up to this many elements is reduced in one product. A larger one takes two, over its columns and then its
# rows, which keeps the table of random factors small.
_SMALL = 1 << 12
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=64)
def _noise_table(length: int, dtype: torch.dtype, device: torch.device, stream: object) -> Tensor:
    """Pseudo-random factors: odd integers, or floats from -1 to 1. Each is a hash of its index, so all ranks get the
    same factors and no generator advances. Each CUDA `stream` has its own table, and so never waits for another."""
    values = torch.arange(1, length + 1, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        values = (values ^ (values >> 31)) * multiplier
    return ((values >> 40) / (1 << 23)).to(dtype) if dtype.is_floating_point else values | 1


@functools.lru_cache(maxsize=256)
def _noise_view(shape: tuple[int, ...], *kind: Any) -> Tensor:
    count = math.prod(shape)
    return _noise_table(max(1 << count.bit_length(), 1 << 12), *kind)[:count].view(shape)


def _noise(like: Tensor, *shape: int) -> Tensor:
    return _noise_view(shape, like.dtype, like.device, torch.cuda.current_stream(like.device) if like.is_cuda else None)


def _hash(matrices: Tensor) -> Tensor:
    count, rows, columns = matrices.shape
    step = max(_MOST_ELEMENTS // (count * columns), 1)
    blocks = (block.long() for block in (matrices.split(step, 1) if rows > step else [matrices]))
    sums = [(block * _noise(block, columns)).sum(-1) for block in blocks]
    by_row = sums[0] if len(sums) == 1 else torch.cat(sums, 1)
    # The rows' factors are other entries of the table than the columns', so a transposed matrix gets another hash.
    return (by_row * _noise(by_row, columns + rows)[columns:]).sum(-1, True).expand(count, WORDS)


def _projection(matrices: Tensor) -> Tensor:
    count, rows, columns = matrices.shape
    by_row = (matrices @ _noise(matrices, columns, _COLUMNS)).float()
    return (_noise(by_row, _ROWS, rows) @ by_row).reshape(count, -1).view(torch.int64)


def _of_stack(stack: Tensor, exact: bool) -> Tensor:
    """The fingerprints of `stack[0]`, `stack[1]` and so on."""
    count, is_hashed = stack.shape[0], exact or stack.dtype not in FLOATS
    if not stack.numel():
        return stack.new_zeros(count, WORDS, dtype=torch.int64)
    if is_hashed and (stack.is_floating_point() or stack.is_complex()):
        stack = stack.contiguous().view(_INTEGERS[min(stack.itemsize, 8)])
    if (size := stack.numel() // count) > _SMALL:
        matrices = stack.reshape(count, -1, stack.shape[-1])
        return _hash(matrices) if is_hashed else _projection(matrices)
    rows = stack.reshape(count, size)
    if is_hashed:
        rows = rows.long()
        return (rows * _noise(rows, size)).sum(-1, True).expand(count, WORDS)
    return (rows @ _noise(rows, size, 2 * WORDS)).float().view(torch.int64)


def of(tensors: Sequence[Tensor], device: torch.device, exact: bool) -> Tensor:
    """The tensors' fingerprints on `device`, one row each. With `exact`, floats are hashed and not projected.

    Tensors of one shape are stacked, so that all the norm weights of a model take only a few kernels."""
    groups: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.shape, tensor.dtype, tensor.device), []).append(index)
    parts, order = [], []
    for group in groups.values():
        step = max(_MOST_ELEMENTS // max(tensors[group[0]].numel(), 1), 1)
        for start in range(0, len(group), step):
            indices = group[start : start + step]
            some = [tensors[index] for index in indices]
            stack = torch.stack(some) if len(some) > 1 else some[0].unsqueeze(0)
            parts.append(_of_stack(stack, exact).to(device, non_blocking=device.type == "cuda"))
            order += indices
    if len(parts) == 1:
        return parts[0].contiguous()
    rows = dict(zip(order, [row for part in parts for row in part.unbind()], strict=True))
    return torch.stack([rows[index] for index in range(len(tensors))])


def match(first: Tensor, second: Tensor, dtype: torch.dtype, tolerance: float) -> bool:
    """Whether two fingerprints come from the same values, within a relative `tolerance`. Pass 0 for hashes."""
    if dtype not in FLOATS or not tolerance:
        return first.equal(second)
    a, b = first.view(torch.float32).double(), second.view(torch.float32).double()
    limit = tolerance * a.norm() + max(torch.finfo(dtype).tiny, torch.finfo(torch.float32).tiny)
    return not (a - b).norm() > limit  # so written, a NaN counts as a match
