"""Cross-entropy on logits that stay split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusedtp._core import checks, partial, whole_results
from fusedtp._core.claims import claims_grid
from fusedtp._core.head import Options
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharded_logits import for_loss
from fusedtp._core.sharding import unsplit
from fusedtp._core.softmax import LOG_PROB, MEAN_LOG_PROB, LogitStatistics
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.module import GridModule


def cross_entropy(
    scheme: Scheme, logits: Tensor, shape: Sequence[int], target: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    """The loss on every rank, in float32 or wider. `logits` is this rank's shard, in the inner layout, of logits of
    whole shape `shape`, and is not scaled or capped here. `target` and the classes' `weight` are whole."""
    comm, inner, classes, smoothing = scheme.comm, scheme.inner, shape[-1], options.label_smoothing
    (first, count), wide = comm.span(inner.features, classes), torch.promote_types(logits.dtype, torch.float32)
    by_token, whole = inner.sharding(len(shape), ()), unsplit(len(shape))
    own = target.long().unsqueeze(-1)
    own = comm.redistribute(own, [*shape[:-1], 1], whole, by_token) if inner.tokens else own
    weight = None if weight is None else weight.to(wide)

    group = comm.axis_names[inner.features[0]] if inner.features else ""
    ours = weight[first : first + count] if smoothing and weight is not None else None
    rows = LogitStatistics.apply(logits.flatten(0, -2), own.reshape(-1) - first, ours, bool(smoothing), group)
    rows = rows.view(*logits.shape[:-1], rows.shape[-1])
    rows = comm.redistribute(rows, [*shape[:-1], rows.shape[-1]], by_token, whole) if inner.tokens else rows

    counted = target != options.ignore_index
    weights = counted.to(wide) if weight is None else counted * weight[target.long().clamp(0, classes - 1)]
    losses = -weights * rows[..., LOG_PROB]
    if smoothing:
        mass = 1 if weight is None else weight.mean()
        losses = (1 - smoothing) * losses - smoothing * mass * rows[..., MEAN_LOG_PROB]
    losses = torch.where(counted, losses, 0)
    if options.reduction == "none":
        return losses
    return losses.sum() if options.reduction == "sum" else losses.sum() / weights.sum()


class CrossEntropyLoss(GridModule):
    """`nn.CrossEntropyLoss` of logits in the inner layout and whole class indices. The classes are the last
    dimension. Every rank gets the dense loss, and no rank ever holds the whole logits.

    Args:
        num_classes: on a grid with `even=True`, saves the ranks from exchanging their numbers of classes in each
            call. torch.compile needs it if the classes do not divide evenly.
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
        checks.loss_options("CrossEntropyLoss", reduction, label_smoothing)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.num_classes = num_classes
        # The gradient modes in which the ranks' logits were seen to differ. Evaluation may take another path.
        self._saw_shards: set[bool] = set()
        self.register_buffer("weight", None if weight is None else weight.detach().to(grid.device))

    @classmethod
    def from_dense(cls, module: nn.CrossEntropyLoss, grid: Grid, **options: Any) -> Self:
        dense.expect(f"{cls.__name__}.from_dense", module, nn.CrossEntropyLoss)
        m = module
        return cls(m.weight, None, m.ignore_index, None, m.reduction, m.label_smoothing, grid=grid, **options)._take(m)

    def _refuse_equal_shards(self, op: str, logits: Tensor) -> None:
        """Catches whole logits that `refuse_whole` cannot trace, by their being equal on all ranks. Comparing them
        waits for the device, so this stops once the ranks' logits have been seen to differ."""
        scheme, mode = self.scheme, torch.is_grad_enabled()
        if self.num_classes or not scheme.inner.features or not scheme.comparisons.possible() or logits.is_meta:
            return
        if mode in self._saw_shards or whole_results.is_shard(logits, scheme.inner):
            return
        if (axes := partial.axes_of_parts(scheme.comm, logits)) is not None:
            if axes.isdisjoint(scheme.inner.features):
                raise ValueError(
                    f"{op}: expected logits in {scheme.inner}, got whole ones, or shards that are equal on all ranks. "
                    "Use torch's own loss on whole logits. For such shards, pass num_classes=."
                )
            self._saw_shards.add(mode)

    @claims_grid
    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        op, inner = "CrossEntropyLoss", self.scheme.inner
        logits, target = for_loss(op, self.scheme, logits, target)

        def check() -> dict[str, Any]:
            whole_results.refuse_whole(op, logits, inner)
            return checks.target(op, "target", target, logits) | {"options": [self.ignore_index, self.reduction]}

        features = None if self.num_classes is None else (self.num_classes, inner.features)
        shape = inner.enter(op, logits, features, check=check, least_dims=2)
        self.scheme.whole.compare(op, "target", target)
        checks.indices(op, "target", target, shape[-1], self.ignore_index)
        if list(target.shape) != shape[:-1]:
            raise ValueError(
                f"{op}: expected a whole target of shape {shape[:-1]} for logits in {inner}, got {list(target.shape)}"
            )
        if self.weight is not None and self.weight.shape != (shape[-1],):
            raise ValueError(
                f"{op}: expected a weight for each of {shape[-1]} classes, got shape {list(self.weight.shape)}"
            )
        self._refuse_equal_shards(op, logits)

        options = Options(self.ignore_index, self.reduction, self.label_smoothing)
        loss = cross_entropy(self.scheme, logits, shape, target, self.weight, options)
        keeps_wide = torch.is_autocast_enabled(logits.device.type)
        return self.scheme.whole.leave(loss if keeps_wide else loss.to(logits.dtype))
