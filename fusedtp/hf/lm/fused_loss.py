"""A language model's loss without whole logits: fused with its head, or computed on the logits' shards.

For the fused loss, the model's own forward runs and calls its head. The head computes the loss, keeps it aside, and
returns a small placeholder for the logits. Our `loss_function` then hands the kept loss over.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedtp._core import checks
from fusedtp._core.head import GridHead, Options
from fusedtp._core.headers import agree
from fusedtp._core.sharded_logits import ShardedLogits, for_loss, from_block
from fusedtp._core.wrappers import Arguments, Wrapper
from fusedtp.hf.lm.placeholder_logits import PlaceholderLogits
from fusedtp.nn.classifier import WholeHead
from fusedtp.nn.fused_loss import Reader, check_head
from fusedtp.nn.loss import cross_entropy


class LabelReader(Reader):
    """Has one call of the head compute `make(operands, target, options)`, and keeps the result. `labels` are those
    that the model takes, unless they are `shifted` by one token already."""

    head: WholeHead

    def __init__(
        self, op: str, head: WholeHead, labels: Any, shifted: bool, options: Options, make: Callable[..., Tensor]
    ) -> None:
        super().__init__(op, head, self._use)
        self.name, self.options, self.make = "shift_labels" if shifted else "labels", options, make
        self.labels, self.shifted = labels, shifted
        self.results: list[Tensor] = []
        self.loss: Tensor | None = None  # what the model's `loss_function` has returned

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
        self.results.append(self.make(operands, self.target, self.options))
        self.placeholder = PlaceholderLogits(self.results[0], shape, self.head.transform, operands.x.dtype)
        return self.placeholder.logits

    def result(self, logits: Tensor) -> Tensor:
        if len(self.results) != 1:
            raise RuntimeError(f"{self.op}: expected the model to call its head once, got {len(self.results)} calls")
        return self.head.scheme.whole.leave(self.placeholder.received(self.op, self.results[0], logits))

    def result_for(self, logits: Tensor, labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
        """`result`, after checking that the model has passed its own arguments on to its loss unchanged."""
        if (shift_labels is not None) != self.shifted or ignore_index != self.options.ignore_index:
            raise ValueError(f"{self.op}: expected no shift_labels or ignore_index, which this model does not pass on")
        if (received := labels if shift_labels is None else shift_labels) is not self.labels:
            kept = (received == self.labels.to(received.device)).all()
            checks.holds(kept, f"{self.op}: expected the model to pass its {self.name} on to its loss unchanged")
        return self.result(logits)

    def without_logits(self, output: Any) -> Any:
        if isinstance(output, tuple):
            shape = self.placeholder.logits.shape
            return tuple([None if getattr(each, "shape", None) == shape else each for each in output])
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})


class FusedForward(Wrapper):
    """The forward of a model with `fused_loss=True`."""

    def __init__(self, model: Any, loss: LossFunction) -> None:
        self.loss, self.arguments = loss, Arguments(model)
        super().__init__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        op, named = f"{type(self.module).__name__} with fused_loss=True", self.arguments.named((args, kwargs))
        head = self.loss.head
        if named.get("labels") is None or not head.mode.fuses_loss:
            return self.proceed(args, kwargs)
        self.loss.check_type()
        if self.module.loss_function is not self.loss:
            raise ValueError(f"{op}: expected the loss_function that parallelize set, got {self.module.loss_function}")
        shifted, options = named.get("shift_labels") is not None, options_of(head, named.get("ignore_index", -100))
        reader = LabelReader(op, head, named["shift_labels" if shifted else "labels"], shifted, options, _mean)
        with reader:
            output = self.proceed(args, kwargs)
        if reader.loss is None:
            raise RuntimeError(f"{op}: expected the model to call its loss_function, got no call")
        unspoilt = ~output[0].isnan().any() | ~reader.loss.isfinite()
        checks.holds(unspoilt, f"{op}: expected a loss that does not read the logits, got one that is NaN without them")
        return reader.without_logits(output)


class LossFunction:
    """Takes the place of Transformers' loss for causal language models. After a fused head, it returns the loss that
    the head has computed. Otherwise it calls `stock`, or without one computes the loss on the logits' shards."""

    def __init__(self, model: Any, head: WholeHead, stock: Callable[..., Tensor] | None) -> None:
        self.model, self.head, self.stock, self.loss_type = model, head, stock, getattr(model, "loss_type", None)

    def check_type(self) -> None:
        """Transformers' own `loss_function` would follow a later change of `loss_type`, and this one cannot."""
        if (actual := getattr(self.model, "loss_type", None)) != self.loss_type:
            raise ValueError(
                f"{type(self.model).__name__}: expected loss_type to stay {self.loss_type!r}, got {actual!r}. Set it "
                "before parallelize."
            )

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        self.check_type()
        items = num_items_in_batch.to(logits.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        if isinstance(reader := self.head.mode.reader, LabelReader):
            mean = reader.result_for(logits, labels, shift_labels, ignore_index)
            count = _count(reader.target, reader.options, mean.dtype)
            reader.loss = (mean + 0 / count if items is None else mean * (count / items)).float()
            return reader.loss.clone()  # the model may add to it in place
        if self.stock is not None:
            return self.stock(logits, labels, vocab_size, items, ignore_index, shift_labels, **others)
        scheme, shape = self.head.scheme, list(logits.shape)
        logits = logits if isinstance(logits, ShardedLogits) else from_block(scheme, logits, shape, ((),) * len(shape))
        logits, labels = for_loss("the loss", scheme, logits, labels)
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.to(logits.device)
        if list(target.shape) != shape[:-1]:
            raise ValueError(f"the loss: expected labels of shape {shape[:-1]}, got {list(target.shape)}")
        checks.indices("the loss", "labels", target, shape[-1], ignore_index)
        options = Options(ignore_index, "mean" if items is None else "sum")
        loss = cross_entropy(scheme, logits, shape, target, None, options)
        return (loss if items is None else loss / items).float()


def options_of(head: WholeHead, ignore_index: int, temperature: float = 1.0) -> Options:
    scale, cap = head.transform
    return Options(ignore_index, softcap=cap and cap / temperature, logit_scale=scale / temperature)


def _mean(operands: GridHead, target: Tensor, options: Options) -> Tensor:
    return operands.total(target, options, 1 / _count(target, options, operands.wide))


def _count(target: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    return (target != options.ignore_index).sum().to(dtype)
