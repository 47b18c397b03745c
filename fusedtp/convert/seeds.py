"""Seeds the generator for whatever a module's own code draws in training, such as attention's dropout."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fusedtp import _compat
from fusedtp._core import random
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Axes
from fusedtp._core.wrappers import Call, Wrapper

_NAMES = (
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm", "bernoulli", "multinomial"),
    *("normal", "uniform", "random", "exponential", "poisson", "rrelu", "gumbel_softmax", "alpha_dropout"),
)
# The functions with these names, and their in-place forms. Unlike dropout, they draw random numbers whatever their
# arguments are.
_DRAWING = tuple(
    getattr(owner, name + suffix)
    for owner, name, suffix in itertools.product((torch, F, torch.Tensor), _NAMES, ("", "_"))
    if callable(getattr(owner, name + suffix, None))
)


class Seeds:
    """Makes what a module draws differ along `axes`, and agree along the other axes. Pass `always` if some ranks may
    draw while others do not, as with an empty shard."""

    def __init__(self, scheme: Scheme, axes: Axes, always: bool = False) -> None:
        self.scheme, self.axes, self.always = scheme, axes, always
        self.joins: list[Callable[[], bool] | None] = []  # for each running call, what ends its seed; None if compiled
        self.drew = False  # whether the module drew anything when it last ran in training

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        join = self.scheme.random.fork(self.axes, self.always)
        try:
            return function(*args, **kwargs)
        finally:
            join()

    def run(self, around: Wrapper, call: Call) -> Any:
        if not (around.module.training and self.scheme.comm.name):
            return around.proceed(*call)
        if torch.compiler.is_compiling():
            self.joins.append(None)
            with _SeededDropout(self):
                result = around.proceed(*call)
            self.joins.clear()
            return result
        if random.capturing(self.scheme.device):
            if self.drew:
                random.refuse_capture("Block", self.scheme.device)
            return around.proceed(*call)
        self.joins.append(self.scheme.random.fork(self.axes, self.always))
        try:
            return around.proceed(*call)
        finally:
            self.end()

    def end(self) -> None:
        if self.joins and (join := self.joins.pop()):
            self.drew = join()


class SeededForward(Wrapper):
    def __init__(self, scheme: Scheme, module: nn.Module, axes: Axes) -> None:
        self.seeds = Seeds(scheme, axes, always=True)
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.seeds.run(self, (args, kwargs))


class EndOfSeeds(Wrapper):
    """Returns to the shared random state once this module has run, although the block around it goes on."""

    def __init__(self, seeds: Seeds, module: nn.Module) -> None:
        self.seeds = seeds
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.proceed(args, kwargs)
        self.seeds.end()
        return output


class SeededBetween(Wrapper):
    """Gives each rank its own seed from the end of `first` to that of `row`, which both run inside this module. The
    activations are split between the two, and whole in the rest of the module."""

    def __init__(self, scheme: Scheme, module: nn.Module, first: nn.Module, row: nn.Module) -> None:
        self.seeds = Seeds(scheme, scheme.comm.topology.names)
        first.register_forward_hook(self.start)
        row.register_forward_hook(self.end)
        super().__init__(module)

    def start(self, module: nn.Module, *_: Any) -> None:
        if module.training:
            _outside_graph(lambda: self.seeds.joins.append(self.seeds.scheme.random.fork(self.seeds.axes)))

    def end(self, *_: Any) -> None:
        if self.seeds.joins:
            _outside_graph(self.seeds.end)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.proceed(args, kwargs)
        finally:  # checkpointing ends its recomputation with an exception
            self.end()


@_compat.disable_compiler
def _outside_graph(function: Callable[[], None]) -> None:
    function()


class _SeededDropout(TorchFunctionMode):
    """A compiled graph cannot seed a generator, so whatever draws from one runs outside the graph."""

    def __init__(self, seeds: Seeds) -> None:
        super().__init__()
        self.seeds = seeds

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rate = kwargs or {}, 0
        if function is F.scaled_dot_product_attention:
            rate = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)
        elif function is F.dropout or function is torch.dropout:
            rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        if (rate or function in _DRAWING) and self.seeds.joins:
            return _call_outside_graph(self.seeds, function, args, kwargs)
        return function(*args, **kwargs)


_call_outside_graph = _compat.disable_compiler(Seeds.call)
