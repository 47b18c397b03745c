"""A copy of a model that runs the model's own code with next to no memory, whatever its size and wherever its weights
are. Its linears have a low rank, and its other parameters are random."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Collection, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core.wrappers import unwrapped
from fusedtp.hf import compat, experts, lora
from fusedtp.nn.probe import without_tf32

Observer = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_RANK = 16
_LARGEST = 1 << 26  # elements of a parameter that gets memory of its own


class ThinLinear(nn.Module):
    """A gradient reaches `gain` if it is called, and `weight` only if other code reads that."""

    def __init__(self, dense: Any, noise: Noise) -> None:
        super().__init__()
        self.out_features, self.in_features = n, k = dense.weight.shape[
            :: -1 if isinstance(dense, compat.conv1d()) else 1
        ]
        self.factors = noise.dense((k, _RANK)) / math.sqrt(k), noise.dense((_RANK, n)) / math.sqrt(_RANK)
        self.gain, self.weight = nn.Parameter(noise.dense(()) / 8 + 1), nn.Parameter(noise.thin(dense.weight.shape))
        self.bias = None if dense.bias is None else nn.Parameter(noise.dense((n,)))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.factors[0] @ self.factors[1] * self.gain


class ThinExperts(nn.Module):
    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        if top_k_index is None:
            return hidden_states.tanh()
        return hidden_states * (top_k_weights * top_k_index.cos()).sum(-1, keepdim=True)


class Noise:
    """The same on every rank. It leaves torch's generators alone."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.drawn: dict[Any, Tensor] = {}

    def dense(self, shape: Collection[int]) -> Tensor:
        if (key := tuple(shape)) not in self.drawn:
            values = torch.randn(key, generator=self.generator, device="cpu", dtype=torch.float32)
            self.drawn[key] = values.to(self.device)
        return self.drawn[key]

    def thin(self, shape: Collection[int]) -> Tensor:
        """Each row is the one before it, moved on by one element."""
        return self.dense((sum(shape),)).as_strided(tuple(shape), [1] * len(shape))

    def parameter(self, shape: torch.Size, table: bool) -> nn.Parameter:
        if table or shape.numel() > _LARGEST:
            return nn.Parameter(self.thin(shape))
        return nn.Parameter(self.dense(shape) / math.sqrt(shape[-1]) if len(shape) > 1 else 1 + self.dense(shape) / 4)

    def buffer(self, dense: Tensor) -> Tensor:
        if dense.is_meta:
            return self.dense(dense.shape).sigmoid() if dense.is_floating_point() else self.ones(dense)
        return dense.detach().to(self.device, torch.float32 if dense.is_floating_point() else None, copy=True)

    def ones(self, like: Tensor) -> Tensor:
        return torch.ones_like(like, device=self.device)


class _Table(dict[str, Any]):
    """A module's parameters. It notes whose forward reads them."""

    note: Callable[[], None]

    def __getitem__(self, name: str) -> Any:
        self.note()
        return super().__getitem__(name)


@contextlib.contextmanager
def apart(device: torch.device, op: str) -> Iterator[None]:
    """For work on a skeleton. It draws nothing from the user's generators, and does not depend on their modes."""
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
            f"{error}. Pass plan= (see fusedtp.plan)."
        ) from error


def _rebound(function: Any, module: nn.Module, twin: nn.Module) -> Any:
    """The same method of the twin, if it is one of `module`."""
    if isinstance(function, MethodType) and function.__self__ is module:
        return MethodType(function.__func__, twin)
    if isinstance(function, functools.partial) and function.args and function.args[0] is module:
        return functools.partial(function.func, twin, *function.args[1:], **function.keywords)
    return None


class Skeleton:
    """`planned(name, linear)` tells whether it is to be converted. Others that do more than a linear are copied."""

    def __init__(self, model: nn.Module, device: torch.device, planned: Callable[[str, nn.Module], Any]) -> None:
        self.noise, self.planned = Noise(device), planned
        self.entering: nn.Module | None = None
        self.names: dict[Any, str] = {}
        self.originals: dict[Any, Any] = {}
        self.copies: dict[int, Any] = {}
        self.readers: set[tuple[nn.Module, nn.Module]] = set()  # an owner of parameters, and another module
        self.patches: dict[nn.Module, Any] = {}  # each instance's own `forward`, or None if it cannot be tried
        self.stack: list[nn.Module] = []
        self.root = root = self._copy(model, "")
        layers = len(getattr(root, "layers", ()))  # a config may have some left out for now
        if (
            len(getattr(root.config, "layer_types", None) or [None] * layers)
            == layers
            > getattr(root.config, "num_hidden_layers", layers)
        ):
            root.config.num_hidden_layers = layers

    def run(self, observer: Observer, **inputs: Any) -> Any:
        """`observer(module, forward, args, kwargs)` stands in for each module's forward."""
        self.observer = observer
        return self.root(**inputs)

    def settle_patches(self, **inputs: Any) -> None:
        """A patch may hold the real module, as in a closure. Such a one cannot be tried, and its class stands in."""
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
        self.stack.append(module)
        try:
            return self.observer(module, forward, args, kwargs)
        finally:
            self.stack.pop()

    def _note(self, owner: nn.Module) -> None:
        if self.stack and self.stack[-1] is not owner:
            self.readers.add((owner, self.stack[-1]))

    def _copy(self, module: Any, name: str) -> Any:
        module = unwrapped(module)
        if id(module) in self.copies:
            return self.copies[id(module)]
        core = module.get_base_layer() if lora.wraps(module) else module
        plain = type(core).forward is nn.Linear.forward or isinstance(core, compat.conv1d())
        if plain or (isinstance(core, nn.Linear) and self.planned(name, core)):
            twin: Any = ThinLinear(core, self.noise)
        elif experts.stacked(core):
            twin = ThinExperts()
        else:
            twin = self._same_code(module, name)
        forward = MethodType(type(twin).forward, twin)
        vars(twin)["forward"] = functools.wraps(forward)(functools.partial(self._call, twin, forward))
        if not isinstance(twin, ThinLinear) and (own := vars(module).get("forward")) and not compat.only_moves(own):
            self.patches[twin] = _rebound(own, module, twin) if type(twin) is type(module) else None
        twin.register_forward_pre_hook(self._enter)
        table = _Table(_compat.parameter_table(twin))
        table.note = functools.partial(self._note, twin)
        _compat.parameter_table(twin, table)
        self.copies[id(module)], self.names[twin], self.originals[twin] = twin, name, module
        return twin

    def _same_code(self, module: Any, name: str) -> nn.Module:
        twin = object.__new__(type(module))
        nn.Module.__init__(twin)
        for key, value in vars(module).items():
            if key not in _compat.MODULE_STATE and key != "forward":
                vars(twin)[key] = _rebound(value, module, twin) or self._attribute(value)
        compat.forget_recording_hooks(twin)
        if hasattr(module, "gradient_checkpointing"):
            twin.gradient_checkpointing = False
        parameters, buffers, children = _compat.tables(twin)
        for key, p in _compat.tables(module)[0].items():
            parameters[key] = None if p is None else self.noise.parameter(p.shape, isinstance(module, nn.Embedding))
        for key, buffer in _compat.tables(module)[1].items():
            buffers[key] = None if buffer is None else self.noise.buffer(buffer)
        for key, child in _compat.tables(module)[2].items():
            children[key] = None if child is None else self._copy(child, f"{name}.{key}".lstrip("."))
        return twin

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, compat.pretrained_config()):
            if id(value) not in self.copies:
                self.copies[id(value)] = copy.deepcopy(value)
                compat.use_plain_code(self.copies[id(value)])
            return self.copies[id(value)]
        if isinstance(value, Tensor):
            return self.noise.buffer(value)
        return copy.copy(value) if isinstance(value, list | dict | set) else value
