"""Runs one dense forward pass of a skeleton, and records what went into each module and what came out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import random
from fusedtp._core.wrappers import Arguments
from fusedtp.derive.repeats import LayerKinds
from fusedtp.derive.skeleton import Skeleton, ThinExperts, attributes
from fusedtp.nn.probe import takes_gate


@dataclass(eq=False)
class Call:
    module: Any
    caller: Any  # the call during which it was made, or None for the model's own
    inputs: list[Any]  # its first argument. Also a norm's gate, or the router's choices and weights for experts
    sources: dict[Call, str]  # the running calls that were given its first argument too, and under which name
    per_sample: tuple[str, ...]  # its other arguments that have a batch dimension
    empty: list[str]  # the arguments that it was given as None
    output: Any = None  # the first, if it returns several
    kept: list[Tensor] = field(default_factory=list)  # see `keeping`
    children: list[Call] = field(default_factory=list)

    def reads_input_of(self, other: Call) -> bool:
        return other in self.sources and self.sources[other] == Arguments(other.module).names[0]

    def below(self) -> Iterator[Call]:
        """Yields the calls that were made during this one, in their order."""
        for child in self.children:
            yield child
            yield from child.below()


def leading(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments of a call that `Call.inputs` records."""
    arguments, count = Arguments(module), 3 if isinstance(module, ThinExperts) else 1 + takes_gate(module)
    return [arguments.get((args, kwargs), name) for name in arguments.names[:count]] or [None]


def first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def by_name(output: Any) -> Mapping[str, Any]:
    return output if isinstance(output, Mapping) else {"output": output}


def tensors_of(value: Any, depth: int) -> list[Tensor]:
    """Returns the tensors in containers, and down to this depth in the attributes of objects such as dataclasses."""
    found = []
    for leaf in _compat.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif depth and not callable(leaf):
            names = [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())]
            found += tensors_of([getattr(leaf, name, None) for name in names], depth - 1)
    return found


def keeping(skeleton: Skeleton, module: nn.Module, call: Callable[[], Any]) -> tuple[Any, list[Tensor]]:
    """Returns the result of the module's call, and the tensors that it left in attributes, such as a router's loss."""
    if not skeleton.watches(module):
        return call(), []
    before, output = set(tensors_of(attributes(module), 1)), call()
    return output, [x for x in tensors_of(attributes(module), 1) if x not in before]


def _kept(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else None


class Trace:
    """The pass runs in training mode without dropout. If the model still draws random numbers or changes its buffers,
    it runs in evaluation mode.

    `same_as` maps each module of a skipped layer to its counterpart in an earlier layer of the same kind.
    """

    def __init__(self, skeleton: Skeleton, inputs: dict[str, Any], notes: Callable[[nn.Module], object]) -> None:
        self.skeleton, self.generator, self.inputs = skeleton, random.default_generator(skeleton.noise.device), inputs
        self.batch = _compat.tensors_in(inputs)[0].shape[:1]
        skeleton.drop_unusable_patches(**inputs)
        buffers = {name: buffer.clone() for name, buffer in skeleton.root.named_buffers()}
        kinds, state = LayerKinds(skeleton, notes), self._state()
        kinds.record(inputs, training=True)
        changed = [name for name, t in skeleton.root.named_buffers() if name in buffers and not t.equal(buffers[name])]
        self.updated = [name.rpartition(".")[0] for name in changed]  # the modules whose buffers training changes
        repeatable = state == self._state() and not self.updated
        kinds.record(inputs, training=False)
        self.same_as = kinds.skip_repeats()
        self._record(training=True)
        self.draws = self.drawing  # in training: each call that drew random numbers, and how many children it had run
        skeleton.has_dropout = False
        if not repeatable:
            self._record(training=True)
        self.noisy = [call.module for call, _ in self.drawing]  # the modules that draw for something other than dropout
        if self.noisy or self.updated:
            self._record(training=False)
        self.in_evaluation = copy.copy(self)  # the same pass in that mode, in which the model may take other paths
        if self.training:
            self.in_evaluation._record(training=False)

    @torch.no_grad()
    def _record(self, training: bool) -> None:
        self.calls: dict[nn.Module, list[Call]] = {}
        self.running: list[tuple[Call, dict[str, Any]]] = []  # each running call, with its arguments
        self.drawing: list[tuple[Call, int]] = []
        self.state, self.training = self._state(), training
        self.skeleton.root.train(training)
        self.output = by_name(self.skeleton.run(self._observe, **self.inputs))

    def _state(self) -> list[bytes]:
        return [each.get_state().numpy().tobytes() for each in (self.generator, torch.default_generator)]

    def _note_draws(self) -> None:
        if self.running and (state := self._state()) != self.state:
            self.state = state
            self.drawing.append((self.running[-1][0], len(self.running[-1][0].children)))

    def _has_batch(self, value: Any) -> bool:
        return isinstance(value, Tensor | tuple) and any(x.shape[:1] == self.batch for x in _compat.tensors_in(value))

    def _observe(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_draws()
        inputs = leading(module, args, kwargs)
        caller, arguments = self.running[-1][0] if self.running else None, Arguments(module)
        named = dict.fromkeys(arguments.names[:1]) | arguments.named((args, kwargs))
        empty = [name for name, value in named.items() if value is None]
        per_sample = tuple(
            name
            for name, value in named.items()
            if (name in empty and name.endswith("mask")) or (value is not inputs[0] and self._has_batch(value))
        )
        sources = {  # a tensor that was passed twice goes by its first name
            outer: name for outer, given in self.running for name in reversed(given) if given[name] is inputs[0]
        }
        call = Call(module, caller, list(map(_kept, inputs)), sources, per_sample, empty)
        self.calls.setdefault(module, []).append(call)
        if caller:
            caller.children.append(call)
        self.running.append((call, named))
        output, call.kept = keeping(self.skeleton, module, lambda: forward(*args, **kwargs))
        self._note_draws()
        self.running.pop()
        call.output = _kept(first(output))
        return output
