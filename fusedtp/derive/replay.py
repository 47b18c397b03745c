"""Tries a split on a skeleton, as one rank would run it, with no other rank.

Wherever one of our layers would be, the value that arrives must be this rank's part of the traced value, and the rank's
part of the traced output is passed on. That shows the model's own code between those layers to work on shards. Each
output also starts a new autograd graph. A graph that joins whole tensors with shards is refused, since its gradient
would need an all-reduce that nothing makes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Span
from fusedtp._core.wrappers import Arguments, replaced
from fusedtp.derive.candidates import Candidate
from fusedtp.derive.mixers import fuses_linears
from fusedtp.derive.shares import HeadShare, own_part
from fusedtp.derive.skeleton import Skeleton
from fusedtp.derive.trace import Call, Trace, by_name, first, keeping, leading, tensors_of
from fusedtp.plan import Block

_TOLERANCE = 2e-4  # relative to a tensor's largest element, in float32
_ALL = slice(None)
TURNS = 3  # a rank's tokens may be the end of the sequence, its start, or none

# Given a model's arguments and a function from a length to a rank's tokens, returns that rank's part of the arguments
# that go with the tokens. It calls its last argument on each whole tensor whose gradient then needs a sum.
OwnInputs = Callable[[dict[str, Any], Callable[[int], slice], Callable[[Tensor], Tensor]], dict[str, Any]]


class Mismatch(Exception):
    """The model's code did not give this rank's part of the traced value."""


class Choice(NamedTuple):
    """A way to split the whole model, in terms of a skeleton's modules."""

    ends: tuple[nn.Module, nn.Module] | None  # the modules with Split and Gather, or None for whole activations
    layers: set[nn.Module]
    norms: set[nn.Module]
    experts: set[nn.Module]
    blocks: dict[nn.Module, Candidate]
    whole: set[nn.Module]  # the layers' children that run whole, on gathered tokens
    shape: tuple[int, ...]  # the batch size and the length of the activations between the layers


class View(NamedTuple):
    """The part of a tensor that the rank has."""

    varies: bool = False  # whether the ranks hold different parts, so that a parameter's gradient needs a sum
    shape: tuple[int, ...] = ()  # the whole batch size and length
    samples: slice = _ALL
    tokens: slice = _ALL
    features: Sequence[Span] | str = "all"
    reordered: bool = False  # the rows come in another order, as flattened tokens do after an all-gather

    def but(self, features: Sequence[Span] | str = "all", reordered: bool = False) -> View:
        return View(self.varies, self.shape, self.samples, self.tokens, features, self.reordered or reordered)

    def of(self, whole: Tensor) -> Tensor:
        if (self.samples, self.tokens) != (_ALL, _ALL):
            if whole.shape[:1] == (math.prod(self.shape),) and self.samples == _ALL:
                whole = whole.unflatten(0, self.shape)[:, self.tokens].flatten(0, 1)
            elif whole.shape[:2] == self.shape:
                whole = whole[self.samples, self.tokens]
            else:
                raise Mismatch(f"a tensor of shape {list(whole.shape)} does not start with the batch and the sequence")
        if not isinstance(self.features, str):
            whole = torch.cat([whole.narrow(-1, *span) for span in self.features], -1)
        elif self.features == "half":
            whole = whole[..., whole.shape[-1] // 2 :]
        return whole.flip(0) if self.reordered else whole


class Replay:
    """One pass as the rank with coordinate `rank` along the inner features. `turn` picks its share of the tokens.

    After a run, `varies` tells for each used parameter whether it met shards, and `refused` names the recorded outputs
    that cannot be gathered. After a failure, `path` holds the modules that were running, the innermost first, and
    `open` the module whose column linears had run but not its row linear.
    """

    def __init__(self, skeleton: Skeleton, trace: Trace, scheme: Scheme, choice: Choice, turn: int, rank: int) -> None:
        self.skeleton, self.trace, self.choice = skeleton, trace, choice
        self.parts, self.rank = scheme.comm.topology.size(*scheme.inner.features), rank
        self.calls = {module: iter(calls) for module, calls in trace.calls.items()}
        self.varies: dict[Tensor, bool] = {}
        self.refused: set[str] = set()
        self.path: list[nn.Module] = []
        # The autograd nodes already checked, for shards (True) and whole tensors (False), so that none is walked twice.
        self.passed: dict[bool, set[Any]] = {False: set(), True: set()}
        self.linears: dict[nn.Module, Callable[[Any, Call], Tensor]] = {}
        self.open: nn.Module | None = None
        self.shown: tuple[Tensor, ...] = ()  # the placeholder of the running block's input, and that input
        # The modules that get a Block, each with the module that holds all of its linears.
        self.openers = {m.get_submodule(each.at): m for m, each in choice.blocks.items() if each.at is not None}
        outer, inner, one = scheme.outer, scheme.inner, slice(1, 2)
        self.inner, self.outer = View(bool(inner.axes), choice.shape, one if inner.batch else _ALL), View()
        if choice.ends:
            cut = choice.shape[1] // 2 | 1  # odd, so that code which works on pairs of tokens fails
            tokens = (slice(cut, None), slice(0, cut), slice(0, 0))[turn % TURNS] if outer.sequence else _ALL
            features = "half" if outer.features else "all"
            self.outer = View(bool(outer.axes), choice.shape, one if outer.batch else _ALL, tokens, features)
        for module, candidate in choice.blocks.items():
            self._replace_linears(module, candidate)

    def run(self, recorded: Mapping[str, bool], own_inputs: OwnInputs) -> None:
        """Raises if the split is wrong. The arguments are those of `Hints`."""
        self.skeleton.root.train(self.trace.training)
        inputs = {name: self._learned(name, value) for name, value in self.trace.inputs.items()}
        if self.outer.tokens != _ALL:
            inputs |= own_inputs(
                inputs, lambda _: self.outer.tokens, lambda whole: self._give(whole, View(varies=True))
            )
        with contextlib.ExitStack() as stack:
            # Only the graph's edges are read, so it need not save tensors, such as a scan's large states.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
            if self.choice.ends:  # a pre-hook does the split, so that the hooks that record outputs get shards
                stack.enter_context(self.choice.ends[0].register_forward_pre_hook(self._split, with_kwargs=True))
            output = by_name(self.skeleton.run(self._observe, **inputs))
        for key, dense in self.trace.output.items():
            try:
                depth = 3 * self.skeleton.watches(self.skeleton.root)
                pairs = zip(tensors_of(output[key], depth), tensors_of(dense, depth), strict=True)
                for index, (ours, theirs) in enumerate(pairs):
                    # The first layer's input is recorded whole, and so is the gathered output.
                    starts = not index and hasattr(ours, "fusedtp_whole")
                    split = key in recorded and not (starts or hasattr(ours, "fusedtp_gathered"))
                    split = split and ours is not next(iter(output.values()))
                    self._expect(ours, theirs, self.outer if split else View())
            except Mismatch:
                if recorded.get(key, True):
                    raise
                self.refused.add(key)

    def _learned(self, name: str, value: Any) -> Any:
        """In a real call, any input of floats may need a gradient. Only a mask is taken to need none."""
        if name.endswith("mask"):
            return value
        return _compat.map_tensors(lambda x: self._give(x, View()) if x.is_floating_point() else x, value)

    def _compare(self, value: Any, whole: Any, view: View) -> None:
        if not isinstance(value, Tensor) or whole is None:
            raise Mismatch(f"expected a tensor, got {type(value).__name__}")
        wanted = view.of(whole)
        if value.shape != wanted.shape:
            raise Mismatch(f"expected shape {list(wanted.shape)}, got {list(value.shape)}")
        limit = _TOLERANCE * float(whole.nan_to_num(0, 0, 0).abs().max()) if whole.is_floating_point() else 0
        if not torch.allclose(value.detach(), wanted, rtol=0, atol=limit):
            raise Mismatch("its result on a part is no part of its whole result")

    def _expect(self, value: Any, whole: Any, view: View) -> None:
        """Checks the value, and that all the leaves of its graph are whole or that all are shards."""
        self._compare(value, whole, view)
        pending = [torch.autograd.graph.get_gradient_edge(value).node] if value.requires_grad else []
        seen, passed = set[Any](), self.passed[view.varies]
        while pending:
            node: Any = pending.pop()
            if node is None or node in seen or node in passed:
                continue
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                known = self.varies.setdefault(leaf, view.varies) if isinstance(leaf, nn.Parameter) else leaf.varies
                if known != view.varies:
                    raise Mismatch("a tensor that has a gradient is used both whole and on parts")
            pending += [parent for parent, _ in node.next_functions]
        passed |= seen

    def _give(self, whole: Tensor, view: View) -> Tensor:
        """Returns the rank's part of a traced value, as the start of a new graph."""
        leaf: Any = view.of(whole).detach().requires_grad_()
        leaf.varies = view.varies
        return leaf.clone(memory_format=torch.contiguous_format)

    def _move(self, value: Any, whole: Tensor, old: View, new: View) -> Tensor:
        self._expect(value, whole, old)
        return self._give(whole, new)

    def _split(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, whole = leading(module, args, kwargs)[0], self.trace.calls[module][0].inputs[0]
        x.fusedtp_whole = True
        return _with_input(module, args, kwargs, self._move(x, whole, View(), self.outer))

    def _observe(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def checked(*args: Any, **kwargs: Any) -> Any:
            output, kept = keeping(self.skeleton, module, lambda: forward(*args, **kwargs))
            for ours, theirs in zip(kept, call.kept, strict=True):
                self._expect(ours, theirs, View())
            return output

        try:
            call = next(self.calls[module])
            return self._step(call, checked, args, kwargs)
        except Exception:
            self.path.append(module)
            raise

    def _step(self, call: Call, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, choice, outer = call.module, self.choice, self.outer
        given = leading(module, args, kwargs)
        if module in self.linears:
            return self.linears[module](given, call)
        if module in choice.norms or module in choice.experts:
            for value, dense in zip(given, call.inputs, strict=True):
                if dense is not None:
                    self._expect(value, dense, outer)
            output = self._give(call.output, outer)
        elif module in self.openers:
            output = self._run_block(call, forward, args, kwargs)
        elif module in choice.whole:
            args, kwargs = _with_input(module, args, kwargs, self._move(given[0], call.inputs[0], outer, View()))
            output = forward(*args, **kwargs)
            output = _with_first(output, self._move(first(output), call.output, View(), outer))
        else:
            output = forward(*args, **kwargs)
        in_layer = call.caller and call.caller.module in choice.layers and not self.open
        if (in_layer or module in choice.layers) and getattr(call.output, "shape", ())[:2] == choice.shape:
            self._compare(first(output), call.output, outer)  # so that a failure names the module at fault
        if choice.ends and module is choice.ends[1]:
            output = _with_first(output, self._move(first(output), call.output, outer, View()))
            first(output).fusedtp_gathered = True
        return output

    def _inner_view(self, block: Block | None) -> View:
        return self.inner.but(reordered=bool(block and block.flat) and self.outer.varies)

    def _replace_linears(self, module: nn.Module, candidate: Candidate) -> None:
        """Makes each split linear of the module check its input, and return this rank's part of its traced output."""
        block, inner = candidate.block, self._inner_view(candidate.block)

        def replace(name: str, old: View | None, new: View) -> None:
            def run(values: list[Any], each: Call) -> Tensor:
                self.open = module
                if old is self.outer and old.varies and values[0].dim() < 3:
                    raise Mismatch(f"{name} reads flattened tokens, which are no equal parts of one tensor")
                if old is not None:
                    for value, dense in zip(values, each.inputs, strict=True):  # a norm may also take a gate
                        self._expect(value, dense, old)
                elif not any(values[0] is shown for shown in self.shown):
                    raise Mismatch(f"{name} does not read the module's input")
                self.open = None if name == row and candidate.at != "" else module
                return self._give(each.output, new)

            self.linears[module.get_submodule(name)] = run

        views = {name: inner.but(features=own) for name, own in candidate.spans(self.parts, self.rank).items()}
        *columns, row = views
        for name in columns:
            reads = block and name.removeprefix(f"{candidate.at}.") in block.reads
            replace(name, None if reads else inner if block else self.outer, views[name])
        for name, column in candidate.norms.items():
            replace(name, views[column], views[column])
        replace(row, views[row], self.outer)

    def _run_block(self, call: Call, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an attention or MLP with the arguments and attributes that it would have on this rank."""
        module, self.open = call.module, self.openers[call.module]
        candidate, given = self.choice.blocks[self.open], leading(module, args, kwargs)[0]
        block, spans = candidate.block, candidate.spans(self.parts, self.rank)
        inner, (column, *_, row) = self._inner_view(block), spans
        shown = self._move(given, call.inputs[0], self.outer, inner)
        if not (block.gather_input or block.narrow_input or block.context or self.outer.varies):
            shown = given  # it is whole, so the module may also use it as a residual
        elif not block.gather_input:
            own = sum(length for _, length in spans[column]) * shown.shape[-1] // candidate.linears[column][1]
            shown = shown.new_full((), torch.nan).expand(
                *shown.shape[:-1], own if block.narrow_input else shown.shape[-1]
            )
        self.shown = shown, given
        arguments, (args, kwargs) = Arguments(module), _with_input(module, args, kwargs, shown)
        for name in block.context:
            value = arguments.get((args, kwargs), name)
            args, kwargs = arguments.put((args, kwargs), name, self._move(value, value.detach(), View(), inner))
        for name in block.per_sample if inner.samples != _ALL else ():
            if (value := arguments.get((args, kwargs), name)) is not None:
                args, kwargs = arguments.put((args, kwargs), name, _samples(value, inner.samples))

        heads = HeadShare(candidate.linears.values(), self.parts, self.rank)
        counts = heads.attributes(module, block.rescale, spans[row], candidate.linears[row][1])
        with contextlib.ExitStack() as changes:
            changes.enter_context(mock.patch.dict(vars(module), counts))
            for (owner, name), cut in heads.parts_of(module, block).items():
                changes.enter_context(replaced(owner, name, own_part(owner, getattr(owner, name), cut)))
            if fuses_linears(module, self.skeleton):  # see `Unfused`
                if any(each.module is module for each, _ in self.trace.draws):
                    raise Mismatch("it has a fused path in training, and a dropout of its own")
                changes.enter_context(replaced(module, "training", False))
            output = forward(*args, **kwargs)
        if not candidate.at and isinstance(call.output, Tensor):
            self._expect(first(output), call.output, self.outer)  # so that a failure names the module at fault
        self.open = self.open if candidate.at else None
        return output


def _samples(value: Any, samples: slice) -> Any:
    if isinstance(value, tuple):
        return tuple(_samples(each, samples) for each in value)
    return value if value is None or len(value) == 1 else value[samples]


def _with_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], value: Tensor) -> Any:
    arguments = Arguments(module)
    return arguments.put((args, kwargs), arguments.names[0], value)


def _with_first(output: Any, value: Tensor) -> Any:
    return (value, *output[1:]) if isinstance(output, tuple) else value
