"""Sends torch's CUDA operators to their CPU kernels, and gives a CPU kernel to those that have none."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor


def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    return torch.mm(a.to(out_dtype), b.to(out_dtype), out=out)


def addmm(c: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, **options: Any) -> Tensor:
    return torch.addmm(c.to(out_dtype), a.to(out_dtype), b.to(out_dtype), **options)


def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor, Tensor | None]:
    dims = tuple(range(-len(shape), 0))
    rstd = rstd.reshape(*x.shape[: -len(shape)], *[1] * len(shape))
    normal, scaled = x * rstd, grad * (1 if weight is None else weight.to(rstd.dtype))
    dx = (scaled - normal * (scaled * normal).mean(dims, keepdim=True)) * rstd
    return dx.to(x.dtype), None if weight is None else (grad * normal).sum_to_size(shape).to(weight.dtype)


ctypes.CDLL(os.environ["EMULATED_ATEN"]).emulate_aten()

torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)

library = torch.library.Library("aten", "IMPL")
library.impl("mm.dtype", mm, "CPU")
library.impl("mm.dtype_out", mm, "CPU")
library.impl("addmm.dtype", addmm, "CPU")
library.impl("addmm.dtype_out", addmm, "CPU")
library.impl("_fused_rms_norm_backward", rms_norm_backward, "CPU")
