"""Seeds for whatever a module's own code draws in training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fusedtp import _compat
from fusedtp._core import random
from fusedtp._core.calls import Around, Call
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme


class Seeds:
    """Each rank gets its own, or with `shared` all get rank 0's. With `always`, some ranks may draw nothing."""

    def __init__(self, scheme: Scheme, *, shared: bool = False, always: bool = False) -> None:
        self.scheme, self.shared, self.always = scheme, shared, always
        self.joins: list[Any] = []
        self.drew = False  # when the module last ran in training

    def _choose(self, seed: int) -> int:
        comm = self.scheme.comm
        if self.shared:
            return agree(comm.group, "dropout", lambda: ({}, [seed]))[0][0]
        return random.shard_seed(seed, comm.rank)

    def fork(self) -> Callable[[], bool]:
        return random.fork(self.scheme.device, self._choose, self.always)

    def run(self, around: Around, call: Call) -> Any:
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
        self.joins.append(self.fork())
        try:
            return around.proceed(*call)
        finally:
            self.end()

    def end(self, *hook_arguments: Any) -> None:
        if self.joins and (join := self.joins.pop()):
            self.drew = join()


class SeededForward(Around):
    def __init__(self, scheme: Scheme, module: nn.Module, shared: bool) -> None:
        self.seeds = Seeds(scheme, shared=shared, always=True)
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.seeds.run(self, (args, kwargs))


class _SeededDropout(TorchFunctionMode):
    """A compiled graph cannot seed a generator, so a dropout in it runs outside the graph."""

    def __init__(self, seeds: Seeds) -> None:
        super().__init__()
        self.seeds = seeds

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rate = kwargs or {}, 0
        if function is F.scaled_dot_product_attention:
            rate = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)
        elif function is F.dropout or function is torch.dropout:
            rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        if rate and self.seeds.joins:
            return _outside_graph(self.seeds, function, args, kwargs)
        return function(*args, **kwargs)


@_compat.disable_compiler
def _outside_graph(seeds: Seeds, function: Any, args: Any, kwargs: Any) -> Any:
    join = seeds.fork()
    try:
        return function(*args, **kwargs)
    finally:
        join()
