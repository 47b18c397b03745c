"""What a model's own code gets in place of logits: a few known values for each token, which show how it scales and caps
them.

The last value is NaN, so anything that the model computes over the classes is NaN too, and is noticed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedtp._core import checks

CLASSES = 6


class Transform(NamedTuple):
    logit_scale: float
    softcap: float | None

    def of(self, logits: Tensor) -> Tensor:
        scaled = logits * self.logit_scale
        return scaled if self.softcap is None else self.softcap * torch.tanh(scaled / self.softcap)


class PlaceholderLogits:
    """The placeholder depends on `result` in the autograd graph, and adds nothing to its gradient."""

    def __init__(self, result: Tensor, tokens: Sequence[int], transform: Transform, dtype: torch.dtype) -> None:
        known = torch.logspace(-4, 8, CLASSES - 1, 2, dtype=torch.float32, device=result.device)
        self.expected, self.dtype = transform.of(known), dtype
        self.logits = (F.pad(known, (0, 1), value=torch.nan) + _nothing(result)).repeat(*tokens, 1)

    def received(self, op: str, result: Tensor, logits: Tensor) -> Tensor:
        """Checks what the model has made of the placeholder. Returns `result`, made to depend on these `logits` in the
        graph, because `fully_shard` begins the head's backward when they get a gradient."""
        message = f"{op}: expected the model to scale and cap its logits as it did in parallelize, and to do no more"
        if not isinstance(logits, Tensor) or logits.shape != self.logits.shape:
            raise ValueError(message)
        rounding = max(1e-5, 2 * torch.finfo(self.dtype).eps, 2 * torch.finfo(logits.dtype).eps)
        error = (logits.detach()[..., :-1] - self.expected).abs()
        checks.holds((error <= rounding * self.expected.abs()).all(), message)
        return result + _nothing(logits)


def _nothing(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:0].sum().float()
