"""The operators' output shapes, for torch.compile and meta tensors."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat

Sizes = list[int]


def _own(group: Any, sizes: Sizes) -> int:
    return sizes[_compat.resolve_group(group).rank() if group else 0]


def _resized(shape: Any, dim: int, size: int) -> Sizes:
    return [size if index == dim else old for index, old in enumerate(shape)]


def _gathered(shape: Any, group: str, dim: int, sizes: Sizes) -> Sizes:
    return _resized(shape, dim, sum(sizes)) if group and dim >= 0 else list(shape)


def _scattered(shape: Any, group: str, dim: int, sizes: Sizes) -> Sizes:
    return _resized(shape, dim, _own(group, sizes)) if group and dim >= 0 else list(shape)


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
    shapes: list[Any] = [_scattered([*whole[:-1], features], groups[0], dims[0], plan[0])]
    shapes += [weight.shape for weight in weights] + [weight.shape[:1] for weight in weights]
    return [grads[0].new_empty(shape) for shape, needed in zip(shapes, needs, strict=True) if needed]


@torch.library.register_fake("fusedtp::all_gather")
def _all_gather(x: Tensor, group: str, dim: int, sizes: Sizes) -> Tensor:
    return x.new_empty(_gathered(x.shape, group, dim, sizes))


@torch.library.register_fake("fusedtp::reduce_scatter")
def _reduce_scatter(x: Tensor, group: str, dim: int, sizes: Sizes) -> Tensor:
    return x.new_empty(_scattered(x.shape, group, dim, sizes))


@torch.library.register_fake("fusedtp::all_reduce")
def _all_reduce(x: Tensor, group: str) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("fusedtp::route")
def _route(x: Tensor, group: str, shape: Sizes, *plan: Any) -> Tensor:
    return x.new_empty(shape)


@torch.library.register_fake("fusedtp::norm")
def _norm(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _wide(x, (math.prod(x.shape[:-1]), 2))


@torch.library.register_fake("fusedtp::norm_backward")
def _norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, saved: Tensor, needs: Sizes, *options: Any
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, needed in zip((x, weight, bias), needs, strict=True) if needed]


def _wide(like: Tensor, shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


@torch.library.register_fake("fusedtp::softmax")
def _softmax(logits: Tensor, *options: Any) -> Tensor:
    return _wide(logits, (logits.shape[0], 8))


@torch.library.register_fake("fusedtp::softmax_backward")
def _softmax_backward(logits: Tensor, *options: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@torch.library.register_fake("fusedtp::head")
def _head(x: Tensor, weight: Tensor, bias: Any, targets: Tensor, *options: Any) -> list[Tensor]:
    return [_wide(x, (targets.shape[0], 8)), *_head_backward(x, weight, bias, targets, *options)]


@torch.library.register_fake("fusedtp::head_backward")
def _head_backward(x: Tensor, weight: Tensor, *options: Any) -> list[Tensor]:
    gradients = x.new_empty(x.shape), _wide(x, weight.shape), _wide(x, weight.shape[:1])
    return [gradient for gradient, needed in zip(gradients, options[4], strict=True) if needed]


@torch.library.register_fake("fusedtp::scaled")
def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(gradient.shape, dtype=dtype)


def _product(form: int, a: Any, b: Any, groups: list[str], sizes: Sizes) -> Sizes:
    if form == 0:
        return [a[0], b[1]]
    return [a[0], _own(groups[0], sizes)] if form == 1 else [_own(groups[1], sizes), b[1]]


@torch.library.register_fake("fusedtp::summa")
def _summa(
    a: Tensor, b: Tensor, bias: Any, groups: list[str], form: int, sizes: Sizes, weight: bool, *rest: Any
) -> Tensor:
    return a.new_empty(_product(form, a.shape, b.shape[::-1] if weight else b.shape, groups, sizes))


@torch.library.register_fake("fusedtp::summa_backward")
def _summa_backward(
    grad: Tensor, a: Any, b: Any, needs: Sizes, groups: list[str], form: int, sizes: Sizes, weight: bool, *rest: Any
) -> list[Tensor]:
    shapes = []
    for needed, products in zip(
        needs, (((1, grad, b), (0, grad, b), (1, b, grad)), ((2, a, grad), (2, grad, a), (0, a, grad))), strict=True
    ):
        if needed:
            kind, left, right = products[form]
            shapes.append(_product(kind, left.shape, right.shape, groups, sizes))
    if weight and needs[1]:
        shapes[-1].reverse()
    return [grad.new_empty(shape) for shape in shapes]
