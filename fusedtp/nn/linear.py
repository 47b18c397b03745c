"""Linear layers between the two layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusedtp._core import checks
from fusedtp._core.autograd import operands
from fusedtp._core.claims import claiming
from fusedtp._core.layout import LayoutSpec
from fusedtp._core.libraries import transposed_class
from fusedtp._core.schemes import Product
from fusedtp._core.sharding import Cut, Ragged, Span
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.batch_of_one import BatchOfOne
from fusedtp.nn.module import Device, GridModule, Initializer, local, uniform


def features_of(op: str, module: Any) -> tuple[int, int]:
    """A dense linear's, out and in."""
    transposed = transposed_class(module)
    dense.expect(op, module, transposed or nn.Linear)
    return module.weight.shape[:: -1 if transposed else 1]


class _Linear(GridModule):
    """The weight is stored in plain chunks, as DTensor needs. Where the layer computes on another cut (whole
    heads, or sections), it fetches the rows that it lacks on every call: optimizers and FSDP change a weight
    without leaving a trace, so a cache could go stale."""

    _is_column: bool
    _is_table = False  # too large to hold whole, even while it is initialised
    weight: Any
    bias: Any
    in_cut: Cut
    out_cut: Cut

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid: Grid,
        sections: int | Sequence[int] | None = None,
        head_dim: int | None = None,
        regather: bool = False,
        skip_bias_add: bool = False,
        pieces: int | None = None,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        super().__init__(grid)
        name, scheme, column = type(self).__name__, self.scheme, self._is_column
        checks.pieces(name, pieces)
        self.in_features, self.out_features = in_features, out_features
        self.regather, self.skip_bias_add, self.pieces = regather, skip_bias_add, pieces
        self._initializers, self.head_dim = (weight_init, bias_init), head_dim
        self._source, self._target = (scheme.outer, scheme.inner) if column else (scheme.inner, scheme.outer)
        self._stored = scheme.column_weight if column else scheme.row_weight
        self._transposed = False  # the parameter is [in, out], as in a Conv1D

        self.weight = self._empty((out_features, in_features), self._stored, device, dtype)
        self.register_parameter("bias", self._empty((out_features,), self._stored[:1], device, dtype) if bias else None)
        cut = scheme.inner.cut(name, out_features if column else in_features, sections, head_dim)
        self.in_cut, self.out_cut = (scheme.outer.features, cut) if column else (cut, scheme.outer.features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        default = uniform(self.in_features)
        self._fill(self.weight, self._initializers[0], default, in_blocks=self._is_table)
        self._fill(self.bias, self._initializers[1], default)

    @classmethod
    def from_dense(cls, module: nn.Module, grid: Grid, **options: Any) -> Self:
        """From an `nn.Linear`, or from Transformers' `Conv1D`, whose [in, out] weight keeps that shape."""
        source: Any = module
        n, k = features_of(f"{cls.__name__}.from_dense", module)
        layer = cls(k, n, source.bias is not None, "meta", grid=grid, **options)
        if transposed_class(module):
            layer._transposed, layer.weight = True, layer._empty((k, n), layer._stored[::-1], "meta", None)
        return layer._take(module)

    def forward(self, x: Tensor) -> Any:
        ahead = self.scheme.current.projected.get(self)
        return ahead[1] if ahead is not None and ahead[0] is x else project([self], x)[0]

    def _finish(self, output: Tensor) -> Tensor:
        return output

    def inner_spans(self, rank: int) -> tuple[Span, ...]:
        """The features that this rank has on the layer's inner side, in their order."""
        cut, size = (self.out_cut, self.out_features) if self._is_column else (self.in_cut, self.in_features)
        return self.scheme.comm.topology.spans(cut, size, rank)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, grid={self.grid}"

    def _checked(self, x: Tensor) -> list[Any]:
        shape, order = (self.out_features, self.in_features), -1 if self._transposed else 1
        self._check_stored("weight", shape[::order], self._stored[::order])
        self._check_stored("bias", shape[:1], self._stored[:1])
        self._check_input(x)
        return [*shape[::order], checks.gradients([self.weight, self.bias]), self.regather, self.pieces]

    def _recut(self) -> tuple[Tensor, Tensor | None]:
        """This rank's weight as [out, in], and its bias, in the cut that the layer computes on."""
        comm, (out_axes, in_axes) = self.scheme.comm, self._stored
        weight, bias = checks.autocast(local(self.weight)), checks.autocast(local(self.bias))
        weight, shape = weight.t() if self._transposed else weight, (self.out_features, self.in_features)
        if isinstance(self.out_cut, Ragged):
            weight = comm.redistribute(weight, shape, self._stored, (self.out_cut, in_axes))
            bias = bias if bias is None else comm.redistribute(bias, shape[:1], (out_axes,), (self.out_cut,))
        elif isinstance(
            self.in_cut, Ragged
        ):  # in 3D this also does the gather over x that the schedule would have done
            cut = Ragged(in_axes[0], self.in_cut.spans)
            weight = comm.redistribute(weight, shape, self._stored, (out_axes, cut), diverges=in_axes[1:])
        return weight, bias


class ColumnLinear(_Linear):
    """`nn.Linear` from the outer layout to the inner one.

    Args:
        sections: the sizes of fused outputs, such as q, k and v, or their number if they are equal. Each
            rank then gets its part of every section, one after another.
        head_dim: keeps heads of this size whole, and deals them as evenly as can be.
        regather: saves only the input's shard, and gathers it again in backward.
        skip_bias_add: returns `(output, bias)` and leaves the addition to the caller.
        pieces: overrides the cost model. See `fusedtp.functional`.
        weight_init, bias_init: functions like those of `torch.nn.init`, applied as if to the full tensor.
    """

    _is_column = True


class RowLinear(_Linear):
    """`nn.Linear` from the inner layout to the outer one. The options are `ColumnLinear`'s."""

    _is_column = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid: Grid,
        head_dim: int | None = None,
        regather: bool = False,
        skip_bias_add: bool = False,
        pieces: int | None = None,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        options: Any = {"head_dim": head_dim, "regather": regather, "skip_bias_add": skip_bias_add, "pieces": pieces}
        options |= {"weight_init": weight_init, "bias_init": bias_init}
        super().__init__(in_features, out_features, bias, device, dtype, grid=grid, **options)


def enter(layers: Sequence[_Linear], x: Tensor, layout: LayoutSpec) -> list[int]:
    first = layers[0]
    features = first.in_features, first.in_cut if layout is first._source else layout.features
    return layout.enter(
        type(first).__name__, x, features, lambda: {"the layer": [each._checked(x) for each in layers]}, least_dims=2
    )


@claiming(lambda layers, *_, **__: [layers[0].scheme.comm.name])
def project(layers: Sequence[_Linear], x: Tensor, known: list[int] | None = None, whole: bool = False) -> list[Any]:
    """The outputs of layers of one kind that read the same input, which travels once.

    With `known`, the caller has checked `x`, and will use the result with this whole shape at hand, so it need not
    divide evenly. `x` may then be `whole`.
    """
    if type(x) is BatchOfOne:
        return x.through(lambda plain: project(layers, plain))
    first, x = layers[0], checks.autocast(x)
    scheme, target, skips = first.scheme, first._target, first.skip_bias_add
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    width = sum([layer.out_features for layer in layers])

    def make(shape: list[int]) -> Any:
        product = Product(first._is_column, shape, first.in_cut, width, first.regather, first.pieces, whole)
        return scheme.plan(product), None if known or target.divides(shape) else shape

    if known:
        plan, uneven = make(known)
    else:
        options, source = (width, first.regather, first.pieces), first._source
        plan, uneven = first._planned(source, x, weights + biases, options, lambda: enter(layers, x, source), make)
    if uneven:
        scheme.saw_uneven(type(first).__name__, uneven, target)
    for index, layer in enumerate(layers):
        if layer._transposed or type(layer.in_cut) is Ragged or type(layer.out_cut) is Ragged:
            weights[index], biases[index] = layer._recut()
    shared: Sequence[Any]
    if skips:
        shared = [checks.autocast(bias) for bias in scheme.comm.replicated(biases, target.tokens)]
    else:
        shared = scheme.comm.replicated(biases, scheme.bias_axes) if scheme.bias_axes else operands(biases)
    outputs = plan.run(x, operands(weights), [None] * len(layers) if skips else shared)
    outputs = [target.leave(layer._finish(output)) for layer, output in zip(layers, outputs, strict=True)]
    return list(zip(outputs, shared, strict=True)) if skips else outputs
