"""Runs stacked experts on a part of their width, in 1D. Their own forward is kept, and sees all tokens."""

from __future__ import annotations

import zlib
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fusedtp import _compat
from fusedtp._core import autograd
from fusedtp._core.autograd import Partition
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Ragged, Sharding, chunk
from fusedtp._core.wrappers import Arguments, Wrapper
from fusedtp.convert.regions import rows_by_rank
from fusedtp.hf import compat, experts
from fusedtp.hf.entries import LocalConfig
from fusedtp.native.hardware import hardware


def storage(scheme: Scheme, module: Any) -> dict[str, Sharding]:
    """Plain chunks, as checkpoints and `fully_shard` need."""
    return {
        name: tuple(scheme.inner.features if each == dim else () for each in range(getattr(module, name).dim()))
        for name, dim in experts.dimensions(module).items()
    }


class ExpertsForward(Wrapper):
    """Where gates and values are stored one after the other, a chunk does not hold matching parts of both. The ranks
    then exchange the first product. If the module's code offers no place for that, they exchange the weights."""

    def __init__(self, scheme: Scheme, module: Any) -> None:
        self.scheme, self.arguments, self.stored = scheme, Arguments(module), storage(scheme, module)
        self.dims, self.axis, parts = experts.dimensions(module), scheme.inner.features[0], scheme.comm.group.size()
        self.width = width = module.down_proj.shape[self.dims["down_proj"]]
        self.cuts: dict[str, Ragged] = {}
        for name, dim in self.dims.items():
            spans = tuple(experts.spans(module, name, width, parts, place) for place in range(parts))
            if dim and spans != tuple((chunk(getattr(module, name).shape[dim], parts, at),) for at in range(parts)):
                self.cuts[name] = Ragged(self.axis, spans)
        self.may_swap = (
            experts.routes(module) and "gate_up_proj" in self.cuts and 2 * width % (experts.ALIGNMENT * parts) == 0
        )
        card = zlib.crc32(hardware(scheme.device).encode())
        self.cards_differ = any(each != [card] for each in agree(scheme.comm.group, "experts", lambda: ({}, [card])))
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        comm, axes, call = self.scheme.comm, (self.axis,), (args, kwargs)
        names = self.arguments.names[:3]
        inputs = [self.arguments.get(call, name) for name in names]  # the tokens, and the choices and their weights
        if split := bool(self.scheme.outer.axes):
            rows = Partition(comm.name, 0, rows_by_rank(self.scheme, type(self.module).__name__, inputs[0]))
            inputs = [autograd.AllGather.apply(each, rows) for each in inputs]
        else:
            inputs = list(comm.replicated(inputs, axes))
        for name, value in zip(names, inputs, strict=True):
            call = self.arguments.put(call, name, value)
        swaps = self.may_swap and compat.calls_gate(self.module)
        shown: dict[str, Any] = {name: self._parameter(name, swaps) for name in self.dims}
        shown |= compat.before_gate(self.module, self._swap) if swaps else {}
        before = {"config": self.module.config} if swaps and compat.picks_kernel(self.module) else {}
        if before:
            shown["config"] = LocalConfig(self.module.config, compat.kernel_setting(self._kernel(shown, inputs)))
        self.module.__dict__.update(shown)
        try:
            y = self.proceed(*call)
        finally:
            for name in shown:
                self.module.__dict__.pop(name)
            self.module.__dict__.update(before)
        return autograd.ReduceScatter.apply(y, rows) if split else comm.all_reduce(y, axes)

    def _kernel(self, shown: dict[str, Any], inputs: list[Tensor]) -> str:
        """The kernels put the first product's rows in different orders, so ranks that exchange it need the same one.
        It is chosen from what they share: the size of their stored chunks, and their kind of card."""
        if self.cards_differ:
            return "grouped_mm"
        weight = shown["gate_up_proj"]
        alike = SimpleNamespace(has_gate=True, gate_up_proj=weight, down_proj=weight[:, : weight.shape[1] // 2])
        return compat.best_kernel(alike, inputs[0], inputs[1])

    def _parameter(self, name: str, swaps: bool) -> Tensor:
        comm, parameter, dim = self.scheme.comm, _compat.parameter_table(self.module)[name], self.dims[name]
        if dim is None:  # a bias of the sum
            return comm.replicated([parameter], (self.axis,))[0] * (comm.rank == 0)
        if name not in self.cuts or (swaps and name != "down_proj"):
            return parameter.to_local()
        old = self.stored[name]
        return comm.redistribute(
            parameter.to_local(), parameter.shape, old, (*old[:dim], self.cuts[name], *old[dim + 1 :])
        )

    def _swap(self, product: Tensor) -> Tensor:
        shape, new = (product.shape[0], 2 * self.width), ((), self.cuts["gate_up_proj"])
        return self.scheme.comm.redistribute(product, shape, ((), (self.axis,)), new)
