"""One dense forward pass of a skeleton, with what went into each module and what came out."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import random
from fusedtp.derive.skeleton import Skeleton, ThinExperts
from fusedtp.hf import compat

BATCH, LENGTH = 2, 5


@dataclass(eq=False)
class Call:
    module: Any
    caller: Call | None
    inputs: list[Any]  # its first argument, or an expert's three
    reads_input: bool  # that is its caller's first argument
    per_sample: list[str]  # its other arguments that have a batch dimension
    empty: list[str]  # the arguments that it was given as None
    output: Any = None  # the first
    children: list[Call] = field(default_factory=list)


def leading(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], count: int = 1) -> list[Any]:
    """The first arguments, however they were passed."""
    return list(args[:count]) if len(args) >= count else [*named(forward, args, kwargs, every=True).values()][:count]


def named(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], every: bool = False) -> dict[str, Any]:
    names = list(inspect.signature(forward).parameters)
    return (dict.fromkeys(names) if every else {}) | dict(zip(names, args, strict=False)) | kwargs


def first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def _kept(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else None


def tokens(skeleton: Skeleton) -> dict[str, Any]:
    """The samples differ in their padding and positions, so that all that may differ between samples does."""
    device, rows = skeleton.noise.device, skeleton.root.config.get_text_config().vocab_size
    with contextlib.suppress(AttributeError, NotImplementedError):
        rows = min(rows, skeleton.root.get_input_embeddings().num_embeddings)
    ids = torch.arange(1, BATCH * LENGTH + 1, device=device).view(BATCH, LENGTH) * 7 % rows
    mask = torch.ones_like(ids)
    mask[-1, -1] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False, "return_dict": True}
    positions = torch.arange(LENGTH, device=device) + torch.arange(BATCH, device=device)[:, None]
    return inputs | (
        {"position_ids": positions} if "position_ids" in named(skeleton.root.forward, (), {}, True) else {}
    )


class Trace:
    """It is taken in training mode, unless the model then draws random numbers."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.generator = random.default_generator(skeleton.noise.device)
        self.recordable = [key for key in compat.recordable(skeleton.root) if "attentions" not in key]
        self.inputs = tokens(skeleton) | {f"output_{key}": True for key in self.recordable}
        self.inputs["output_attentions"] = False
        if "token_type_ids" in named(skeleton.root.forward, (), {}, True):
            kinds = getattr(skeleton.root.config, "type_vocab_size", None) or 2
            self.inputs["token_type_ids"] = self.inputs["input_ids"] % min(kinds, 2)
        skeleton.settle_patches(**self.inputs)
        buffers = {name: buffer.clone() for name, buffer in skeleton.root.named_buffers()}
        self._record(skeleton, training=True)
        self.drawers = self.drawing
        self.updated = [  # the modules whose buffers training changes
            name.rpartition(".")[0]
            for name, buffer in skeleton.root.named_buffers()
            if name in buffers and not torch.equal(buffer, buffers[name])
        ]
        if self.drawers or self.updated:
            self._record(skeleton, training=False)

    @torch.no_grad()
    def _record(self, skeleton: Skeleton, training: bool) -> None:
        self.calls: dict[nn.Module, list[Call]] = {}
        self.running: list[tuple[Call, Any]] = []
        self.drawing: list[tuple[Call, int]] = []  # each call that drew, and how many of its children had run
        self.state = self._state()
        skeleton.root.train(training)
        self.output = skeleton.run(self._observe, **self.inputs)

    def _state(self) -> list[bytes]:
        return [each.get_state().numpy().tobytes() for each in {self.generator, torch.default_generator}]

    def _note_draws(self) -> None:
        if self.running and (state := self._state()) != self.state:
            self.state = state
            self.drawing.append((self.running[-1][0], len(self.running[-1][0].children)))

    def _observe(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_draws()
        inputs = leading(forward, args, kwargs, 3 if isinstance(module, ThinExperts) else 1) or [None]
        caller, given = self.running[-1] if self.running else (None, None)
        others = list(named(forward, args, kwargs).items()) if len(args) + len(kwargs) > 1 else []
        per_sample = [
            name
            for name, value in others
            if value is not inputs[0] and isinstance(value, Tensor | tuple)
            if any(each.shape[:1] == (BATCH,) for each in _compat.tensors_in(value))
        ]
        empty = [name for name, value in others if value is None]
        call = Call(module, caller, list(map(_kept, inputs)), inputs[0] is given, per_sample, empty)
        self.calls.setdefault(module, []).append(call)
        if caller:
            caller.children.append(call)
        self.running.append((call, inputs[0]))
        output = forward(*args, **kwargs)
        self._note_draws()
        self.running.pop()
        call.output = _kept(first(output))
        return output
