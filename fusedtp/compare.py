"""`compare_with_dense`, which checks that a parallelized copy of a model computes what the model does."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.headers import Description, agree
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Sharding
from fusedtp.convert.example import call_of
from fusedtp.convert.user_hooks import local_hook
from fusedtp.grid import Grid
from fusedtp.hf import compat
from fusedtp.models import parallelize, scheme_for
from fusedtp.nn.grouped import GroupedColumnLinear
from fusedtp.nn.linear import ColumnLinear, RowLinear
from fusedtp.nn.probe import without_tf32
from fusedtp.plan import Plan

_OP = "compare_with_dense"
TOLERANCE = 1e-3
# A gradient's error is taken relative to at least this fraction of the largest gradient. A gradient that should be 0,
# as that of a key projection's bias, is nothing but rounding.
_FLOOR = 1e-3


@dataclasses.dataclass(frozen=True)
class Report:
    """The relative error of each output, gradient and buffer, by name. Each is the largest over the ranks."""

    outputs: dict[str, float]
    gradients: dict[str, float]
    first_difference: str | None = None  # the name of the first module that differs, if any does
    buffers: dict[str, float] = dataclasses.field(default_factory=dict)  # only those that the pass has changed

    @property
    def ok(self) -> bool:
        return all(e <= TOLERANCE for each in (self.outputs, self.gradients, self.buffers) for e in each.values())

    def __str__(self) -> str:
        rows = {**self.outputs, **{f"gradient of {name}": error for name, error in self.gradients.items()}}
        rows |= {f"buffer {name}": error for name, error in self.buffers.items()}
        width = max(map(len, rows))
        lines = [f"{name:{width}} {e:8.1e}{'' if e <= TOLERANCE else '  DIFFERS'}" for name, e in rows.items()]
        summary = f"PASS: every relative error is within {TOLERANCE:.0e}."
        if not self.ok:
            summary = f"FAIL: the first module that differs is {self.first_difference or 'the model itself'}."
        return "\n".join([*lines, summary])


def compare_with_dense(model: nn.Module, grid: Grid, batch: Any, plan: Plan | None = None) -> Report:
    """Runs `batch` forward and backward through a dense and a parallelized copy of `model`, and prints their
    differences on the grid's first rank. Both copies run in training mode, and in float32 or wider.

    A dropout mask on shards cannot equal the dense one. So each module whose own code draws random numbers is put in
    evaluation mode, while its children stay in training mode.

    Args:
        batch: a tensor, a tuple of arguments, or a mapping of keyword arguments.
        plan: as for `parallelize`. Unless the model holds one of Transformers', `batch` also serves as the `example`.
    """
    scheme = scheme_for(_OP, model, grid)

    def describe() -> Description:
        if any(isinstance(p, DTensor) or p.is_meta for p in model.parameters()):
            raise ValueError(f"{_OP}: expected a dense model with values, got distributed or meta parameters")
        return {"the number of parameters": sum(p.numel() for p in model.parameters())}, []

    agree(scheme.comm.group, _OP, describe)
    dense = copy.deepcopy(model).train()
    for tensor in (*dense.parameters(), *dense.buffers()):
        tensor.grad = None
        tensor.data = scheme.comm.from_rank_0(_wide(tensor, scheme), [()] * tensor.dim(), scheme.device)
    inputs = _Batch(batch, scheme)
    noisy = _noisy(copy.deepcopy(dense), inputs)
    example = None if any(isinstance(module, compat.pretrained_model()) for module in model.modules()) else batch
    pair = _Pair(parallelize(copy.deepcopy(dense), grid, plan, example=example), dense, scheme, inputs)
    for name, module in (*pair.ours.named_modules(), *dense.named_modules()):
        module.training = module.training and name not in noisy
    with torch.enable_grad(), without_tf32():
        report = Report(pair.outputs(), pair.gradients(), buffers=pair.buffers())
        if not report.ok:
            report = dataclasses.replace(report, first_difference=pair.first_difference(report))
    if scheme.comm.rank == 0:
        print(report, flush=True)
    return report


def _wide(value: Tensor, scheme: Scheme) -> Tensor:
    dtype = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else None
    return value.detach().to(scheme.device, dtype)


def _tensors(value: Any, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors in nested containers, with names such as "output.logits"."""
    if isinstance(value, Tensor):
        yield from [(name, value)] if value.is_floating_point() else []
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}.{key}")


def _rms(tensor: Tensor) -> float:
    return float(tensor.detach().double().nan_to_num(math.inf, 0, 0).norm()) / math.sqrt(max(tensor.numel(), 1))


def _error(actual: Tensor, expected: Tensor, floor: float = 0) -> float:
    difference = torch.where(actual == expected, 0, actual - expected)  # masked logits have equal infinities
    if not difference.isfinite().all():
        return math.inf
    return _rms(difference) / max(_rms(expected), floor, 1e-30)


class _Batch:
    def __init__(self, batch: Any, scheme: Scheme) -> None:
        def widen(tensor: Tensor) -> Tensor:
            return _wide(tensor, scheme).requires_grad_(tensor.requires_grad)

        args, kwargs = call_of(batch)
        self.call, self.random = _compat.map_tensors(widen, (list(args), kwargs)), scheme.random

    def run(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Runs `model` on a copy of the batch. Returns the outputs, and the copied inputs that require gradients."""
        args, kwargs = copy.deepcopy(self.call)
        inputs = {name: x for each in (args, kwargs) for name, x in _tensors(each, "input") if x.requires_grad}
        args, kwargs = _compat.map_tensors(Tensor.clone, (args, kwargs))  # the model may change them in place
        with self.random.seeded():  # so that the noise that remains is the same in both copies and on all ranks
            return dict(_tensors(model(*args, **kwargs))), inputs


@torch.no_grad()
def _noisy(model: nn.Module, batch: _Batch) -> set[str]:
    """The names of the modules whose own code draws random numbers in training. This leaves hooks on `model`."""
    names = {module: name for name, module in model.named_modules()}
    running: list[nn.Module] = []
    found: set[nn.Module] = set()
    state = 0

    def note() -> None:
        """Attributes a change of the random state since the last hook to the innermost running module."""
        nonlocal state
        before, state = state, batch.random.digest()
        if running and state != before:
            found.add(running[-1])

    def enter(module: nn.Module, args: Any) -> None:
        note()
        running.append(module)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        note()
        running.pop()

    for module in names:
        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave)
    batch.run(model)
    # A module that skips layers at random hides what those layers draw, so run again with its own noise turned off.
    while any(module.training for module in found):
        for module in found:
            module.training = False
        batch.run(model)
    return {names[module] for module in found}


class _Pair:
    """The parallelized and the dense copy. Call `outputs` first: it runs the pass that the other methods look at."""

    def __init__(self, ours: nn.Module, dense: nn.Module, scheme: Scheme, batch: _Batch) -> None:
        self.ours, self.dense, self.scheme, self.batch = ours, dense, scheme, batch
        self.before = {name: buffer.clone() for name, buffer in dense.named_buffers()}

    def _worst(self, errors: dict[str, float]) -> dict[str, float]:
        """Each error's maximum over the ranks."""
        if not errors:
            return {}
        values = torch.tensor(list(errors.values()), dtype=torch.float64, device=self.scheme.device)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.scheme.comm.group)
        return dict(zip(errors, values.tolist(), strict=True))

    def _shard(self, sharding: Sharding, whole: Tensor) -> Tensor:
        for dim, cut in enumerate(sharding):
            spans = self.scheme.comm.topology.spans(cut, whole.shape[dim], self.scheme.comm.rank)
            whole = torch.cat([whole.narrow(dim, *span) for span in spans], dim)
        return whole

    def _part(self, actual: Tensor, whole: Tensor, module: Any = None) -> Callable[[Tensor], Tensor] | None:
        """A function that cuts this rank's tensor `actual` out of the dense one. Of the layouts that give its shape,
        this takes the one with the least error. None if there is no such layout."""
        outer, inner, dims = self.scheme.outer, self.scheme.inner, whole.dim()
        shardings = [(), outer.sharding(dims), inner.sharding(dims, getattr(module, "out_cut", None))] if dims else [()]
        cuts: list[Callable[[Tensor], Tensor]] = [functools.partial(self._shard, each) for each in shardings]
        tokens = next((t.shape[:2] for t in _compat.tensors_in(self.batch.call) if t.dim() > 1), None)
        if tokens and dims == 2 and len(whole) == tokens.numel():  # the model has flattened the batch and the sequence
            cuts.append(lambda x: self._shard(outer.sharding(3), x.unflatten(0, tokens)).flatten(0, 1))
        fitting = [each for each in cuts if each(whole).shape == actual.shape]
        return min(fitting, key=lambda each: _error(actual, each(whole)), default=None)

    def outputs(self) -> dict[str, float]:
        """The outputs' errors. This also runs backward, with random gradients for the outputs."""
        (expected, self.dense_inputs), (actual, self.our_inputs) = map(self.batch.run, (self.dense, self.ours))
        if not expected:
            raise TypeError(f"{_OP}: expected the model to return floating-point tensors, got none")
        generator, errors = torch.Generator().manual_seed(0), {}
        dense_roots, our_roots = [], []  # outputs, each with its gradient
        for name, whole in expected.items():
            part = self._part(actual[name], whole) if name in actual else None
            errors[name] = _error(actual[name], part(whole)) if part else math.inf
            noise = torch.randn(whole.shape, generator=generator, device="cpu").to(whole)
            upstream = noise / math.sqrt(max(whole.numel(), 1))
            if whole.requires_grad:
                dense_roots.append((whole, upstream))
                # Backward runs even from an output of the wrong shape, since other ranks may be waiting for it.
                if name in actual and actual[name].requires_grad:
                    our_roots.append((actual[name], part(upstream) if part else torch.zeros_like(actual[name])))
        for roots in filter(None, (dense_roots, our_roots)):
            torch.autograd.backward([output for output, _ in roots], [upstream for _, upstream in roots])
        return self._worst(errors)

    def gradients(self) -> dict[str, float]:
        ours, errors = dict(self.ours.named_parameters()) | self.our_inputs, dict[str, float]()
        floor = _FLOOR * max([_rms(p.grad) for p in self.dense.parameters() if p.grad is not None], default=0)
        for name, parameter in (*self.dense.named_parameters(), *self.dense_inputs.items()):
            actual: Any = ours[name].grad
            if actual is None or parameter.grad is None:
                errors |= {name: 0.0 if actual is parameter.grad else math.inf} if parameter.requires_grad else {}
            else:
                actual = actual.full_tensor() if isinstance(actual, DTensor) else actual
                errors[name] = _error(actual, parameter.grad, floor)
        return self._worst(errors)

    def buffers(self) -> dict[str, float]:
        ours, errors, changed = dict(self.ours.named_buffers()), {}, set()
        for name, expected in self.dense.named_buffers():
            actual, before = ours.get(name), self.before.get(name)
            errors[name] = math.inf
            if actual is not None and actual.shape == expected.shape:
                errors[name] = _error(actual.double(), expected.double())
            changed |= {name} if before is None or not before.equal(expected) else set()
        return {name: error for name, error in self._worst(errors).items() if error or name in changed}

    @torch.no_grad()
    def _record(self, model: nn.Module) -> dict[str, Tensor]:
        """Runs `model`, and returns each module's first output, in the order in which the modules return."""
        found: dict[str, Tensor] = {}

        def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
            for _, tensor in list(_tensors(output))[:1]:
                found.setdefault(name, tensor.clone())

        for name, module in model.named_modules():
            module.register_forward_hook(local_hook(functools.partial(keep, name)))
        self.batch.run(model)
        return found

    def first_difference(self, report: Report) -> str:
        """The first module whose output differs. If all outputs agree, the last module with a wrong gradient or
        buffer, which is the first that backward reaches. An empty name means the model itself."""
        expected, actual, modules = self._record(self.dense), self._record(self.ours), dict(self.ours.named_modules())
        errors, blocks = {}, set[str]()
        for name, whole in expected.items():
            module, parent = modules.get(name), name.rpartition(".")[0]
            # `blocks` has the parents that have run a column-wise linear and not yet a row-wise one. In between, only
            # our linears' outputs can be compared, since only they tell how the heads are split.
            linear = isinstance(module, ColumnLinear | RowLinear)
            blocks = blocks | {parent} if isinstance(module, ColumnLinear) else blocks - {parent} if linear else blocks
            comparable = (linear or parent not in blocks) and not isinstance(module, GroupedColumnLinear)
            part = self._part(actual[name], whole, module) if comparable and name in actual else None
            errors[name] = _error(actual[name], part(whole)) if part else 0.0
        wrong = [name for name, error in self._worst(errors).items() if error > TOLERANCE]
        if wrong or any(error > TOLERANCE for error in report.outputs.values()):
            return wrong[0] if wrong else ""
        errors = report.buffers | {name: e for name, e in report.gradients.items() if name not in self.dense_inputs}
        owners = [name.rpartition(".")[0] for name, error in errors.items() if error > TOLERANCE] or [""]
        return next((name for name in reversed(expected) if name in owners), owners[-1])
