"""Norms over the last dimension, in the outer layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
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
from fusedtp.nn.probe import NormForm, norm_form


class _Norm(GridModule):
    _centred: bool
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

    def reset_parameters(self) -> None:
        self._fill(self.weight, self._initializers[0], nn.init.ones_)
        self._fill(self.bias, self._initializers[1], nn.init.zeros_)

    @claims_grid
    def forward(self, x: Tensor) -> Tensor:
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

        features = self._planned(outer, x, parameters, self.eps, enter, make)
        weight, bias = self._affine(parameters)
        return outer.leave(autograd.norm(x, weight, bias, self.eps, self._centred, features))

    def _affine(self, parameters: Sequence[Any]) -> Sequence[Any]:
        axes = self.replicated_over
        return self.scheme.replicated(self, parameters, axes) if axes else autograd.operands(parameters)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}, grid={self.grid}"
        )


class LayerNorm(_Norm):
    """`nn.LayerNorm` over the last dimension, in the outer layout."""

    _centred = True

    @classmethod
    def from_dense(cls, module: nn.LayerNorm, grid: Grid, **options: Any) -> Self:
        dense.expect(f"{cls.__name__}.from_dense", module, nn.LayerNorm)
        sizes = (module.normalized_shape, module.eps, module.elementwise_affine, module.bias is not None)
        return cls(*sizes, "meta", grid=grid, **options)._take(module)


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

    @classmethod
    def from_dense(cls, module: nn.Module, grid: Grid, **options: Any) -> Self:
        """From an `nn.RMSNorm`, or from a module that a numeric probe shows to compute the same."""
        return cls(*rms_options(f"{cls.__name__}.from_dense", module), "meta", grid=grid, **options)._take(module)


def rms_options(op: str, module: Any) -> tuple[Sequence[int], float | None, bool]:
    weight = None if isinstance(module, nn.RMSNorm) else getattr(module, "weight", None)
    form = norm_form(module, len(weight)) if isinstance(weight, Tensor) and weight.dim() == 1 else None
    if form and form.stock and not form.centred:
        dense.expect(op, module, type(module))
        return (form.width,), form.eps, True
    dense.expect(op, module, nn.RMSNorm)
    return module.normalized_shape, module.eps, module.weight is not None


class ProbedNorm(_Norm):
    """Stands in for a norm of any form that the probe knows."""

    def __init__(self, module: Any, form: NormForm, grid: Grid) -> None:
        present = [getattr(module, name, None) is not None for name in ("weight", "bias")]
        super().__init__(form.width, form.eps, present[0], present[1], "meta", grid=grid)
        self._centred, self._offset = form.centred, form.offset
        self._store()
        self._take(module)

    def _store(self) -> None:
        pass

    def _affine(self, parameters: Sequence[Any]) -> Sequence[Any]:
        if not self._offset:
            return super()._affine(parameters)
        weight, bias = self.scheme.replicated(self, parameters, self.replicated_over)
        wide = torch.promote_types(weight.dtype, torch.float32)  # a half type would round 1 + weight coarsely
        return weight.to(wide) + self._offset, bias if bias is None else bias.to(wide)


class HeadsNorm(ProbedNorm):
    """A norm over all heads of a projection, in the inner layout. `spans` are the features that each rank has."""

    def __init__(self, module: Any, form: NormForm, grid: Grid, spans: Sequence[Sequence[Span]]) -> None:
        super().__init__(module, form, grid)
        self._spans, self._own = spans, spans[self.scheme.inner.feature_rank]
        self._sizes = [sum(length for _, length in each) for each in spans]

    def spans_by_rank(self) -> tuple[tuple[Span, ...], ...]:
        topology, axis = self.scheme.comm.topology, "".join(self.scheme.inner.features)
        return tuple(
            tuple(self._spans[topology.coordinate(rank, axis)]) for rank in range(topology.size(*topology.names))
        )

    def _store(self) -> None:
        self.replicated_over = self.scheme.inner.axes
        for name, parameter in list(self.named_parameters()):
            setattr(self, name, self._empty(parameter.shape, ((),), "meta", None))

    def forward(self, x: Tensor) -> Tensor:
        comm, inner = self.scheme.comm, self.scheme.inner
        weight, bias = self._affine([self.weight, self.bias])
        weight, bias = [
            p if p is None or not inner.axes else autograd.joined([p.narrow(0, *span) for span in self._own])
            for p in (weight, bias)
        ]
        features = Partition(comm.axis_names[inner.features[0]], x.dim() - 1, self._sizes) if inner.features else None
        return inner.leave(autograd.norm(x, weight, bias, self.eps, self._centred, features or Partition()))
