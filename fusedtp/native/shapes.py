"""Fake kernels, which give the operators' output shapes to torch.compile. csrc/ops.cpp has the schemas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat

Sizes = list[int]


def _local_size(group: str, sizes: Sizes) -> int:
    return sizes[_compat.resolve_group(group).rank() if group else 0]


def _gathered(shape: Sequence[int], group: str, dim: int, sizes: Sizes) -> Sizes:
    return [sum(sizes) if group and index == dim else old for index, old in enumerate(shape)]


def _scattered(shape: Sequence[int], group: str, dim: int, sizes: Sizes) -> Sizes:
    return [_local_size(group, sizes) if group and index == dim else old for index, old in enumerate(shape)]


@torch.library.register_fake("fusedtp::linear")
def _linear(
    x: Tensor, weights: list[Tensor], biases: Any, keep_gathered: bool, groups: list[str], dims: Sizes, *plan: Any
) -> list[Tensor]:
    whole = _gathered(x.shape, groups[0], dims[0], plan[0])
    shapes = [_scattered([*whole[:-1], weight.shape[0]], groups[1], dims[1], plan[1]) for weight in weights]
    return [x.new_empty(shape) for shape in shapes + [whole] * keep_gathered]


@torch.library.register_fake("fusedtp::linear_backward")
def _linear_backward(
    grads: list[Tensor],
    x: Any,
    weights: list[Tensor],
    regather: bool,
    needs: Sizes,
    groups: list[str],
    dims: Sizes,
    *plan: Any,
) -> list[Tensor]:
    whole = _gathered(grads[0].shape, groups[1], dims[1], plan[1])
    features = _gathered(weights[0].shape, groups[2], 1, plan[2])[1]
    shapes: list[Sequence[int]] = [_scattered([*whole[:-1], features], groups[0], dims[0], plan[0])]
    shapes += [weight.shape for weight in weights] + [weight.shape[:1] for weight in weights]
    return [grads[0].new_empty(shape) for shape, needed in zip(shapes, needs, strict=True) if needed]


@torch.library.register_fake("fusedtp::all_gather")
def _all_gather(x: Tensor, group: str, dim: int, sizes: Sizes, queue: int = 0) -> Tensor:
    return x.new_empty(_gathered(x.shape, group, dim, sizes))


@torch.library.register_fake("fusedtp::reduce_scatter")
@torch.library.register_fake("fusedtp::scatter_tokens")
def _reduce_scatter(x: Tensor, group: str, dim: int, sizes: Sizes, queue: int = 0) -> Tensor:
    return x.new_empty(_scattered(x.shape, group, dim, sizes))


@torch.library.register_fake("fusedtp::all_reduce")
@torch.library.register_fake("fusedtp::softmax_backward")
def _same_shape(x: Tensor, *options: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("fusedtp::route")
def _route(x: Tensor, group: str, shape: Sizes, *plan: Any) -> Tensor:
    return x.new_empty(shape)


@torch.library.register_fake("fusedtp::norm")
def _norm(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _at_least_float32(x, (math.prod(x.shape[:-1]), 2))


@torch.library.register_fake("fusedtp::norm_backward")
def _norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, saved: Tensor, needs: Sizes, *options: Any
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, needed in zip((x, weight, bias), needs, strict=True) if needed]


def _at_least_float32(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


@torch.library.register_fake("fusedtp::softmax")
def _softmax(logits: Tensor, *options: Any) -> Tensor:
    return _at_least_float32(logits, (logits.shape[0], 8))


@torch.library.register_fake("fusedtp::head")
def _head(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: Any) -> list[Tensor]:
    return [_at_least_float32(x, (targets.shape[0], 8)), *_head_backward(x, weight, bias, targets, *options)]


@torch.library.register_fake("fusedtp::head_backward")
def _head_backward(x: Tensor, weight: Tensor, *options: Any) -> list[Tensor]:
    gradients = x.new_empty(x.shape), _at_least_float32(x, weight.shape), _at_least_float32(x, weight.shape[:1])
    return [gradient for gradient, needed in zip(gradients, options[4], strict=True) if needed]


@torch.library.register_fake("fusedtp::scaled")
def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(gradient.shape, dtype=dtype)


def _product(form: int, a: Sequence[int], b: Sequence[int], groups: list[str], sizes: Sizes) -> Sizes:
    """The shape of this rank's block of a SUMMA product. `form` is 0 for A B, 1 for A B^T and 2 for A^T B."""
    if form == 0:
        return [a[0], b[1]]
    return [a[0], _local_size(groups[0], sizes)] if form == 1 else [_local_size(groups[1], sizes), b[1]]


@torch.library.register_fake("fusedtp::summa")
def _summa(
    a: Tensor, b: Tensor, bias: Any, groups: list[str], form: int, sizes: Sizes, weight: bool, *rest: Any
) -> Tensor:
    return a.new_empty(_product(form, a.shape, b.shape[::-1] if weight else b.shape, groups, sizes))


@torch.library.register_fake("fusedtp::summa_backward")
def _summa_backward(
    grad: Tensor, a: Any, b: Any, needs: Sizes, groups: list[str], form: int, sizes: Sizes, weight: bool, *rest: Any
) -> list[Tensor]:
    # For each form of the forward product, the form and the operands of the product that gives a gradient.
    for_a = [(1, grad, b), (0, grad, b), (1, b, grad)][form]
    for_b = [(2, a, grad), (2, grad, a), (0, a, grad)][form]
    products = [product for product, needed in zip((for_a, for_b), needs, strict=True) if needed]
    shapes = [_product(kind, left.shape, right.shape, groups, sizes) for kind, left, right in products]
    if weight and needs[1]:
        shapes[-1].reverse()
    return [grad.new_empty(shape) for shape in shapes]
