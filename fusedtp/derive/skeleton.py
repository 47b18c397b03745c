"""A skeleton is a copy of a model that runs the model's own code with almost no memory, whatever the model's size and
wherever its weights are. Its linears have a low rank, and its other parameters are random."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Collection, Container, Iterator
from types import MethodType
from typing import Any, NoReturn
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedtp import _compat
from fusedtp._core.wrappers import unwrapped
from fusedtp.nn.probe import cpu_noise, without_tf32

Observer = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_RANK = 16
_LARGEST = 1 << 26  # a parameter with more elements than this is a strided view of one vector


class ThinLinear(nn.Module):
    """Replaces a linear. `gain` gets a gradient if the linear is called, and `weight` only if other code reads it."""

    def __init__(self, dense: Any, noise: Noise, transposed: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features = n, k = dense.weight.shape[:: -1 if transposed else 1]
        self.factors = noise.dense((k, _RANK)), noise.dense((_RANK, n))
        self.gain = nn.Parameter((noise.dense(()) / 8 + 1) / math.sqrt(k * _RANK))
        self.weight = nn.Parameter(noise.thin(dense.weight.shape))
        self.bias = None if dense.bias is None else nn.Parameter(noise.dense((n,)))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.factors[0] * self.gain @ self.factors[1]

    def to(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("it calls to() on a linear in its forward, which would detach a DTensor from the graph")


class ThinExperts(nn.Module):
    """Replaces stacked experts. Its result depends on each of its inputs, token by token."""

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        if top_k_index is None:
            return hidden_states.tanh()
        return hidden_states * (top_k_weights * top_k_index.cos()).sum(-1, keepdim=True)


class Noise:
    """Makes random tensors that are equal on all ranks, one for each shape. It leaves torch's generators alone."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.drawn: dict[tuple[int, ...], Tensor] = {}

    def dense(self, shape: Collection[int]) -> Tensor:
        if (key := tuple(shape)) not in self.drawn:
            self.drawn[key] = cpu_noise(self.generator, *key).to(self.device)
        return self.drawn[key]

    def thin(self, shape: Collection[int]) -> Tensor:
        """Returns a tensor that takes the memory of one vector: each row is the one before, shifted by one element."""
        return self.dense((sum(shape),)).as_strided(tuple(shape), [1] * len(shape))

    def parameter(self, shape: torch.Size, table: bool) -> nn.Parameter:
        if table or shape.numel() > _LARGEST:
            return nn.Parameter(self.thin(shape))
        return nn.Parameter(self.dense(shape) / math.sqrt(shape[-1]) if len(shape) > 1 else 1 + self.dense(shape) / 4)

    def buffer(self, dense: Tensor) -> Tensor:
        if not dense.is_meta:
            return dense.detach().to(self.device, torch.float32 if dense.is_floating_point() else None, copy=True)
        if dense.is_floating_point():
            return self.dense(dense.shape).sigmoid()
        return torch.ones_like(dense, device=self.device)


class _Table(dict[str, Any]):
    """A module's table of parameters, which calls `note` whenever one is read."""

    note: Callable[[], None]

    def __getitem__(self, name: str) -> Any:
        self.note()
        return super().__getitem__(name)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}) | ({"dropout_p": 0.0} if len(args) < 5 else {}))
        return args[0] if function is F.dropout else function(*args, **kwargs or {})


@contextlib.contextmanager
def isolated(device: torch.device, op: str) -> Iterator[None]:
    """Keeps work on a skeleton independent of the user's modes, such as autocast, and restores their generators."""
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.device(device),
            without_tf32(),
        ):
            yield
    except Exception as error:
        if str(error).startswith("parallelize"):
            raise
        raise ValueError(
            f"{op}: no plan could be derived, since a trial of the model's code raised {type(error).__name__}: "
            f"{error}. Pass example=, or plan= (see fusedtp.plan)."
        ) from error


def attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _compat.MODULE_STATE}


def _rebound(function: Any, module: nn.Module, twin: nn.Module) -> Any:
    """If `function` is bound to `module`, returns the same function bound to `twin`. Otherwise returns None."""
    if isinstance(function, MethodType) and function.__self__ is module:
        return MethodType(function.__func__, twin)
    if isinstance(function, functools.partial) and function.args and function.args[0] is module:
        return functools.partial(function.func, twin, *function.args[1:], **function.keywords)
    return None


class Skeleton:
    """`root` is the copy of the model, and each module's copy is called its twin.

    Override `core`, `thin`, `watches`, `patch_of` and `copy_attribute` for a library's own classes. A linear with a
    forward of its own keeps that forward, unless it is among `converted`.
    """

    def __init__(self, model: nn.Module, device: torch.device, converted: Container[nn.Module]) -> None:
        self.noise, self.converted = Noise(device), converted
        self.names: dict[nn.Module, str] = {}  # each twin's name in the model
        self.originals: dict[nn.Module, Any] = {}  # the real module of each twin
        self.copies: dict[int, Any] = {}  # what has been copied, by the original's id
        self.readers: set[tuple[nn.Module, nn.Module]] = set()  # pairs: a module, another that read its parameters
        self.patches: dict[nn.Module, Any] = {}  # each `forward` set on an instance, or None if it cannot run here
        self.skipped: set[nn.Module] = set()  # layers that return their input without running: see repeats.py
        self.skipped_tuples: dict[nn.Module, tuple[None, ...]] = {}  # those that return it in a tuple, before these
        self.stack: list[nn.Module] = []  # the running modules
        self.entering: nn.Module | None = None  # the module whose pre-hooks have just run
        self.has_dropout = True
        self.root = self._copy(model, "")

    def core(self, module: nn.Module) -> nn.Module:
        """Returns the module without the wrappers that the skeleton leaves out."""
        return unwrapped(module)

    def thin(self, module: nn.Module) -> nn.Module | None:
        """Returns what replaces this module in the skeleton, or None if the module's own code is to run."""
        converted = isinstance(module, nn.Linear) and module in self.converted
        return ThinLinear(module, self.noise) if converted or type(module).forward is nn.Linear.forward else None

    def watches(self, module: nn.Module) -> bool:
        """Whether other code may read the tensors that this module keeps, or that are attributes of its output."""
        return not (isinstance(module, ThinLinear) or type(module).__module__.startswith("torch.nn."))

    def patch_of(self, module: nn.Module) -> Any:
        return vars(module).get("forward")

    def copy_attribute(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.noise.buffer(value)
        return copy.copy(value) if isinstance(value, list | dict | set) else value

    def run(self, observer: Observer, **inputs: Any) -> Any:
        """Calls the model. In place of each module's forward, `observer(module, forward, args, kwargs)` runs."""
        self.observer = observer
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.nullcontext() if self.has_dropout else _NoDropout())
            for twin in filter(self.watches, self.names):  # what a run leaves there, such as a cache, is dropped
                copies = {key: copy.copy(x) for key, x in attributes(twin).items() if type(x) in (list, dict)}
                stack.enter_context(mock.patch.dict(vars(twin), copies))
            return self.root(**inputs)

    def drop_unusable_patches(self, **inputs: Any) -> None:
        """Finds the patched forwards that hold the real module, as a closure does. Their classes' forwards run."""
        real = set(self.originals[self.root].modules())

        def stop(module: nn.Module, args: Any) -> None:
            if module in real:
                raise RuntimeError("a real module was called")

        def observe(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            try:
                return forward(*args, **kwargs)
            except Exception:
                if not self.patches.get(module):
                    raise
                self.patches[module] = None
                return type(module).forward(module, *args, **kwargs)

        if any(self.patches.values()):
            with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(stop):
                self.run(observe, **inputs)

    def _enter(self, module: nn.Module, args: Any) -> None:
        self.entering = module

    def _call(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.entering is not module:  # a direct call of `forward`, which our hooks would not see either
            return forward(*args, **kwargs)
        self.entering = None
        if patch := self.patches.get(module):
            forward = functools.wraps(forward)(functools.partial(patch))
        elif module in self.skipped:
            forward = functools.wraps(forward)(lambda x, *args, **kwargs: x.clone())
        elif module in self.skipped_tuples:
            forward = functools.wraps(forward)(lambda x, *args, **kwargs: (x.clone(), *self.skipped_tuples[module]))
        self.stack.append(module)
        try:
            return self.observer(module, forward, args, kwargs)
        finally:
            self.stack.pop()

    def _note(self, owner: nn.Module) -> None:
        if self.stack and self.stack[-1] is not owner:
            self.readers.add((owner, self.stack[-1]))

    def _copy(self, module: nn.Module, name: str) -> Any:
        module = self.core(module)
        if id(module) in self.copies:
            return self.copies[id(module)]
        twin = self.thin(module) or self._same_code(module, name)
        forward = MethodType(type(twin).forward, twin)
        vars(twin)["forward"] = functools.wraps(forward)(functools.partial(self._call, twin, forward))
        if not isinstance(twin, ThinLinear) and (own := self.patch_of(module)):
            self.patches[twin] = _rebound(own, module, twin) if type(twin) is type(module) else None
        twin.register_forward_pre_hook(self._enter)
        table = _Table(_compat.parameter_table(twin))
        table.note = functools.partial(self._note, twin)
        _compat.parameter_table(twin, table)
        self.copies[id(module)], self.names[twin], self.originals[twin] = twin, name, module
        return twin

    def _same_code(self, module: nn.Module, name: str) -> nn.Module:
        twin = object.__new__(type(module))
        nn.Module.__init__(twin)
        for key, value in vars(module).items():
            if key not in _compat.MODULE_STATE and key != "forward":
                vars(twin)[key] = _rebound(value, module, twin) or self.copy_attribute(value)
        parameters, buffers, children = _compat.tables(twin)
        for key, p in _compat.tables(module)[0].items():
            parameters[key] = None if p is None else self.noise.parameter(p.shape, isinstance(module, nn.Embedding))
        for key, buffer in _compat.tables(module)[1].items():
            buffers[key] = None if buffer is None else self.noise.buffer(buffer)
        for key, child in _compat.tables(module)[2].items():
            children[key] = None if child is None else self._copy(child, f"{name}.{key}".lstrip("."))
        return twin
