"""Cross-entropy on logits that stay split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fusedtp._core import checks
from fusedtp._core.debug import check_batch
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import chunk_sizes
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.module import GridModule


class _Statistics(torch.autograd.Function):
    """Four numbers for each token, over this rank's classes: the largest logit, the sum of the exponentials below
    it, the target's logit if it is here, and the weighted sum of the logits below it. The largest is a constant to
    autograd: the loss does not depend on it. Only the logits are saved, in their own dtype."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, smoothing: Tensor | None) -> Tensor:
        classes, wide = logits.shape[-1], torch.promote_types(logits.dtype, torch.float32)
        lowest = torch.finfo(wide).min  # where all are masked out, this keeps inf - inf away
        top = picked = spread = total = logits.new_zeros(index.shape, dtype=wide)
        present, index = (index >= 0) & (index < classes), index.clamp(0, max(classes - 1, 0))
        if classes:
            top = logits.amax(-1, keepdim=True).to(wide).clamp(min=lowest)
            picked = torch.where(present, logits.gather(-1, index).to(wide), 0)
            shifted = logits - top
            spread = spread if smoothing is None else (shifted * smoothing).sum(-1, keepdim=True)
            total = shifted.exp_().sum(-1, keepdim=True)
        ctx.save_for_backward(logits, index, present, top, smoothing)
        return torch.cat([top if classes else top + lowest, total, picked, spread], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, index, present, top, smoothing = ctx.saved_tensors
        result = (logits - top).exp_().mul_(grad[..., 1:2])
        if logits.shape[-1]:
            result.scatter_add_(-1, index, grad[..., 2:3] * present)
        if smoothing is not None:
            result.addcmul_(grad[..., 3:], smoothing)
        return result.to(logits.dtype), None, None


def token_losses(
    scheme: Scheme,
    logits: Tensor,
    shape: Sequence[int],
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """Every token's loss and its weight in a mean, whole and in float32 or better. `shape` is the logits'."""
    comm, inner, classes = scheme.comm, scheme.inner, shape[-1]
    parts, (first, count) = comm.topology.size(*inner.features), comm.span(inner.features, classes)
    wide, whole = torch.promote_types(logits.dtype, torch.float32), ((),) * len(shape)
    index = (
        comm.redistribute(target.long().unsqueeze(-1), [*shape[:-1], 1], whole, inner.sharding(len(shape), ())) - first
    )
    weight = logits.new_ones(classes, dtype=wide) if weight is None else weight.to(wide)

    own = _Statistics.apply(logits, index, weight[first : first + count] if smoothing else None)
    every = comm.redistribute(own, [*shape[:-1], 4 * parts], inner.sharding(len(shape)), whole)
    tops, totals, picked, spread = every.unflatten(-1, (parts, 4)).unbind(-1)
    top = tops.detach().amax(-1, keepdim=True)
    below = top - tops.detach()
    log_total = (totals * (-below).exp()).sum(-1, keepdim=True).log()

    counted = target != ignore_index
    weights = torch.where(counted, weight[target.long().clamp(0, classes - 1)], 0)
    losses = weights * (top - picked.sum(-1, keepdim=True) + log_total).squeeze(-1)
    if smoothing:
        masses = torch.stack([part.sum() for part in weight.split(chunk_sizes(classes, parts))])
        losses = (1 - smoothing) * losses + smoothing / classes * (masses * (below + log_total) - spread).sum(-1)
    return torch.where(counted, losses, 0), weights


class CrossEntropyLoss(GridModule):
    """`nn.CrossEntropyLoss` of logits in the inner layout and whole class indices. The classes are the last
    dimension. Every rank gets the dense loss, and none sees whole logits.

    Args:
        num_classes: lets a grid with `even=True` skip its header here. torch.compile needs it if the classes do
            not divide evenly.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        grid: Grid,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(grid)
        if size_average is not None or reduce is not None:
            reduction = nn.CrossEntropyLoss(size_average=size_average, reduce=reduce).reduction
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"CrossEntropyLoss: expected reduction to be 'mean', 'sum' or 'none', got {reduction!r}")
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"CrossEntropyLoss: expected label_smoothing from 0 to 1, got {label_smoothing}")
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.num_classes = num_classes
        self.register_buffer("weight", None if weight is None else weight.detach().to(grid.device))

    @classmethod
    def from_dense(cls, module: nn.CrossEntropyLoss, grid: Grid, **options: Any) -> Self:
        dense.expect(f"{cls.__name__}.from_dense", module, nn.CrossEntropyLoss)
        m = module
        return cls(m.weight, None, m.ignore_index, None, m.reduction, m.label_smoothing, grid=grid, **options)._take(m)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        op, inner = "CrossEntropyLoss", self.scheme.inner

        def check() -> dict[str, Any]:
            checks.tensor(op, "target", target, floating=False)
            checks.same_device(op, "target", target, logits)
            return {"the target": [list(target.shape), target.dtype], "options": [self.ignore_index, self.reduction]}

        features = None if self.num_classes is None else (self.num_classes, inner.features)
        shape = inner.enter(op, logits, features, check=check, least_dims=2)
        check_batch(self.scheme, op, {"target": target})
        checks.indices(op, "target", target, shape[-1], self.ignore_index)
        if list(target.shape) != shape[:-1]:
            raise ValueError(
                f"{op}: expected a whole target of shape {shape[:-1]} for logits in {inner}, got {list(target.shape)}"
            )
        if self.weight is not None and self.weight.shape != (shape[-1],):
            raise ValueError(
                f"{op}: expected a weight for each of {shape[-1]} classes, got shape {list(self.weight.shape)}"
            )

        losses, weights = token_losses(
            self.scheme, logits, shape, target, self.weight, self.ignore_index, self.label_smoothing
        )
        if self.reduction != "none":
            losses = losses.sum() if self.reduction == "sum" else losses.sum() / weights.sum()
        keeps_wide = torch.is_autocast_enabled(logits.device.type)
        return self.scheme.whole.leave(losses if keeps_wide else losses.to(logits.dtype))
