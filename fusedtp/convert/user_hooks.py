"""Shows a user's hooks the tensors that they would see in the dense model.

A hooked module's inputs are gathered before its hooks run, and split again before its forward. So are its outputs. All
ranks must gather even if only one has the hook, so they tell each other their hooked modules at the start of a pass.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import forward_pass, libraries, sharded_logits
from fusedtp._core.comparisons import Subject
from fusedtp._core.headers import agree
from fusedtp._core.hosts import Hosts
from fusedtp._core.lazy import LazyWhole
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import replaced, wrappers_of
from fusedtp.convert.block import BlockForward
from fusedtp.convert.hook_layouts import Finder, Part, Shapes
from fusedtp.convert.structure import Structure
from fusedtp.nn.batch_of_one import BatchOfOne

Function = TypeVar("Function", bound=Callable[..., Any])

_ASK = "For a hook that works on this rank's part, register tp.local_hook(function)."
_VALUES = Subject("the same whole tensor", f"A hook that changes a tensor must do so on all ranks alike. {_ASK}")


class _LocalHook:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def local_hook(function: Function) -> Function:
    """Marks a module's hook, of any kind, that wants this rank's part of the tensors. It costs no gather.

    layer.register_forward_hook(tp.local_hook(function))
    """
    if not callable(function):
        raise TypeError(f"local_hook: expected a function, got {type(function).__name__}")
    return _LocalHook(function)  # type: ignore[return-value]


def _unwrapped(hook: Any) -> Any:
    """The hook's function, without the `partial` and the wrapper that torch may have put around it."""
    inner = getattr(hook, "func", None) if isinstance(hook, functools.partial) else _compat.wrapped_hook(hook)
    return hook if inner is None else _unwrapped(inner)


def only_records(hook: Any) -> bool:
    """Whether it is a library's hook that looks at nothing, unless the call asks for the layers' outputs."""
    return getattr(_unwrapped(hook), "__module__", "") in libraries.RECORDING_HOOKS


def is_shard_safe(hook: Any) -> bool:
    """Whether it is a library's hook that needs no whole tensors."""
    hook, prefixes = _unwrapped(hook), (*libraries.SHARD_SAFE_HOOKS, *libraries.RECORDING_HOOKS)
    return not isinstance(hook, _LocalHook) and str(getattr(hook, "__module__", "")).startswith(prefixes)


@dataclass
class Hooked:
    """What a pass does for the model's hooks, and what its recomputation must repeat. It is kept apart from the
    `ForwardPass`, because several models may share a scheme, and backward may move between them at any point."""

    sides: dict[nn.Module, tuple[str, ...]] = field(default_factory=dict)  # "input", "output" or both: what to gather
    parts: dict[tuple[nn.Module, str, str, Shapes], Part | None] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Hooked:
        return Hooked()


class UserHooks:
    """Looks after the hooks on the modules inside `bases`, except the `converted` ones, which an earlier `parallelize`
    looks after."""

    def __init__(
        self, scheme: Scheme, structure: Structure, bases: Sequence[nn.Module], converted: Collection[nn.Module]
    ) -> None:
        self.scheme, self.structure, self.bases, self.converted = scheme, structure, bases, converted
        self.seen: Any = None  # the digest of the hooks, and the list of modules, from which `own` was made
        # The names of this rank's modules with plain hooks, and of those with local ones.
        self.own: tuple[list[str], list[str]] = [], []
        # All ranks' digests, and the two lists of `own` joined over the ranks.
        self.agreed: tuple[Any, list[str], set[str]] = None, [], set()
        self.calls: dict[nn.Module, _DenseCall] = {}
        self.current, self.depth = Hooked(), 0
        _by_id[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _by_id[id(self)] = self

    def digest(self) -> int:
        """A checksum of which modules have hooks on this rank, as of the structure's latest check."""
        modules = self.structure.modules
        if self.seen != (seen := (self.structure.digests.hooks, modules)):
            below = {module for base in self.bases for module in base.modules()} - {*self.bases, *self.converted}
            self.seen, self.own = seen, ([], [])
            for module in filter(below.__contains__, modules):
                hooks = [_unwrapped(hook) for hook in _compat.call_hooks(module) if not is_shard_safe(hook)]
                for is_local in {isinstance(hook, _LocalHook) for hook in hooks}:
                    self.own[is_local].append(self.structure.names[module])
        return zlib.crc32(repr(self.own).encode())

    def agree(self, op: str, digests: Sequence[int], layers: bool, compiled: bool) -> None:
        """Settles which modules this pass gathers for. With `layers`, these include the outputs of all layers, so that
        the hidden states which the model returns are those that its gradient flows through."""
        if self.agreed[0] != digests:
            of_ranks = [self.own]
            if len(set(digests)) > 1:
                of_ranks = Hosts(self.scheme.comm.group).all_gather(f"{op}'s hooks", self.own)
            dense, local = ({name for each in of_ranks for name in each[kind]} for kind in (0, 1))
            if both := sorted(dense & local):
                raise ValueError(f"{op}: expected the hooks on {both[0]} to be all plain or all local_hook, got both")
            self.agreed = digests, sorted(dense), local
        sides: dict[nn.Module, tuple[str, ...]] = {}
        for each in self.structure.layers if layers and self.scheme.outer.axes else ():
            wanted_whole = [layer for layer in each.children() if self.structure.names[layer] not in self.agreed[2]]
            sides |= dict.fromkeys(wanted_whole, ("output",))
        sides |= dict.fromkeys(map(self.structure.model.get_submodule, self.agreed[1]), ("input", "output"))
        hooked = map(self.structure.model.get_submodule, chain(*self.agreed[1:]))
        self.scheme.current.hooked = weakref.WeakSet(hooked)  # the grid outlives the model
        self.current = Hooked()
        for module, wanted in sides.items():
            ancestors = self._ancestors(module)
            if any(each.hides_children for each in wrappers_of(ancestors[0])):
                name = self.structure.names[module]
                raise ValueError(f"{op}: expected no hook on {name}, since no rank has its whole tensors. {_ASK}")
            if module not in self.calls or self.calls[module].ancestors != ancestors:
                self.calls[module] = _DenseCall(self, module, ancestors)
            if not (compiled or any(map(_compat.is_compiled, (module, *ancestors)))):
                self.current.sides[module] = wanted
            elif "input" in wanted and self.calls[module].may_be_split:
                raise ValueError(
                    f"{op}: expected no hook on {self.structure.names[module]}, since a compiled graph cannot show it "
                    f"whole tensors. {_ASK}"
                )

    def _ancestors(self, module: nn.Module) -> list[nn.Module]:
        path, found = self.structure.names[module].split("."), [self.structure.model]
        for name in path[:-1]:
            found.append(_compat.tables(found[-1])[2][name])
        return found[::-1]

    @contextlib.contextmanager
    def showing_whole_tensors(self) -> Iterator[None]:
        """Enter this for the base model's forward. Outside it and outside backward, hooks are left alone."""
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1


_by_id: weakref.WeakValueDictionary[int, UserHooks] = weakref.WeakValueDictionary()


@_compat.at_trace_time
def against_compiling(key: int) -> str:
    """Says why the model whose `UserHooks` has this id cannot be one compiled graph, or returns an empty string. Such a
    graph has no header, so this rank decides alone."""
    hooks = _by_id[key]
    if not hooks.scheme.comm.name:
        return ""
    try:
        hooks.structure.check("torch.compile")
        hooks.agree("torch.compile", [hooks.digest()], layers=False, compiled=True)
    except ValueError as error:
        return str(error)
    return ""


class _DenseCall:
    """Shows one module's hooks whole tensors. It wraps the module's call, outside the hooks, and during that call also
    its forward, inside them."""

    def __init__(self, hooks: UserHooks, module: nn.Module, ancestors: list[nn.Module]) -> None:
        structure, self.hooks, self.module, self.ancestors = hooks.structure, hooks, module, ancestors
        self.finder = Finder(hooks.scheme, module, ancestors, {*structure.on_shards(), *structure.needed})
        self.op = f"a hook on {structure.names[module]}"
        inside = self.finder.block not in (None, module) or self.finder.layer is not module
        self.may_be_split = not self.finder.is_whole and bool(hooks.scheme.outer.axes or inside)
        _compat.wrap_call(module, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, hooks = self.module, self.hooks
        left_alone = torch.compiler.is_compiling() or hooks.scheme.current.in_hook
        if left_alone or not (hooks.depth or _compat.in_backward()) or module not in hooks.current.sides:
            return _compat.call_with_hooks(module, args, kwargs)
        for hook in _compat.call_hooks(module):  # a Block shows its first projections a placeholder
            if getattr(hook, "__func__", None) is BlockForward.unmask:
                args = hook(module, args) or args
        forward, until_forward = module.forward, contextlib.ExitStack()
        visits: list[_Visit] = []

        @functools.wraps(forward)
        def on_parts(*args: Any, **kwargs: Any) -> Any:
            until_forward.close()
            args, kwargs = visits.pop().end((args, kwargs)) if visits else (args, kwargs)
            visits.append(_Visit(self, "output", forward(*args, **kwargs)))
            return visits[0].values

        try:
            if "input" in hooks.current.sides[module]:
                visits.append(_Visit(self, "input", (args, kwargs)))
                args, kwargs = visits[0].values
            until_forward.enter_context(replaced(module, "forward", on_parts))
            output = _compat.call_with_hooks(module, args, kwargs)
            output = visits.pop().end(output)
            if self.finder.layer in (projected := self.finder.scheme.current.projected):
                projected[self.finder.layer] = None, output  # the block's other modules get views of this output
        finally:
            until_forward.close()
            for visit in visits:
                visit.undo.close()
        # Recomputation stops after the last tensor that was saved for backward. A hook on one rank may save tensors, so
        # every rank saves one here, and all recompute equally far.
        torch.ones((), device="cpu", requires_grad=True).exp()
        return output


class _Visit:
    """The stretch of a call in which hooks hold whole tensors: either the module's inputs or its outputs. Making one
    gathers `values`, and `end` splits them again."""

    def __init__(self, call: _DenseCall, side: str, values: Any) -> None:
        self.op, self.scheme, self.side, self.linears = call.op, call.hooks.scheme, side, call.finder.linears
        # By name: its layout, this rank's tensor, the whole tensor, and that one's version.
        self.parts: dict[str, tuple[Part, Tensor, Tensor, Any]] = {}
        tensors, known = _named(values), call.hooks.current.parts
        shapes, generators, _ = self._header(tensors, self.scheme.random.rewound_digest())
        for name, x in tensors.items():
            key, first = (call.module, side, name, shapes[name]), next(iter(shapes.values()))
            if not (_compat.in_backward() and key in known):
                try:
                    with _compat.no_dispatch_modes(), torch.no_grad():
                        known[key] = call.finder.find(side, name, x, shapes[name], first)
                except ValueError as error:
                    raise ValueError(f"{self.op}: cannot show it whole tensors, since {error}. {_ASK}") from None
            if part := known[key]:
                whole = part.gather(x)
                if self.scheme.current.inputs_compared:  # otherwise `gather` has set up this comparison
                    self.scheme.comparisons.compare_gradient(self.op, f"its {side}", whole)
                self.parts[name] = part, x, whole, _compat.versions([whole])
        self.values = _with_tensors(values, {name: whole for name, (_, _, whole, _) in self.parts.items()})
        self.undo, self.in_step = contextlib.ExitStack(), len(set(generators)) == 1
        self.undo.enter_context(forward_pass.changed(self.scheme, in_hook=call.module, is_split=False))
        if not self.in_step:  # the ranks need one seed, so that noise on the whole tensors is equal
            self.undo.callback(self.scheme.random.fork((), always=True))

    def _header(
        self, tensors: dict[str, Tensor], generators: int, written: bool = False
    ) -> tuple[dict[str, Shapes], list[int], bool]:
        """Exchanges a header. Returns all ranks' shapes, their digests of the generators, and whether a hook on any
        rank has `written` to a tensor."""

        def describe() -> tuple[dict[str, Any], list[int]]:
            if any(type(x) is BatchOfOne for x in tensors.values()):
                raise ValueError(f"{self.op}: expected ids that are expanded to the batch, got a batch of one. {_ASK}")
            kinds = {f"the dimensions of its {self.side}s": [x.dim() for x in tensors.values()]}
            return kinds, [generators, int(written), *[size for x in tensors.values() for size in x.shape]]

        rows = [iter(row) for row in agree(self.scheme.comm.group, self.op, describe)]
        digests, writers = [next(row) for row in rows], [next(row) for row in rows]
        shapes = {name: tuple(tuple(next(row) for _ in x.shape) for row in rows) for name, x in tensors.items()}
        return shapes, digests, any(writers)

    def end(self, values: Any) -> Any:
        """Returns this rank's shards of the values that the hooks have left."""
        self.undo.close()
        values = sharded_logits.plain(values) if self.parts else values
        tensors, comparisons = _named(values), self.scheme.comparisons
        written = any(v is None or v != _compat.versions([whole]) for _, _, whole, v in self.parts.values())
        shapes, generators, written = self._header(tensors, self.scheme.random.digest(), written)
        if self.in_step:  # a hook on one rank alone may have drawn random numbers
            self.scheme.random.share(self.op, generators)
        for name, of_ranks in shapes.items():
            expected = tuple(self.parts[name][2].shape) if name in self.parts else of_ranks[0]
            if set(of_ranks) != {expected}:
                raise ValueError(
                    f"{self.op}: expected its {self.side} to be a whole tensor of shape {list(expected)} on every "
                    f"rank, got {list(map(list, of_ranks))}. {_ASK}"
                )
        comparisons.compare(self.op, _VALUES, {f"its {self.side} {name}": x for name, x in tensors.items()})
        results = {}
        for name, (part, own, whole, _) in self.parts.items():
            if name in tensors:
                results[name] = part.split(tensors[name])
            if self.side == "input" and written:  # a hook has changed it in place, and the caller may use it again
                own.copy_(part.split(whole))
                for layer in self.linears:  # a Block may have computed their outputs from the earlier values
                    layer.scheme.current.projected.pop(layer, None)
        return _with_tensors(values, results)


def _named(values: Any) -> dict[str, Tensor]:
    """The tensors among a call's arguments or outputs, but for lazy ones and DTensors, which are whole already."""
    found: dict[str, Tensor] = {}
    _compat.map_named_tensors(found.setdefault, (values,) if isinstance(values, Tensor) else values)
    return {name: x for name, x in found.items() if not isinstance(x, LazyWhole | DTensor)}


def _with_tensors(values: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(values, Tensor):
        return tensors.get("[0]", values)
    return _compat.map_named_tensors(tensors.get, values) if tensors else values
