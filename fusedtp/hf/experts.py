"""Splits Transformers' experts, whose weights are stacked in tensors of three dimensions, in 1D. Each rank has a part
of every expert's width, and runs the module's own forward on all tokens. The router runs on the rank's own tokens."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedtp import _compat, plan
from fusedtp._core import autograd
from fusedtp._core.autograd import Partition
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Ragged, Sharding, Span, chunk, share
from fusedtp._core.wrappers import GridWrapper
from fusedtp.convert.regions import rows_by_rank
from fusedtp.convert.replicated_parameters import Part
from fusedtp.convert.rules import Rule
from fusedtp.derive.shares import LocalConfig
from fusedtp.hf import compat
from fusedtp.nn.probe import cpu_noise, run_with

ALIGNMENT = 8  # in elements, since grouped matmuls need rows that are multiples of 16 bytes


class Form(NamedTuple):
    """The attributes by which Transformers' experts state how their weights are laid out."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = True
    is_concatenated: bool = True


def routes(module: Any) -> bool:
    """Whether the experts take the router's choices. Llama 4's do not: each takes a copy of every token."""
    return all(hasattr(module, name) for name in Form.__annotations__)


def _form(module: Any) -> Form:
    return Form(*(getattr(module, name) for name in Form.__annotations__)) if routes(module) else Form()


def stacked(module: Any) -> bool:
    own = {name: parameter.dim() for name, parameter in module.named_parameters(recurse=False)}
    if routes(module):
        return "down_proj" in own
    return own == {"gate_up_proj": 3, "down_proj": 3} and len(inspect.signature(module.forward).parameters) == 1


def dimensions(module: Any) -> dict[str, int | None]:
    """Returns each parameter's dimension that holds the experts' width, or None for the down projection's bias."""
    gated, biased, flip, _ = _form(module)
    up = "gate_up_proj" if gated else "up_proj"
    found: dict[str, int | None] = {up: 2 if flip else 1, "down_proj": 1 if flip else 2}
    return found | ({f"{up}_bias": 1, "down_proj_bias": None} if biased else {})


def spans(module: Any, name: str, width: int, parts: int, rank: int) -> tuple[Span, ...]:
    """Returns what a rank computes with, along the dimension of this parameter that holds the width."""
    start, count = chunk(width, parts, rank)
    if width % ALIGNMENT == 0 and width >= ALIGNMENT * parts:
        start, count = (ALIGNMENT * each for each in share(width // ALIGNMENT, parts, rank))
    if name == "down_proj" or not _form(module).has_gate:
        return ((start, count),)
    return ((start, count), (width + start, count)) if _form(module).is_concatenated else ((2 * start, 2 * count),)


def splits(module: Any, parts: int) -> bool:
    """Whether the experts' results for two halves of the width add up to the whole result, on small random weights."""
    dims, width, draw = dimensions(module), 6, torch.Generator().manual_seed(0)
    if {name for name, _ in module.named_parameters()} != set(dims):
        return False
    if chunk(module.down_proj.shape[dims["down_proj"]], parts, parts - 1)[1] == 0:
        return False

    wholes = {}
    for name, dim in dims.items():
        shape = list(getattr(module, name).shape)
        if dim:
            shape[dim] = sum(count for _, count in spans(module, name, width, 1, 0))
        wholes[name] = cpu_noise(draw, 1, *shape[1:]) / 4  # all experts get this one's weights
    count, hidden = len(module.down_proj), module.down_proj.shape[1 if dims["down_proj"] == 2 else 2]
    probe, inputs = copy.copy(module), [cpu_noise(draw, 3 if routes(module) else count, hidden)]
    if routes(module):
        inputs += [torch.tensor([[0], [1], [0]], device="cpu") % count, cpu_noise(draw, 3, 1)]
        probe.config = copy.copy(module.config)
        compat.use_plain_code(probe.config)

    def result(parts: int, rank: int) -> Tensor:
        weights = {}
        for name, dim in dims.items():
            own = [wholes[name].narrow(dim, *span) for span in spans(module, name, width, parts, rank)] if dim else []
            one = torch.cat(own, dim) if dim else wholes[name] * (rank == 0)
            weights[name] = one.expand(count, *one.shape[1:])
        return run_with(probe, weights, *inputs)

    try:
        whole = result(1, 0)
        return bool((result(2, 0) + result(2, 1) - whole).norm() <= 1e-4 * whole.norm())
    except (RuntimeError, IndexError):
        return False


class ExpertsRule(Rule, entries=[plan.Experts]):
    cards_differ = False  # whether the ranks have different kinds of GPU

    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        self.expect_verified()

    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        stored = storage(self.scheme, self.module) if self.scheme.inner.features else {}
        return {(self.module, name): Part(stored=sharding) for name, sharding in stored.items()}

    def apply(self, module: nn.Module) -> None:
        if self.scheme.inner.features:
            ExpertsForward(self.scheme, module, self.cards_differ)


def storage(scheme: Scheme, module: Any) -> dict[str, Sharding]:
    """Returns how each parameter is stored: in plain chunks of the width, as checkpoints and `fully_shard` need."""
    return {
        name: tuple(scheme.inner.features if each == dim else () for each in range(getattr(module, name).dim()))
        for name, dim in dimensions(module).items()
    }


class ExpertsForward(GridWrapper):
    """Where gates and values are stored one after the other, a stored chunk does not hold matching parts of both.
    The ranks then exchange the first matmul's result, or the weights if the module's code has no hook for that."""

    def __init__(self, scheme: Scheme, module: Any, cards_differ: bool) -> None:
        self.stored, self.cards_differ = storage(scheme, module), cards_differ
        self.dims, self.axis, parts = dimensions(module), scheme.inner.features[0], scheme.comm.group.size()
        self.width = width = module.down_proj.shape[self.dims["down_proj"]]
        self.cuts: dict[str, Ragged] = {}  # the parts that the ranks use, where they differ from the stored chunks
        for name, dim in self.dims.items():
            used = tuple(spans(module, name, width, parts, rank) for rank in range(parts))
            if dim and used != tuple((chunk(getattr(module, name).shape[dim], parts, at),) for at in range(parts)):
                self.cuts[name] = Ragged(self.axis, used)
        self.may_swap = routes(module) and "gate_up_proj" in self.cuts and 2 * width % (ALIGNMENT * parts) == 0
        super().__init__(scheme, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        comm, axes, call = self.scheme.comm, (self.axis,), (args, kwargs)
        names = self.arguments.names[:3]
        inputs = [self.arguments.get(call, name) for name in names]  # the tokens, the router's choices, their weights
        if split := bool(self.scheme.outer.axes):
            rows = Partition(comm.name, 0, rows_by_rank(self.scheme, self.op, inputs[0]))
            inputs = [autograd.Collective.apply("all_gather", each, rows) for each in inputs]
        else:
            inputs = list(comm.replicated(inputs, axes))
        for name, value in zip(names, inputs, strict=True):
            call = self.arguments.put(call, name, value)
        kernel = getattr(self.module.config, compat.EXPERTS_KERNEL) if self.may_swap else None
        swaps = kernel in ("auto", "grouped_mm", "batched_mm")  # these kernels call APPLY_GATE
        shown: dict[str, Any] = {name: self._parameter(name, swaps) for name in self.dims}
        if swaps:
            gate = getattr(self.module, compat.APPLY_GATE)
            shown[compat.APPLY_GATE] = lambda product: gate(self._swap(product))
        before = {"config": self.module.config} if kernel == "auto" else {}
        if before:
            shown["config"] = LocalConfig(self.module.config, {compat.EXPERTS_KERNEL: self._kernel(shown, inputs)})
        self.module.__dict__.update(shown)
        try:
            y = self.proceed(*call)
        finally:
            for name in shown:
                self.module.__dict__.pop(name)
            self.module.__dict__.update(before)
        return autograd.Collective.apply("reduce_scatter", y, rows) if split else comm.all_reduce(y, axes)

    def _kernel(self, shown: dict[str, Any], inputs: list[Tensor]) -> str:
        """Kernels order the rows of the first matmul's result differently, so ranks that exchange it need one kernel.
        The kernel is chosen from what all ranks have in common: the size of a stored chunk, and the kind of GPU."""
        if self.cards_differ:
            return "grouped_mm"
        from transformers.integrations.moe import get_best_experts_implementation

        weight = shown["gate_up_proj"]
        alike = SimpleNamespace(has_gate=True, gate_up_proj=weight, down_proj=weight[:, : weight.shape[1] // 2])
        return get_best_experts_implementation(alike, inputs[0], inputs[1])

    def _parameter(self, name: str, swaps: bool) -> Tensor:
        comm, parameter, dim = self.scheme.comm, _compat.parameter_table(self.module)[name], self.dims[name]
        if dim is None:  # the ranks' results are summed, so only rank 0 adds the last bias
            return comm.replicated([parameter], (self.axis,))[0] * (comm.rank == 0)
        if name not in self.cuts or (swaps and name != "down_proj"):
            return parameter.to_local()
        old = self.stored[name]
        new = (*old[:dim], self.cuts[name], *old[dim + 1 :])
        return comm.redistribute(parameter.to_local(), parameter.shape, old, new)

    def _swap(self, product: Tensor) -> Tensor:
        shape, new = (product.shape[0], 2 * self.width), ((), self.cuts["gate_up_proj"])
        return self.scheme.comm.redistribute(product, shape, ((), (self.axis,)), new)
