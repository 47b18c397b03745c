"""Tries a split on a skeleton, as one rank would run it, with no other rank.

Wherever a layer of ours would stand, the value that arrives must be this rank's part of the traced one, and its part of
the traced output is passed on. So the model's own code between those places is shown to work on parts. Each of them
also starts a new autograd graph. A graph that joins whole tensors with parts would need a sum that nobody makes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Span
from fusedtp.derive.skeleton import Skeleton, ThinExperts
from fusedtp.derive.trace import BATCH, LENGTH, Call, Trace, first, leading, named
from fusedtp.hf.entries import Deal

_TOLERANCE = 2e-4  # of the largest element, in float32
_ALL = slice(None)
TOKEN_SHARES = (slice(3, LENGTH), slice(0, 3), slice(0, 0))  # a rank has no token of a sequence that is too short


class Mismatch(Exception):
    pass


@dataclass
class Choice:
    """A split, by the modules of a skeleton."""

    ends: tuple[nn.Module, nn.Module] | None  # where activations are split and gathered. None: they stay whole
    layers: set[nn.Module]
    norms: set[nn.Module]
    experts: set[nn.Module]
    deals: dict[nn.Module, Deal] = field(default_factory=dict)
    whole: set[nn.Module] = field(default_factory=set)


class View(NamedTuple):
    """The part of a tensor that the rank has."""

    varies: bool = False  # its gradient differs between ranks
    samples: slice = _ALL
    tokens: slice = _ALL
    features: Sequence[Span] | str = "all"
    reordered: bool = False

    def but(self, features: Any = "all", reordered: bool = False) -> View:
        return View(self.varies, self.samples, self.tokens, features, self.reordered or reordered)

    def of(self, whole: Tensor) -> Tensor:
        if (self.samples, self.tokens) != (_ALL, _ALL):
            if whole.shape[:1] == (BATCH * LENGTH,) and self.samples == _ALL:
                whole = whole.unflatten(0, (BATCH, LENGTH))[:, self.tokens].flatten(0, 1)
            elif whole.shape[:2] == (BATCH, LENGTH):
                whole = whole[self.samples, self.tokens]
            else:
                raise Mismatch(f"a tensor of shape {list(whole.shape)} does not start with the batch and the sequence")
        if not isinstance(self.features, str):
            whole = torch.cat([whole.narrow(-1, *span) for span in self.features], -1)
        elif self.features == "half":
            whole = whole[..., whole.shape[-1] // 2 :]
        return whole.flip(0) if self.reordered else whole


class Replay:
    """After a run, `varies` tells for each parameter that it used whether it met parts, and `refused` has the outputs
    that cannot be put together. After a failure, `path` has the modules that were running, the innermost first."""

    def __init__(self, skeleton: Skeleton, trace: Trace, scheme: Scheme, choice: Choice, turn: int, place: int) -> None:
        self.skeleton, self.trace, self.choice, self.coordinate = skeleton, trace, choice, place
        self.calls = {module: iter(calls) for module, calls in trace.calls.items()}
        self.varies: dict[Tensor, bool] = {}
        self.refused: set[str] = set()
        self.path: list[nn.Module] = []
        # The autograd nodes that have passed, by `View.varies`. Each layer's graph holds all the layers before it.
        self.passed: dict[bool, set[Any]] = {False: set(), True: set()}
        self.linears: dict[nn.Module, Callable[[Any, Call], Tensor]] = {}
        outer, inner, one = scheme.outer, scheme.inner, slice(1, 2)
        self.inner, self.outer = View(bool(inner.axes), one if inner.batch else _ALL), View()
        if choice.ends:
            tokens = TOKEN_SHARES[turn % len(TOKEN_SHARES)] if outer.sequence else _ALL
            self.outer = View(
                bool(outer.axes), one if outer.batch else _ALL, tokens, "half" if outer.features else "all"
            )

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            if self.choice.ends:  # as a hook, so that the model's own hooks see what they will see
                stack.enter_context(self.choice.ends[0].register_forward_pre_hook(self._split, with_kwargs=True))
            output = self.skeleton.run(self._observe, **self.trace.inputs)
        for key, dense in self.trace.output.items():
            try:
                pairs = zip(*map(_compat.tensors_in, (output[key], dense)), strict=True)
                for index, (ours, theirs) in enumerate(pairs):
                    starts = key == "hidden_states" and not index and hasattr(ours, "fusedtp_whole")
                    split = key in self.trace.recordable and not starts and ours is not output[0]
                    self._expect(ours, theirs, self.outer if split else View())
            except Mismatch:
                if key not in self.trace.recordable or key == "router_logits":  # the loss may need those
                    raise
                self.refused.add(key)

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
        leaf: Any = view.of(whole).detach().requires_grad_()
        leaf.varies = view.varies
        return leaf.clone(memory_format=torch.contiguous_format)

    def _move(self, value: Any, whole: Tensor, old: View, new: View) -> Tensor:
        self._expect(value, whole, old)
        return self._give(whole, new)

    def _split(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, x = next(iter(named(module.forward, args, kwargs, every=True).items()))
        x.fusedtp_whole, part = True, self._move(x, self.trace.calls[module][0].inputs[0], View(), self.outer)
        return ((part, *args[1:]), kwargs) if args else (args, kwargs | {name: part})

    def _observe(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._step(next(self.calls[module]), forward, args, kwargs)
        except Exception:
            self.path.append(module)
            raise

    def _step(self, call: Call, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, choice, outer = call.module, self.choice, self.outer
        gather = choice.ends and choice.ends[1]
        given = leading(forward, args, kwargs, 3 if isinstance(module, ThinExperts) else 1) or [None]
        x, whole = given[0], call.inputs[0]

        def proceed(value: Any, **changes: Any) -> Any:
            if args and not changes:
                return forward(value, *args[1:], **kwargs)
            if not args and value is given[0] and not changes:
                return forward(**kwargs)
            name = next(iter(named(forward, (), {}, every=True)))
            return forward(**named(forward, args, kwargs) | changes | {name: value})

        if module in self.linears:
            return self.linears[module](x, call)
        if module in choice.norms:
            self._expect(x, whole, outer)
            output = self._give(call.output, outer)
        elif module in choice.experts:
            for value, dense in zip(given, call.inputs, strict=True):
                if dense is not None:
                    self._expect(value, dense, outer)
            output = self._give(call.output, outer)
        elif module in choice.deals:
            with self._dealt(call, x, named(forward, args, kwargs)) as (x, changes):
                output = proceed(x, **changes)
        elif module in choice.whole:
            output = proceed(self._move(x, whole, outer, View()))
            output = _with_first(output, self._move(first(output), call.output, View(), outer))
        else:
            output = proceed(x)
        in_layer = call.caller and call.caller.module in choice.layers
        if (in_layer or module in choice.layers) and getattr(call.output, "shape", ())[:2] == (BATCH, LENGTH):
            self._compare(first(output), call.output, outer)  # so that the right module is blamed
        if module is gather:
            output = _with_first(output, self._move(first(output), call.output, outer, View()))
        return output

    @contextlib.contextmanager
    def _dealt(self, call: Call, x: Tensor, arguments: dict[str, Any]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        module, deal = call.module, self.choice.deals[call.module]
        place, inner = self.coordinate, self.inner.but(reordered=deal.flat and self.outer.varies)
        shown = self._move(x, call.inputs[0], self.outer, inner)
        if not deal.gathers:
            shown = shown.new_full((), torch.nan).expand(shown.shape)

        def stand_in(name: str, old: View | None, new: View) -> None:
            def run(value: Any, each: Call) -> Tensor:
                if old is not None:
                    self._expect(value, each.inputs[0], old)
                elif value is not shown:
                    raise Mismatch(f"{name} does not read the module's input")
                return self._give(each.output, new)

            self.linears[module.get_submodule(name)] = run

        views = {name: inner.but(features=deal.spans(name, place)) for name, _, _ in (*deal.columns, deal.row)}
        for name, _, _ in deal.columns:
            stand_in(name, inner if deal.gathers else None, views[name])
        for name, column in deal.wide_norms:
            stand_in(name, views[column], views[column])
        stand_in(deal.row[0], views[deal.row[0]], self.outer)

        changes = [(module, name, value) for name, value in deal.attributes(module, place).items()]
        for path, count in deal.per_head:
            owner, _, name = path.rpartition(".")
            changes += [(module.get_submodule(owner), name, module.get_parameter(path)[deal.own_heads(count, place)])]
        before = [(owner, dict(vars(owner))) for owner, _, _ in changes]
        for owner, name, value in changes:
            vars(owner)[name] = value
        try:
            cut = deal.per_sample if inner.samples != _ALL else ()
            yield shown, {name: _samples(arguments[name], inner.samples) for name in cut if name in arguments}
        finally:
            for owner, attributes in before:
                vars(owner).clear()
                vars(owner).update(attributes)


def _samples(value: Any, samples: slice) -> Any:
    if isinstance(value, tuple):
        return tuple(_samples(each, samples) for each in value)
    return value if value is None or len(value) == 1 else value[samples]


def _with_first(output: Any, value: Tensor) -> Any:
    return (value, *output[1:]) if isinstance(output, tuple) else value
