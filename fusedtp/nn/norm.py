"""Norms over the last dimension, in the outer layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import autograd, checks
from fusedtp._core.autograd import Partition
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.batch_of_one import BatchOfOne
from fusedtp.nn.module import Device, GridModule, Initializer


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
        self._initializers, self.copied_over = (weight_init, bias_init), self.scheme.outer.tokens
        for name, wanted in (("weight", elementwise_affine), ("bias", elementwise_affine and bias)):
            self.register_parameter(
                name, self._empty(shape, (self.scheme.outer.features,), device, dtype) if wanted else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._fill(self.weight, self._initializers[0], nn.init.ones_)
        self._fill(self.bias, self._initializers[1], nn.init.zeros_)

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
        weight, bias = comm.copied(parameters, outer.tokens, self) if outer.tokens else autograd.operands(parameters)
        return outer.leave(autograd.norm(x, weight, bias, self.eps, self._centred, features))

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
    eps = dense.rms_epsilon(module) if isinstance(module, nn.Module) and not isinstance(module, nn.RMSNorm) else None
    dense.expect(op, module, nn.RMSNorm if eps is None else type(module))
    if eps is None:
        return module.normalized_shape, module.eps, module.weight is not None
    return module.weight.shape, eps, True
