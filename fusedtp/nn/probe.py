"""Finds out what a module computes, by running it on small random weights.

Families of models have norms with the same name and different arithmetic, so only their results tell them apart.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp import _compat

_USUAL_EPSILONS = (1e-5, 1e-6)  # for classes whose epsilon is a constant in their code


class NormForm(NamedTuple):
    width: int
    centred: bool  # it subtracts the mean, as a LayerNorm does
    eps: float | None
    offset: int  # added to the weight
    stock: bool  # `nn.LayerNorm` or `nn.RMSNorm` computes the same
    groups: int = 1  # it normalises this many equal parts of the width separately
    gate: str = ""  # whether it multiplies by the SiLU of its second argument "before" or "after" it normalises


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Runs float32 matmuls in full precision, since a probe would take TF32's rounding for a wrong result."""
    backends: Any = torch.backends
    flags = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    with contextlib.ExitStack() as undo:
        for each in flags:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "ieee"
        yield


def cpu_noise(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)


@torch.no_grad()
def run_with(module: nn.Module, weights: dict[str, Tensor], *inputs: Tensor) -> Any:
    """Runs the forward of the module's class on the CPU, with `weights` in place of its parameters."""
    probe = copy.copy(module)
    _compat.parameter_table(probe, _compat.parameter_table(module) | weights)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        return type(module).forward(probe, *inputs)


def extends_embedding(module: nn.Module) -> bool:
    """Whether this is an embedding whose own forward calls the stock one, as to scale its result."""
    return isinstance(module, nn.Embedding) and "super" in type(module).forward.__code__.co_names


def width_of(norm: nn.Module) -> int:
    """Returns the width that a norm states or that its weight shows, or else 0."""
    shape = getattr(norm, "normalized_shape", None) or getattr(getattr(norm, "weight", None), "shape", None) or [0]
    return shape if isinstance(shape, int) else shape[-1]


def takes_gate(module: nn.Module) -> bool:
    return list(inspect.signature(module.forward).parameters)[1:] == ["gate"]


def norm_form(module: Any, width: int, may_gate: bool = False) -> NormForm | None:
    """Returns what the module computes on inputs of this width, or None if our norm kernels cannot compute that."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    fits = set(shapes.values()) <= {(width,)} and list(shapes) in ([], ["weight"], ["weight", "bias"])
    if not fits or "forward" in vars(module):
        return None
    if type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        fits = tuple(module.normalized_shape) == (width,)
        return NormForm(width, isinstance(module, nn.LayerNorm), module.eps, 0, True) if fits else None
    gated, arguments = may_gate and takes_gate(module), inspect.signature(module.forward).parameters
    if list(module.children()) or list(module.buffers()) or len(arguments) != 1 + gated:
        return None

    weight, bias, *rows, gate = cpu_noise(torch.Generator().manual_seed(0), 7, width)
    x = (torch.stack(rows) + 1) * weight.new_tensor([[1e3], [1], [1e-3], [1e-6]])  # small rows show the epsilon
    affine = {name: {"weight": weight, "bias": bias}[name] for name in shapes}
    try:
        y = run_with(module, affine, x[None].clone(), *[gate.repeat(1, len(x), 1)] * gated)[0]
    except Exception:  # the module may be no norm at all, and need another kind of input
        return None
    if getattr(y, "shape", None) != x.shape:
        return None
    epsilons = [value for value in vars(module).values() if type(value) is float and value >= 0]
    sizes = [n for n in vars(module).values() if gated and type(n) is int and n > 0 and width % n == 0]
    counts = sorted({1, *sizes, *(width // n for n in sizes)})  # an attribute may give the groups' number or size
    for when, groups, centred, eps, offset in itertools.product(
        ("before", "after") if gated else ("",), counts, (False, True), (*epsilons, *_USUAL_EPSILONS), (0, 1)
    ):
        ours = (x * F.silu(gate) if when == "before" else x).unflatten(-1, (groups, -1))
        ours = (F.layer_norm if centred else F.rms_norm)(ours, ours.shape[-1:], eps=eps).flatten(-2)
        ours = ours * (weight + offset if shapes else 1) * (F.silu(gate) if when == "after" else 1)
        error = (y - affine.get("bias", 0) * (F.silu(gate) if when == "after" else 1) - ours).abs().amax(-1)
        if (error <= 1e-5 * ours.abs().amax(-1) + 1e-6 * ("bias" in shapes)).all():
            stock = list(shapes) == ["weight"] and not (centred or offset or gated)
            return NormForm(width, centred, eps, offset, stock, groups, when)
    return None
