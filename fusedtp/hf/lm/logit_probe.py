"""Finds out what a language model's own code does after its head, by running a skeleton on logits that we choose."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp.derive.skeleton import isolated
from fusedtp.hf import compat
from fusedtp.hf.hints import TransformersSkeleton
from fusedtp.hf.lm.placeholder_logits import CLASSES, Transform

_TINY, _HUGE = 2.0**-30, 2.0**60  # logits that show a scale and a cap


class _UnfitError(Exception):
    pass


def _expect(fits: Any, otherwise: str) -> None:
    if not fits:
        raise _UnfitError(otherwise)


def _close(actual: Any, expected: Tensor) -> bool:
    alike = isinstance(actual, Tensor) and actual.shape == expected.shape
    return alike and actual.double().allclose(expected.double(), 1e-5, 1e-9)


class LogitProbe:
    def __init__(
        self, model: nn.Module, head: nn.Module, converted: Container[nn.Module], device: torch.device
    ) -> None:
        self.head, self.device, self.op = head, device, f"parallelize ({type(model).__name__})"
        self.outputs: dict[object, Any] = {}  # of each inner model and each class of layer, which run only once
        with isolated(device, self.op):
            self.skeleton = TransformersSkeleton(model, device, converted)
            self.root = self.skeleton.root.eval()

    def takes_shards(self) -> bool:
        """Whether the code after the head works on a shard of the logits, and leaves the loss to `loss_function`."""
        seen, shard, stock = [], (slice(1, None), slice(None), slice(1, None)), self.root.loss_function

        def loss(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            seen.append(logits)
            return logits.sum()

        def logits(part: Any) -> Tensor:
            return self._run(lambda shape: self._noise(shape)[part], labels=self.skeleton.tokens()["input_ids"])[
                0
            ].logits

        with isolated(self.device, self.op):
            self.root.loss_function = loss
            try:
                whole, ours = logits(slice(None)), logits(shard)
                return len(seen) == 2 and seen[1].equal(ours) and ours.allclose(whole[shard], 1e-4, 1e-5)
            except (RuntimeError, ValueError, IndexError, _UnfitError):
                return False
            finally:
                self.root.loss_function = stock

    def transform(self, with_loss: bool) -> Transform | str:
        """Returns the scale and the cap of the logits, or a phrase for what else the model does to them."""
        with isolated(self.device, self.op):
            try:
                for buffer in self.root.buffers(recurse=False):  # to show if the logits depend on one
                    buffer.requires_grad_(buffer.is_floating_point())
                transform = self._measure()
                for self.root.training in (False, True):
                    self._check_logits(transform)
                    if with_loss:
                        self._check_loss(transform)
            except _UnfitError as reason:
                return str(reason)
            except Exception as error:
                return f"raised {type(error).__name__} in a trial without its own logits: {error}"
        return transform

    def _run(self, make: Callable[[torch.Size], Tensor], **more: Any) -> tuple[Any, Tensor]:
        """Runs the model with `make(shape)` as its head's result. Returns the model's output, and that result."""
        skeleton, made = self.skeleton, []

        def observe(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            if skeleton.originals[module] is self.head:
                made.append(make(forward(*args, **kwargs).shape))
                return made[-1].clone()
            is_layer = isinstance(module, compat.decoder_layer())
            if not (is_layer or (len(skeleton.stack) == 2 and isinstance(module, compat.pretrained_model()))):
                return forward(*args, **kwargs)
            if (key := type(module) if is_layer else module) not in self.outputs:
                self.outputs[key] = forward(*args, **kwargs)
            return self.outputs[key]

        if not self.outputs:
            skeleton.drop_unusable_patches(**skeleton.tokens())
        output = skeleton.run(observe, **skeleton.tokens(), **more)
        _expect(len(made) == 1, f"calls its head {len(made)} times")
        return output, made[0]

    def _noise(self, shape: torch.Size) -> Tensor:
        return self.skeleton.noise.dense(shape).double()

    def _measure(self) -> Transform:
        def extremes(shape: torch.Size) -> Tensor:
            return torch.full(shape, _TINY, dtype=torch.float64).index_fill(0, torch.tensor([1]), _HUGE)

        output, given = self._run(extremes)
        _expect(output.logits.shape == given.shape, "changes the shape of its logits")
        tiny, huge = (row.flatten()[0].item() for row in output.logits)
        return Transform(tiny / _TINY, abs(huge) if abs(huge) < abs(tiny) / _TINY * _HUGE / 2 else None)

    def _check_logits(self, transform: Transform) -> None:
        def all_sizes(shape: torch.Size) -> Tensor:
            sizes = torch.logspace(-3, 4, shape[:-1].numel(), dtype=torch.float64).view(*shape[:-1], 1)
            return self._noise(shape) * sizes

        output, given = self._run(all_sizes)
        _expect(not output.logits.requires_grad, "changes its logits by another tensor")
        _expect(_close(output.logits, transform.of(given)), "does more to its logits than scale and cap them")
        self._run(lambda shape: torch.zeros(*shape[:-1], CLASSES))  # the fused loss's placeholder must pass too

    def _check_loss(self, transform: Transform) -> None:
        """With placeholder logits and our loss, the model's other outputs must be the same, and not depend on them."""
        root, labels = self.root, self.skeleton.tokens()["input_ids"].index_fill(1, torch.tensor([2]), -100)
        expected, given = self._run(self._noise, labels=labels)
        stock, calls = root.loss_function, []

        def ours(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(labels)
            return F.cross_entropy(transform.of(given)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).float()

        root.loss_function = ours
        actual, placeholder = self._run(
            lambda shape: torch.zeros(*shape[:-1], CLASSES, requires_grad=True), labels=labels
        )
        root.loss_function = stock
        _expect(len(calls) == 1 and calls[0].equal(labels), "does not leave its labels to loss_function")
        _expect(_close(actual.loss, expected.loss), "has another loss than the next token's cross-entropy")
        for name, value in expected.items():
            if isinstance(value, Tensor) and name != "logits":
                new = actual[name]
                reads = (
                    torch.autograd.grad(new.sum(), placeholder, None, True, allow_unused=True)
                    if new.requires_grad
                    else [None]
                )
                _expect(_close(new, value) and reads[0] is None, f"reads its logits for its {name}")
