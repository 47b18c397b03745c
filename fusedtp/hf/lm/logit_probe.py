"""Finds out what a language model's own code does after its head, by running a skeleton on logits that we choose."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp.convert.parallelize import Conversion
from fusedtp.derive.skeleton import isolated
from fusedtp.hf import compat
from fusedtp.hf.hints import TransformersSkeleton, trial_device
from fusedtp.hf.lm.placeholder_logits import CLASSES, Transform

_TINY, _HUGE = 2.0**-30, 2.0**60  # the tiny logit reveals the model's scale, and the huge one its cap


class _UnfitError(Exception):
    """Its message says what the model does, to follow the model's name in an error."""


def _expect(fits: Any, otherwise: str) -> None:
    if not fits:
        raise _UnfitError(otherwise)


def _close(actual: Any, expected: Tensor) -> bool:
    alike = isinstance(actual, Tensor) and actual.shape == expected.shape
    return alike and actual.double().allclose(expected.double(), 1e-5, 1e-9)


def _placeholder(shape: torch.Size) -> Tensor:
    """Returns logits of the shape that the model gets under the fused loss."""
    return torch.zeros(*shape[:-1], CLASSES)


class LogitProbe:
    """Probes the model of a conversion that has exactly one head. Nothing is built until the first trial."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion, self.device = conversion, trial_device(conversion.model, conversion.scheme.device)
        self.op = f"parallelize ({type(conversion.family.outer).__name__})"
        self.outputs: dict[object, Any] = {}  # kept results, so that an inner model or a class of layer runs once

    @functools.cached_property
    def skeleton(self) -> TransformersSkeleton:
        skeleton = TransformersSkeleton(self.conversion.family.outer, self.device, self.conversion.replaced)
        skeleton.root.eval()
        skeleton.drop_unusable_patches(**skeleton.tokens())
        return skeleton

    def takes_shards(self) -> bool:
        """Whether the code after the head works on a shard of the logits, and leaves the loss to `loss_function`."""
        seen, shard = [], (slice(1, None), slice(None), slice(1, None))

        def loss(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            seen.append(logits)
            return logits.sum()

        with isolated(self.device, self.op), self._with_loss(loss):
            labels = self.skeleton.tokens()["input_ids"]
            try:
                whole = self._run(self._noise, labels=labels)[0].logits
                ours = self._run(lambda shape: self._noise(shape)[shard], labels=labels)[0].logits
                return len(seen) == 2 and seen[1].equal(ours) and ours.allclose(whole[shard], 1e-4, 1e-5)
            except (RuntimeError, ValueError, IndexError, _UnfitError):
                return False

    def transform(self, with_loss: bool) -> Transform | str:
        """Returns the scale and the cap of the logits, or a phrase for what else the model does to them."""
        with isolated(self.device, self.op):
            try:
                for buffer in self.skeleton.root.buffers(recurse=False):  # reveals logits that depend on a buffer
                    buffer.requires_grad_(buffer.is_floating_point())
                transform = self._measure()
                for self.skeleton.root.training in (False, True):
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
            if skeleton.originals[module] is self.conversion.heads[0].module:
                made.append(make(forward(*args, **kwargs).shape))
                return made[-1].clone()
            is_layer = isinstance(module, compat.decoder_layer())
            if not (is_layer or (len(skeleton.stack) == 2 and isinstance(module, compat.pretrained_model()))):
                return forward(*args, **kwargs)
            if (key := type(module) if is_layer else module) not in self.outputs:
                self.outputs[key] = forward(*args, **kwargs)
            return self.outputs[key]

        output = skeleton.run(observe, **skeleton.tokens(), **more)
        _expect(len(made) == 1, f"calls its head {len(made)} times")
        return output, made[0]

    @contextlib.contextmanager
    def _with_loss(self, function: Callable[..., Tensor]) -> Iterator[None]:
        root = self.skeleton.root
        stock, root.loss_function = root.loss_function, function
        yield
        root.loss_function = stock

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
        self._run(_placeholder)  # the model's code must take the placeholder's shape without an error

    def _check_loss(self, transform: Transform) -> None:
        """With placeholder logits and our loss, the model's other outputs must be the same, and not depend on them."""
        labels, calls = self.skeleton.tokens()["input_ids"].index_fill(1, torch.tensor([2]), -100), []
        expected, given = self._run(self._noise, labels=labels)

        def ours(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(labels)
            return F.cross_entropy(transform.of(given)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).float()

        with self._with_loss(ours):
            actual, placeholder = self._run(lambda shape: _placeholder(shape).requires_grad_(), labels=labels)
        _expect(len(calls) == 1 and calls[0].equal(labels), "does not leave its labels to loss_function")
        _expect(_close(actual.loss, expected.loss), "has another loss than the next token's cross-entropy")
        for name, value in expected.items():
            if isinstance(value, Tensor) and name != "logits":
                if actual[name].requires_grad:
                    actual[name].sum().backward(inputs=[placeholder], retain_graph=True)
                _expect(_close(actual[name], value) and placeholder.grad is None, f"reads its logits for its {name}")
