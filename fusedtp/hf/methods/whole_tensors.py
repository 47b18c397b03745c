"""What the methods share that show whole tensors to Transformers or PEFT."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp import _compat


def gathered(tensor: Any) -> Tensor:
    """In memory of its own, on every rank."""
    if tensor.is_meta:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return tensor.detach().full_tensor().clone()


def keep_block(tensor: DTensor, whole: Tensor) -> None:
    """Overwrites this rank's block, unseen by autograd."""
    local = _compat.unwrap([tensor])[0][0].data
    if local.numel() and not local.is_meta:
        spans = zip(_compat.offsets_of(tensor), local.shape, strict=True)
        local.copy_(whole.detach()[tuple(slice(at, at + size) for at, size in spans)])
