"""A head and its loss as one operation, so that no rank holds its logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import checks
from fusedtp._core.claims import claiming
from fusedtp._core.head import GridHead, Options
from fusedtp._core.layout import Layout
from fusedtp.grid import Grid
from fusedtp.nn.classifier import HeadMode, VocabClassifier, WholeHead
from fusedtp.nn.module import GridModule


def _is_stock(head: nn.Module) -> bool:
    return type(head).forward in (VocabClassifier.forward, WholeHead.forward) and "forward" not in vars(head)


def is_bare(head: nn.Module) -> bool:
    return _is_stock(head) and not _compat.output_hooks(head)


def check_head(op: str, head: VocabClassifier) -> None:
    """Checks that the head's logits are a plain linear product, and that no hook would look at them."""
    if not _is_stock(head):
        raise TypeError(f"{op}: expected a head with no forward of its own, got a {type(head).__name__} with one")
    if hooks := _compat.output_hooks(head):
        raise ValueError(
            f"{op}: expected a head with no forward or backward hook, since it makes no logits, got {hooks[0]!r:.80}"
        )
    if head.skip_bias_add or head._transposed:
        raise ValueError(f"{op}: expected a head that adds its bias and holds an [out, in] weight, got {head}")


class Reader:
    """A context in which a call of the head returns `use(operands, tokens)` in place of logits. `tokens` is the whole
    shape of the input without its features.

    The head is still called as a module, so that `fully_shard` gathers its parameters and reduces their gradients.
    """

    def __init__(
        self,
        op: str,
        head: VocabClassifier,
        use: Callable[[GridHead, list[int]], Tensor],
        check: Callable[[Tensor], dict[str, Any]] | None = None,
    ) -> None:
        self.op, self.head, self.use, self.check = op, head, use, check

    def __enter__(self) -> None:
        self.before = self.head.mode
        self.head.mode = HeadMode(self.before.gathers, self.before.fuses_loss, self)
        self.modes = None if torch.compiler.is_compiling() else _compat.saving_modes()

    def __exit__(self, *error: Any) -> None:
        self.head.mode = self.before

    @claiming(lambda self, *_, **__: [self.head.scheme.comm.name])
    def __call__(self, x: Any, layout: Layout, part: Tensor | None = None) -> Tensor:
        """Runs in place of the head. `part` is this rank's shard if `x` is a `LazyWhole`, and otherwise None."""
        head = self.head
        # Recomputation would call the head after this context has ended.
        if self.modes is not None and self.modes != _compat.saving_modes():
            raise ValueError(
                f"{self.op}: expected the head to run outside any checkpoint or no_grad that begins within this call. "
                "Checkpoint the layers, or the whole call."
            )

        def check() -> dict[str, Any]:
            return {"the layer": head._checked(x)} | (self.check(x) if self.check else {})

        shape = layout.enter(self.op, x, (head.in_features, layout.features), check, least_dims=2)
        own, held = (x, layout.sharding(x.dim())) if part is None else (part, x.sharding)
        return head.scheme.whole.leave(
            self.use(GridHead(head.scheme, own, shape, held, head.weight, head.bias), shape[:-1])
        )


class LinearCrossEntropyLoss(GridModule):
    """`F.cross_entropy(head(hidden), target)` for a `VocabClassifier`, with the classes last and no whole logits.
    `hidden` is what the head takes, and `target` is whole. Every rank gets the dense loss.

    The options are those of `functional.linear_cross_entropy`.
    """

    def __init__(
        self,
        *,
        grid: Grid,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        chunk_tokens: int | None = None,
    ) -> None:
        super().__init__(grid)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.softcap, self.logit_scale, self.chunk_tokens = softcap, logit_scale, chunk_tokens
        self._options().checked(type(self).__name__)

    def _options(self) -> Options:
        return Options(
            self.ignore_index, self.reduction, self.label_smoothing, self.softcap, self.logit_scale, self.chunk_tokens
        )

    def forward(self, hidden: Tensor, head: nn.Module, target: Tensor) -> Tensor:
        op, options = "LinearCrossEntropyLoss", self._options()
        if not isinstance(head, VocabClassifier) or not _is_stock(head):
            raise TypeError(
                f"{op}: expected head to be a VocabClassifier with no wrapper and no forward of its own, got "
                f"{type(head).__name__}"
            )
        if head.scheme.comm.topology != self.scheme.comm.topology:
            raise ValueError(f"{op}: expected a head on {self.grid}, got one on {head.grid}")
        classes = head.out_features

        def check(x: Tensor) -> dict[str, Any]:
            check_head(op, head)
            return checks.target(op, "target", target, x) | {"options": options.checked(op)}

        def use(operands: GridHead, shape: list[int]) -> Tensor:
            self.scheme.whole.compare(op, "target", target)
            if list(target.shape) != shape:
                raise ValueError(f"{op}: expected a whole target of shape {shape}, got {list(target.shape)}")
            checks.indices(op, "target", target, classes, options.ignore_index)
            return operands.cross_entropy(target, options)

        with Reader(op, head, use, check):
            return head(hidden)
