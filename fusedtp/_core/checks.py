"""Argument checks that the functions and the modules share. Errors name the operation `op` and the argument `name`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp.native import C

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MOST_PIECES: int = C.MOST_PIECES


def tensor(op: str, name: str, value: Any, *, least_dims: int = 0, floating: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: expected {name} to be a tensor, got {type(value).__name__}")
    if isinstance(value, DTensor):
        raise TypeError(
            f"{op}: expected {name} to be a plain local tensor, got a DTensor. Call .to_local() for this "
            "rank's part, or .full_tensor() for all of it."
        )
    if floating and value.dtype not in FLOATS:
        raise TypeError(f"{op}: expected {name} to be float64, float32, bfloat16 or float16, got {value.dtype}")
    if value.dim() < least_dims:
        raise ValueError(
            f"{op}: expected {name} to have {least_dims} or more dimensions, got shape {list(value.shape)}"
        )


def alike(op: str, name: str, value: Tensor, x: Tensor) -> None:
    """Checks that `value` has the device of `x`, and under autocast its dtype. `x` must have been cast already."""
    if autocast_dtype(value) != x.dtype:
        raise TypeError(f"{op}: expected {name} to have the input's dtype {x.dtype}, got {value.dtype}")
    same_device(op, name, value, x)


def same_device(op: str, name: str, value: Tensor, x: Tensor) -> None:
    if value.device != x.device:
        raise ValueError(f"{op}: expected {name} to be on the input's device {x.device}, got {value.device}")


def dimension(op: str, dim: Any, x: Tensor) -> int:
    """Checks that `dim` is a dimension of `x`, and returns it counted from 0."""
    if not isinstance(dim, int):
        raise TypeError(f"{op}: expected dim to be an int, got {type(dim).__name__}")
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"{op}: expected dim from {-x.dim()} to {x.dim() - 1} for shape {list(x.shape)}, got {dim}")
    return dim % x.dim()


def pieces(op: str, count: Any) -> None:
    if count is not None and not (isinstance(count, int) and 0 <= count <= MOST_PIECES):
        raise ValueError(f"{op}: expected pieces to be None or an int from 0 to {MOST_PIECES}, got {count!r}")


def norm_arguments(op: str, x: Tensor, weight: Any, bias: Any, eps: Any) -> None:
    if eps is not None and not (isinstance(eps, int | float) and eps >= 0):
        raise ValueError(f"{op}: expected eps to be a number of 0 or more, got {eps!r}")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is None:
            continue
        tensor(op, name, value)
        same_device(op, name, value, x)
        if value.shape != x.shape[-1:]:
            raise ValueError(f"{op}: expected {name} of shape [{x.shape[-1]}], as x's shard, got {list(value.shape)}")
        if value.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
            raise TypeError(f"{op}: expected {name} in x's dtype {x.dtype} (or float32 for half x), got {value.dtype}")
    if weight is not None and bias is not None and weight.dtype != bias.dtype:
        raise TypeError(f"{op}: expected bias in the weight's dtype {weight.dtype}, got {bias.dtype}")


def loss_options(op: str, reduction: Any, label_smoothing: Any) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: expected reduction to be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: expected label_smoothing from 0 to 1, got {label_smoothing}")


def target(op: str, name: str, value: Any, x: Tensor) -> dict[str, Any]:
    """Checks a loss's target, and returns the header field by which the ranks compare its shape and dtype."""
    tensor(op, name, value, floating=False)
    same_device(op, name, value, x)
    return {f"the {name}": [list(value.shape), value.dtype]}


def indices(op: str, name: str, ids: Tensor, count: int | Tensor, ignored: int | None = None) -> None:
    """Checks that each of `ids` is from 0 to `count - 1`, or is `ignored`. On a GPU and in compiled code this is a
    device-side assert, since reading the answer would make the host wait."""
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{op}: expected {name} to be int64 or int32, got {ids.dtype}")
    bad = (ids < 0) | (ids >= count)
    bad = bad if ignored is None else bad & (ids != ignored)
    if torch.compiler.is_compiling() or not ids.is_cpu:
        _compat.assert_async(~bad.any(), f"{op}: {name} out of range")
    elif bad.any():
        raise IndexError(f"{op}: expected {name} from 0 to {count - 1}, got {ids[bad][0].item()}")


def holds(condition: Tensor, message: str) -> None:
    """Raises unless `condition` is true. On a GPU and in compiled code this is a device-side assert."""
    if torch.compiler.is_compiling() or not condition.is_cpu:
        _compat.assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def gradients(tensors: Sequence[Tensor | None]) -> str:
    """A header field with a letter for each tensor: "y" if it will get a gradient, "n" if not, and "-" for None. Ranks
    that differ in this would hang in backward."""
    enabled = torch.is_grad_enabled()
    return "".join(["-" if t is None else "y" if enabled and t.requires_grad else "n" for t in tensors])


def autocast_dtype(value: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would use `value`."""
    device = "cpu" if value.is_cpu else value.device.type
    if device == "meta" or value.dtype == torch.float64 or not value.is_floating_point():
        return value.dtype
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype


def autocast(value: Any) -> Any:
    """Casts a tensor as autocast would for `F.linear`. Other values pass through, for the checks to refuse."""
    if not isinstance(value, Tensor) or (dtype := autocast_dtype(value)) == value.dtype:
        return value
    return value.to(dtype)
