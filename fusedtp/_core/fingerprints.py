"""Small summaries of tensors, made on their device, by which ranks can tell whether they hold the same values.

Integers get a hash. Floats get a random projection, which keeps distances: two tensors that differ only by rounding
have fingerprints that are as close as they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedtp._core.checks import FLOATS

_COLUMNS, _ROWS = 8, 4  # of a projection
WORDS = _COLUMNS * _ROWS // 2  # the int64 words of a fingerprint. Each holds two float32 values of a projection
_MOST_ELEMENTS = 1 << 24  # of a temporary tensor
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=64)
def _noise_table(length: int, dtype: torch.dtype, device: torch.device, stream: object) -> Tensor:
    """Odd integers, or floats from -1 to 1. They come from a hash of their positions, so no generator is used."""
    values = torch.arange(1, length + 1, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        values = (values ^ (values >> 31)) * multiplier
    return ((values >> 40) / (1 << 23)).to(dtype) if dtype.is_floating_point else values | 1


def _noise(like: Tensor, *shape: int) -> Tensor:
    count, stream = math.prod(shape), torch.cuda.current_stream(like.device) if like.is_cuda else None
    return _noise_table(max(1 << count.bit_length(), 1 << 12), like.dtype, like.device, stream)[:count].view(shape)


def _hash(matrices: Tensor) -> Tensor:
    count, rows, columns = matrices.shape
    blocks = (block.long() for block in matrices.split(max(_MOST_ELEMENTS // (count * columns), 1), 1))
    sums = [(block * _noise(block, columns)).sum(-1) for block in blocks]
    by_row = sums[0] if len(sums) == 1 else torch.cat(sums, 1)
    # These factors follow those of the columns in the table, so that a transposed matrix gets another hash.
    return (by_row * _noise(by_row, columns + rows)[columns:]).sum(-1, True).expand(count, WORDS)


def _projection(matrices: Tensor) -> Tensor:
    count, rows, columns = matrices.shape
    by_row = (matrices @ _noise(matrices, columns, _COLUMNS)).float()
    return (_noise(by_row, _ROWS, rows) @ by_row).reshape(count, -1).view(torch.int64)


def _of_stack(stack: Tensor, exact: bool) -> Tensor:
    if not stack.numel():
        return stack.new_zeros(len(stack), WORDS, dtype=torch.int64)
    matrices = stack.reshape(len(stack), -1, stack.shape[-1] if stack.dim() > 1 else 1)
    if stack.dtype in FLOATS and not exact:
        return _projection(matrices)
    is_integer = not (stack.is_floating_point() or stack.is_complex())
    return _hash(matrices if is_integer else matrices.contiguous().view(_INTEGERS[min(stack.itemsize, 8)]))


def of(tensors: Sequence[Tensor], device: torch.device, exact: bool) -> Tensor:
    """A row of `WORDS` for each tensor. With `exact`, floats are hashed too.

    Tensors of one shape are stacked, so that a model's norms take a few kernels together."""
    groups: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.shape, tensor.dtype, tensor.device), []).append(index)
    rows: dict[int, Tensor] = {}
    for group in groups.values():
        step = max(_MOST_ELEMENTS // max(tensors[group[0]].numel(), 1), 1)
        for start in range(0, len(group), step):
            indices = group[start : start + step]
            some = [tensors[index] for index in indices]
            stack = torch.stack(some) if len(some) > 1 else some[0].unsqueeze(0)
            found = _of_stack(stack, exact).to(device, non_blocking=device.type == "cuda")
            rows.update(zip(indices, found.unbind(), strict=True))
    return torch.stack([rows[index] for index in range(len(tensors))])


def match(first: Tensor, second: Tensor, dtype: torch.dtype, tolerance: float) -> bool:
    """Whether two fingerprints are of the same values, within a relative tolerance for floats. It is 0 for hashes."""
    if dtype not in FLOATS or not tolerance:
        return first.equal(second)
    a, b = first.view(torch.float32).double(), second.view(torch.float32).double()
    limit = tolerance * a.norm() + max(torch.finfo(dtype).tiny, torch.finfo(torch.float32).tiny)
    return not (a - b).norm() > limit  # which also holds if either is not finite
