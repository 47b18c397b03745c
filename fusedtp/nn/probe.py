"""Finds out what a norm computes. Families of models have classes that look alike and differ, so only numbers tell."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fusedtp import _compat

_USUAL_EPSILONS = (1e-5, 1e-6)  # some classes have theirs in their code


class NormForm(NamedTuple):
    width: int
    centred: bool
    eps: float | None
    offset: int  # added to the weight
    stock: bool  # `LayerNorm.from_dense` or `RMSNorm.from_dense` takes it


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Its rounding would pass for a difference."""
    backends: Any = torch.backends
    flags = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    with contextlib.ExitStack() as undo:
        for each in flags:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "ieee"
        yield


@torch.no_grad()
def norm_form(module: Any, width: int) -> NormForm | None:
    """Its form on inputs of this width, if our kernels compute the same."""
    shapes = {name: tuple(tensor.shape) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    if set(shapes.values()) - {(width,)} or list(shapes) not in ([], ["weight"], ["weight", "bias"]):
        return None
    if list(module.children()) or list(module.buffers()) or "forward" in vars(module):
        return None
    if type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        fits = tuple(module.normalized_shape) == (width,)
        return NormForm(width, isinstance(module, nn.LayerNorm), module.eps, 0, True) if fits else None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None

    probe, draw = copy.copy(module), torch.Generator().manual_seed(0)
    weight, bias, *rows = torch.randn(6, width, generator=draw, device="cpu", dtype=torch.float32)
    x = (torch.stack(rows) + 1) * weight.new_tensor([[1e3], [1], [1e-3], [1e-6]])
    affine = {name: {"weight": weight, "bias": bias}[name] for name in shapes}
    _compat.parameter_table(probe, _compat.parameter_table(module) | affine)
    try:
        with torch.autocast("cpu", enabled=False):
            y = type(module).forward(probe, x[None].clone())[0]
    except Exception:  # it may be any module, and need another input
        return None
    if getattr(y, "shape", None) != x.shape:
        return None
    rates = [value for value in vars(module).values() if type(value) is float and value >= 0]
    for centred, eps, offset in itertools.product((False, True), (*rates, *_USUAL_EPSILONS), (0, 1)):
        ours = (F.layer_norm if centred else F.rms_norm)(x, (width,), eps=eps)
        ours = ours * (weight + offset if shapes else 1)
        error = (y - affine.get("bias", 0) - ours).abs().amax(-1)
        if (error <= 1e-5 * ours.abs().amax(-1) + 1e-6 * ("bias" in shapes)).all():
            return NormForm(width, centred, eps, offset, list(shapes) == ["weight"] and not centred and not offset)
    return None
