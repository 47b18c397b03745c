"""Finds out what a language model's own code does after its head, by running a skeleton on logits that we choose."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp.derive import trace
from fusedtp.derive.skeleton import Skeleton, apart
from fusedtp.hf import compat
from fusedtp.hf.lm.placeholder_logits import CLASSES, Transform

_TINY, _HUGE = 2.0**-30, 2.0**60


class _UnfitError(Exception):
    pass


def _expect(fits: Any, otherwise: str) -> None:
    if not fits:
        raise _UnfitError(otherwise)


def _close(actual: Any, expected: Tensor) -> bool:
    alike = isinstance(actual, Tensor) and actual.shape == expected.shape
    return alike and actual.double().allclose(expected.double(), 1e-5, 1e-9)


def probe(
    model: nn.Module, head: nn.Module, converted: Container[nn.Module], device: torch.device, with_loss: bool
) -> Transform | str:
    """The scale and the cap, or what the model does that they cannot express."""
    with apart(device, f"parallelize ({type(model).__name__})"):
        try:
            trial = _Trial(Skeleton(model, device, lambda _, linear: linear in converted), head)
            transform = trial.measure()
            for trial.skeleton.root.training in (False, True):
                trial.check_logits(transform)
                if with_loss:
                    trial.check_loss(transform)
        except _UnfitError as reason:
            return str(reason)
        except Exception as error:
            return f"raised {type(error).__name__} in a trial without its own logits: {error}"
    return transform


class _Trial:
    def __init__(self, skeleton: Skeleton, head: nn.Module) -> None:
        self.skeleton, self.head = skeleton, head
        self.inputs, self.kept = trace.tokens(self.skeleton), {}  # type: Any, Any
        self.skeleton.root.eval()
        self.skeleton.settle_patches(**self.inputs)
        for buffer in self.skeleton.root.buffers(recurse=False):
            buffer.requires_grad_(buffer.is_floating_point())

    def run(self, make: Callable[[torch.Size], Tensor], **more: Any) -> tuple[Any, Tensor]:
        """Its output, and the logits that its head gave. Each inner model and each kind of layer runs only once."""
        skeleton, made = self.skeleton, []

        def observe(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            if skeleton.originals[module] is self.head:
                made.append(make(forward(*args, **kwargs).shape))
                return made[-1].clone()
            is_layer = isinstance(module, compat.decoder_layer())
            if not (is_layer or (len(skeleton.stack) == 2 and isinstance(module, compat.pretrained_model()))):
                return forward(*args, **kwargs)
            if (key := type(module) if is_layer else module) not in self.kept:
                self.kept[key] = forward(*args, **kwargs)
            return self.kept[key]

        output = skeleton.run(observe, **self.inputs, **more)
        _expect(len(made) == 1, f"calls its head {len(made)} times")
        return output, made[0]

    def noise(self, shape: torch.Size) -> Tensor:
        return self.skeleton.noise.dense(shape).double()

    def measure(self) -> Transform:
        def extremes(shape: torch.Size) -> Tensor:
            return torch.full(shape, _TINY, dtype=torch.float64).index_fill(0, torch.tensor([1]), _HUGE)

        output, given = self.run(extremes)
        _expect(output.logits.shape == given.shape, "changes the shape of its logits")
        tiny, huge = (row.flatten()[0].item() for row in output.logits)
        return Transform(tiny / _TINY, abs(huge) if abs(huge) < abs(tiny) / _TINY * _HUGE / 2 else None)

    def check_logits(self, transform: Transform) -> None:
        def all_sizes(shape: torch.Size) -> Tensor:
            sizes = torch.logspace(-3, 4, shape[:-1].numel(), dtype=torch.float64).view(*shape[:-1], 1)
            return self.noise(shape) * sizes

        output, given = self.run(all_sizes)
        _expect(not output.logits.requires_grad, "changes its logits by another tensor")
        _expect(_close(output.logits, transform.of(given)), "does more to its logits than scale and cap them")
        self.run(lambda shape: torch.zeros(*shape[:-1], CLASSES))

    def check_loss(self, transform: Transform) -> None:
        """With a stand-in and our loss, all its other outputs must be the same, and owe nothing to the logits."""
        root, labels = self.skeleton.root, self.inputs["input_ids"].index_fill(1, torch.tensor([2]), -100)
        expected, given = self.run(self.noise, labels=labels)
        stock, calls = root.loss_function, []

        def ours(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(labels)
            return F.cross_entropy(transform.of(given)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).float()

        root.loss_function = ours
        actual, stand_in = self.run(lambda shape: torch.zeros(*shape[:-1], CLASSES, requires_grad=True), labels=labels)
        root.loss_function = stock
        _expect(len(calls) == 1 and calls[0].equal(labels), "does not leave its labels to loss_function")
        _expect(_close(actual.loss, expected.loss), "has another loss than the next token's cross-entropy")
        for name, value in expected.items():
            if isinstance(value, Tensor) and name != "logits":
                reads = (
                    actual[name].requires_grad
                    and torch.autograd.grad(actual[name].sum(), stand_in, retain_graph=True, allow_unused=True)[0]
                    is not None
                )
                _expect(_close(actual[name], value) and not reads, f"reads its logits for its {name}")
