"""Norms over the last dimension, in the outer layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import autograd, checks
from fusedtp._core.autograd import Partition
from fusedtp._core.claims import claims_grid
from fusedtp._core.sharding import Span
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.batch_of_one import BatchOfOne
from fusedtp.nn.module import Device, GridModule, Initializer
from fusedtp.nn.probe import NormForm, norm_form, width_of


class _Norm(GridModule):
    _centred: bool
    _offset = 0  # added to the weight
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid: Grid,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        super().__init__(grid)
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        if len(shape) != 1:
            raise ValueError(f"{type(self).__name__}: expected normalized_shape to have one dimension, got {shape}")
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self._initializers, self.replicated_over = (weight_init, bias_init), self.scheme.outer.tokens
        for name, wanted in (("weight", elementwise_affine), ("bias", elementwise_affine and bias)):
            self.register_parameter(
                name, self._empty(shape, (self.scheme.outer.features,), device, dtype) if wanted else None
            )
        self.reset_parameters()

    @classmethod
    def from_dense(cls, module: nn.Module, grid: Grid, **options: Any) -> Self:
        """From torch's norm of this kind, or from a module that a numeric probe shows to compute the same."""
        op = f"{cls.__name__}.from_dense"
        form = form_of(op, module)
        if not form.stock or form.centred != cls._centred:
            dense.expect(op, module, nn.LayerNorm if cls._centred else nn.RMSNorm)
        return cls.from_form(module, form, grid, **options)

    @classmethod
    def from_form(cls, module: nn.Module, form: NormForm, grid: Grid, **options: Any) -> Self:
        affine = getattr(module, "weight", None) is not None
        layer = cls(form.width, form.eps, affine, device="meta", grid=grid, **options)
        layer.bias = None if getattr(module, "bias", None) is None else layer.bias
        layer._centred, layer._offset = form.centred, form.offset
        return layer._take(module)

    def reset_parameters(self) -> None:
        self._fill(self.weight, self._initializers[0], nn.init.zeros_ if self._offset else nn.init.ones_)
        self._fill(self.bias, self._initializers[1], nn.init.zeros_)

    def forward(self, x: Tensor) -> Tensor:
        cached = self._cached(self.scheme.outer, [self], x, self.eps)
        return self._check_and_normalize(x) if cached is None else self._normalize(x, *cached)

    @claims_grid
    def _check_and_normalize(self, x: Tensor) -> Tensor:
        if type(x) is BatchOfOne:
            return x.through(self.forward)
        outer, comm, width = self.scheme.outer, self.scheme.comm, self.normalized_shape[0]
        op, parameters = type(self).__name__, [self.weight, self.bias]

        def check() -> dict[str, Any]:
            for name in ("weight", "bias"):
                self._check_stored(name, (width,), (outer.features,))
            if x.shape[-1] == comm.extent(outer.features, width):  # otherwise the layout has the better message
                checks.norm_arguments(op, x, *_compat.unwrap(autograd.operands(parameters))[0], eps=self.eps)  # type: ignore[misc]
            return {"the layer": [width, self.eps, checks.gradients(parameters)]}

        def enter() -> list[int]:
            return outer.enter(op, x, (width, outer.features), check, least_dims=2)

        def make(shape: list[int]) -> Partition:
            return comm.partition(outer.features[0], len(shape) - 1, width) if outer.features else Partition()

        return self._normalize(x, parameters, self._schedule(outer, [self], x, self.eps, enter, make))

    def _normalize(self, x: Tensor, parameters: Sequence[Any], features: Partition) -> Tensor:
        weight, bias = self._affine(parameters)
        return self.scheme.outer.leave(autograd.norm(x, weight, bias, self.eps, self._centred, features))

    def _affine(self, parameters: Sequence[Any]) -> Sequence[Any]:
        axes = self.replicated_over
        if not self._offset:
            return self.scheme.replicated(self, parameters, axes) if axes else autograd.operands(parameters)
        weight, bias = self.scheme.replicated(self, parameters, axes)
        wide = torch.promote_types(weight.dtype, torch.float32)  # a half type would round 1 + weight coarsely
        return weight.to(wide) + self._offset, bias if bias is None else bias.to(wide)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}, grid={self.grid}"
        )


class LayerNorm(_Norm):
    """`nn.LayerNorm` over the last dimension, in the outer layout."""

    _centred = True


class RMSNorm(_Norm):
    """`nn.RMSNorm` over the last dimension, in the outer layout."""

    _centred = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid: Grid,
        weight_init: Initializer | None = None,
    ) -> None:
        super().__init__(
            normalized_shape, eps, elementwise_affine, False, device, dtype, grid=grid, weight_init=weight_init
        )


def form_of(op: str, module: nn.Module, width: int | None = None, may_gate: bool = False) -> NormForm:
    """Returns what a dense norm computes, and raises unless one of our norms can replace it."""
    form = norm_form(module, width, may_gate) if (width := width or width_of(module)) else None
    dense.expect(op, module, type(module) if form else nn.LayerNorm if isinstance(module, nn.LayerNorm) else nn.RMSNorm)
    if form is None:
        raise TypeError(f"{op}: expected a LayerNorm or an RMSNorm over one dimension, got {module}")
    return form


class ProbedNorm(_Norm):
    """Replaces a norm that torch has no class for, such as Gemma's, which scales by `1 + weight`."""


def _within(spans: Sequence[Span], low: int, high: int) -> int:
    return sum(max(min(start + length, high) - max(start, low), 0) for start, length in spans)


class HeadsNorm(ProbedNorm):
    """A norm over all heads of a projection, in the inner layout. `spans` are the features that each rank has.
    `groups` and `gate` are as in `NormForm`."""

    def __init__(self, *args: Any, spans: Sequence[Sequence[Span]], groups: int, gate: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.replicated_over = self.scheme.inner.axes
        for name, parameter in list(self.named_parameters()):
            setattr(self, name, self._empty(parameter.shape, ((),), "meta", None))
        self._spans, self._own = spans, spans[self.scheme.inner.feature_rank]
        self._gate, size = gate, self.normalized_shape[0] // groups
        # For each group, how many of its features each rank has.
        self._sizes = [[_within(each, group * size, (group + 1) * size) for each in spans] for group in range(groups)]

    def spans_by_rank(self) -> tuple[tuple[Span, ...], ...]:
        topology, axis = self.scheme.comm.topology, "".join(self.scheme.inner.features)
        return tuple(
            tuple(self._spans[topology.coordinate(rank, axis)]) for rank in range(topology.size(*topology.names))
        )

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            return self.scheme.inner.leave(self._normalize_groups(x))
        wide = torch.promote_types(x.dtype, torch.float32)
        y, gate = x.to(wide), F.silu(gate.to(wide))
        y = self._normalize_groups(y * gate) if self._gate == "before" else self._normalize_groups(y) * gate
        return self.scheme.inner.leave(y.to(x.dtype))

    def _normalize_groups(self, x: Tensor) -> Tensor:
        """Every rank takes part in the sum of every group's statistics, with no features if it lacks that group."""
        inner, lengths = self.scheme.inner, [sizes[self.scheme.inner.feature_rank] for sizes in self._sizes]
        operands: list[Any] = [x]
        for p in self._affine([self.weight, self.bias]):
            p = p if p is None or not inner.axes else autograd.joined([p.narrow(0, *span) for span in self._own])
            operands.append(p.to(x.dtype) if self._gate and p is not None else p)
        by_group = [[t] * len(lengths) if t is None or len(lengths) == 1 else t.split(lengths, -1) for t in operands]
        line, results = self.scheme.comm.axis_names[inner.features[0]] if inner.features else "", []
        for part, weight, bias, sizes in zip(*by_group, self._sizes, strict=True):
            features = Partition(line, x.dim() - 1, sizes) if line else Partition()
            results.append(autograd.norm(part, weight, bias, self.eps, self._centred, features))
        return results[0] if len(results) == 1 else torch.cat(results, -1)
