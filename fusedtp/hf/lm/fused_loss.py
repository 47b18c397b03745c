"""A language model's loss from its head's operands.

The model's own forward runs, and calls its head. That gives it a stand-in for the logits, and keeps the result aside.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import checks
from fusedtp._core.head import GridHead, Options
from fusedtp._core.headers import agree
from fusedtp._core.wrappers import Arguments, Wrapper
from fusedtp.hf.lm.placeholder_logits import StandIn
from fusedtp.nn.classifier import WholeHead
from fusedtp.nn.fused_loss import Reader, check_head


class Aside(Reader):
    """Keeps `make(operands, target)` of one call of the head. `labels` are the model's, or are `shifted` already."""

    head: WholeHead

    def __init__(
        self, op: str, head: WholeHead, labels: Any, shifted: bool, options: Options, make: Callable[..., Tensor]
    ) -> None:
        super().__init__(op, head, self._use)
        self.name, self.options, self.make = "shift_labels" if shifted else "labels", options, make
        self.labels, self.shifted = labels, shifted
        self.results: list[Tensor] = []

        def describe() -> tuple[dict[str, Any], list[int]]:
            check_head(op, head)
            checks.tensor(op, self.name, labels, least_dims=1, floating=False)
            return {self.name: [list(labels.shape), labels.dtype], "options": options.checked(op)}, []

        describe() if torch.compiler.is_compiling() else agree(head.scheme.comm.group, op, describe)
        target = labels if shifted else F.pad(labels, (0, 1), value=options.ignore_index)[..., 1:]
        self.target = target.to(head.scheme.device)
        checks.indices(op, self.name, self.target, head.out_features, options.ignore_index)

    def _use(self, operands: GridHead, shape: list[int]) -> Tensor:
        if list(self.target.shape) not in (shape, [math.prod(shape)]):
            raise ValueError(f"{self.op}: expected {self.name} of shape {shape}, got {list(self.target.shape)}")
        self.target = self.target.reshape(shape)
        self.results.append(self.make(operands, self.target))
        self.stand_in = StandIn(self.results[0], shape, self.head.transform, operands.x.dtype)
        return self.stand_in.logits

    def result(self, logits: Tensor) -> Tensor:
        if len(self.results) != 1:
            raise RuntimeError(f"{self.op}: expected the model to call its head once, got {len(self.results)} calls")
        return self.head.scheme.whole.leave(self.stand_in.received(self.op, self.results[0], logits))

    def without_logits(self, output: Any) -> Any:
        if isinstance(output, tuple):
            shape = self.stand_in.logits.shape
            return tuple([None if getattr(each, "shape", None) == shape else each for each in output])
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})


class LossType:
    """Our loss takes the place of a model's `loss_function`, which would otherwise follow a later `loss_type`."""

    def __init__(self, model: Any) -> None:
        self.model, self.expected = model, getattr(model, "loss_type", None)

    def check(self) -> None:
        if (actual := getattr(self.model, "loss_type", None)) != self.expected:
            raise ValueError(
                f"{type(self.model).__name__}: expected loss_type to stay {self.expected!r}, got {actual!r}. Set it "
                "before parallelize."
            )


class FusedForward(Wrapper):
    """Of a model with `fused_loss=True`."""

    def __init__(self, model: Any, head: WholeHead) -> None:
        self.head, self.arguments, self.loss_type = head, Arguments(model), LossType(model)
        model.loss_function = self.loss = _LossFunction(model.loss_function)
        super().__init__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        op, named = f"{type(self.module).__name__} with fused_loss=True", self.arguments.named((args, kwargs))
        self.loss_type.check()
        if named.get("labels") is None or self.head.keeps_logits:
            return self.proceed(args, kwargs)
        if self.module.loss_function is not self.loss:
            raise ValueError(f"{op}: expected the loss_function that parallelize set, got {self.module.loss_function}")
        shifted, options = named.get("shift_labels") is not None, options_of(self.head, named.get("ignore_index", -100))

        def mean(operands: GridHead, target: Tensor) -> Tensor:
            return operands.total(target, options, 1 / _count(target, options, operands.wide))

        aside = Aside(op, self.head, named["shift_labels" if shifted else "labels"], shifted, options, mean)
        self.loss.aside = aside
        try:
            with aside:
                output = self.proceed(args, kwargs)
        finally:
            self.loss.aside = None
            ours, self.loss.given = self.loss.given, None
        if ours is None:
            raise RuntimeError(f"{op}: expected the model to call its loss_function, got no call")
        unspoilt = ~output[0].isnan().any() | ~ours.isfinite()
        checks.holds(unspoilt, f"{op}: expected a loss that does not read the logits, got one that is NaN without them")
        return aside.without_logits(output)


class _LossFunction:
    """Stands in for Transformers' causal language-model loss, and hands over the mean that the head has put aside."""

    def __init__(self, unfused: Callable[..., Tensor]) -> None:
        self.unfused = unfused
        self.aside: Any = None
        self.given: Tensor | None = None  # the loss of the running forward pass

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.aside is None:
            return self.unfused(*args, **kwargs)
        self.given = self._loss(*args, **kwargs)
        return self.given.clone()  # the model may add to it in place

    def _loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        aside = self.aside
        if (shift_labels is not None) != aside.shifted or ignore_index != aside.options.ignore_index:
            raise ValueError(f"{aside.op}: expected no shift_labels or ignore_index, which this model does not pass on")
        if (received := labels if shift_labels is None else shift_labels) is not aside.labels:
            kept = (received == aside.labels.to(received.device)).all()
            checks.holds(kept, f"{aside.op}: expected the model to pass its {aside.name} on to its loss unchanged")
        mean = aside.result(logits)
        count = _count(aside.target, aside.options, mean.dtype)
        if num_items_in_batch is None:
            return (mean + 0 / count).float()
        items = num_items_in_batch.to(mean.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        return (mean * (count / items)).float()


def options_of(head: WholeHead, ignore_index: int, temperature: float = 1.0) -> Options:
    scale, cap = head.transform
    return Options(ignore_index, softcap=cap and cap / temperature, logit_scale=scale / temperature)


def _count(target: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    return (target != options.ignore_index).sum().to(dtype)


@contextlib.contextmanager
def keeping_logits(model: nn.Module) -> Iterator[None]:
    """In this context a model with `fused_loss=True` returns its logits beside its loss."""
    found = [module for module in model.modules() if isinstance(module, WholeHead) and not module.keeps_logits]
    for each in found:
        each.keeps_logits = True
    try:
        yield
    finally:
        for each in found:
            each.keeps_logits = False
