"""Linear layers between the two layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import checks
from fusedtp._core.autograd import Schedule, operands
from fusedtp._core.claims import claiming
from fusedtp._core.layout import Layout
from fusedtp._core.libraries import transposed_class
from fusedtp._core.schemes import Product
from fusedtp._core.sharding import Axes, Cut, Ragged, Span
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.batch_of_one import BatchOfOne
from fusedtp.nn.module import Device, GridModule, Initializer, local, uniform


def features_of(op: str, module: Any) -> tuple[int, int]:
    """The numbers of output and input features of a dense linear. Any other module is refused."""
    transposed = transposed_class(module)
    dense.expect(op, module, transposed or nn.Linear)
    return module.weight.shape[:: -1 if transposed else 1]


class WeightAndBias(GridModule):
    """The parameters of an `nn.Linear`. The weight is split as `_stored` says, and the bias as the weight's rows."""

    _is_table = False  # too large to hold whole, even while it is initialised
    _transposed = False  # the parameter is [in, out], as in a Conv1D
    _initializers: tuple[Initializer | None, Initializer | None]
    _stored: tuple[Axes, ...]
    weight: Any
    bias: Any

    def _allocate(self, inputs: int, outputs: int, bias: bool, device: Device, dtype: torch.dtype | None) -> None:
        self.in_features, self.out_features = inputs, outputs
        self.weight = self._empty((outputs, inputs), self._stored, device, dtype)
        self.register_parameter("bias", self._empty((outputs,), self._stored[:1], device, dtype) if bias else None)

    def reset_parameters(self) -> None:
        default = uniform(self.in_features)
        self._fill(self.weight, self._initializers[0], default, in_blocks=self._is_table)
        self._fill(self.bias, self._initializers[1], default)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, grid={self.grid}"

    def _checked(self, x: Tensor) -> list[Any]:
        """Checks the parameters and `x`, and returns the facts about this layer that all ranks must share."""
        shape, order = (self.out_features, self.in_features), -1 if self._transposed else 1
        self._check_stored("weight", shape[::order], self._stored[::order])
        self._check_stored("bias", shape[:1], self._stored[:1])
        self._check_input(x)
        return [*shape[::order], checks.gradients([self.weight, self.bias])]


class _Linear(WeightAndBias):
    """The weight is stored in `torch.chunk`'s blocks, as DTensor needs. A layer that computes on another split, such
    as whole heads or sections, fetches the rows that it lacks on every call. It cannot keep them, because optimizers
    and FSDP change a weight without leaving a trace."""

    _is_column: bool
    _repeats: tuple[int, ...] = (1,)  # how often the output repeats each of this rank's heads: see grouped.py
    _lengths: list[int]  # the features of each of those heads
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
        self.regather, self.skip_bias_add, self.pieces = regather, skip_bias_add, pieces
        self._initializers, self.head_dim = (weight_init, bias_init), head_dim
        self._source, self._target = (scheme.outer, scheme.inner) if column else (scheme.inner, scheme.outer)
        self._stored = scheme.column_weight if column else scheme.row_weight

        self._allocate(in_features, out_features, bias, device, dtype)
        cut = scheme.inner.cut(name, out_features if column else in_features, sections, head_dim)
        self.in_cut, self.out_cut = (scheme.outer.features, cut) if column else (cut, scheme.outer.features)
        self.reset_parameters()

    @classmethod
    def from_dense(cls, module: nn.Module, grid: Grid, **options: Any) -> Self:
        """Converts an `nn.Linear`, or a linear with an [in, out] weight such as GPT-2's, which keeps that shape."""
        source: Any = module
        n, k = features_of(f"{cls.__name__}.from_dense", module)
        layer = cls(k, n, source.bias is not None, "meta", grid=grid, **options)
        if transposed_class(module):
            layer._transposed, layer.weight = True, layer._empty((k, n), layer._stored[::-1], "meta", None)
        return layer._take(module)

    def forward(self, x: Tensor) -> Any:
        ahead = self.scheme.current.projected.get(self)
        return ahead[1] if ahead is not None and ahead[0] is x else project([self], x)[0]

    def _repeat_heads(self, output: Tensor) -> Tensor:
        if max(self._repeats) == 1:
            return output
        heads = output.split(self._lengths, -1)
        return torch.cat([head for head, count in zip(heads, self._repeats, strict=True) for _ in range(count)], -1)

    def inner_spans(self, rank: int) -> tuple[Span, ...]:
        """The features that this rank has on the layer's inner side, in their order."""
        cut, size = (self.out_cut, self.out_features) if self._is_column else (self.in_cut, self.in_features)
        return self.scheme.comm.topology.spans(cut, size, rank)

    def _recut(self) -> tuple[Tensor, Tensor | None]:
        """This rank's weight as [out, in], and its bias, split as the layer computes on them and not as stored."""
        comm, (out_axes, in_axes) = self.scheme.comm, self._stored
        weight, bias = checks.autocast(local(self.weight)), checks.autocast(local(self.bias))
        weight, shape = weight.t() if self._transposed else weight, (self.out_features, self.in_features)
        if isinstance(self.out_cut, Ragged):
            weight = comm.redistribute(weight, shape, self._stored, (self.out_cut, in_axes))
            bias = bias if bias is None else comm.redistribute(bias, shape[:1], (out_axes,), (self.out_cut,))
        elif isinstance(self.in_cut, Ragged):
            # In 3D this also gathers the weight along the x axis, which the schedule would otherwise do.
            cut = Ragged(in_axes[0], self.in_cut.spans)
            weight = comm.redistribute(weight, shape, self._stored, (out_axes, cut), diverges=in_axes[1:])
        return weight, bias


class ColumnLinear(_Linear):
    """`nn.Linear` from the outer layout to the inner one.

    Args:
        sections: the sizes of fused outputs, such as q, k and v, or their number if they are equal. Each
            rank then gets its part of every section, one after another.
        head_dim: keeps heads of this size whole, and divides them among the ranks as evenly as possible.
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


def enter(layers: Sequence[_Linear], x: Tensor, layout: Layout) -> list[int]:
    """Checks `x` as the input of these layers in this layout, and returns its whole shape."""
    first = layers[0]
    features = first.in_features, first.in_cut if layout is first._source else layout.features

    def check() -> dict[str, Any]:
        return {"the layer": [[*each._checked(x), each.regather, each.pieces] for each in layers]}

    return layout.enter(type(first).__name__, x, features, check, least_dims=2)


class _Projection(NamedTuple):
    """What a layer keeps about a call that it has checked."""

    schedule: Schedule
    uneven: list[int] | None  # the output's whole shape, if its tokens do not divide evenly
    is_direct: bool  # the schedule takes the parameters as they are stored, and returns the layers' outputs


def project(layers: Sequence[_Linear], x: Tensor) -> Sequence[Any]:
    """The outputs of layers of one kind that read the same input, which travels only once."""
    first = layers[0]
    x = checks.autocast(x) if _compat.any_autocast() else x
    cached = first._cached(first._source, layers, x, (first.regather, first.pieces, first.skip_bias_add))
    if cached is None or not cached[1].is_direct:
        return check_and_project(layers, x)
    (parameters, projection), count = cached, len(layers)
    outputs = projection.schedule.run(x, parameters[:count], parameters[count:])
    first._target.leave(outputs[0])  # all the outputs come from one autograd node
    return outputs


@claiming(lambda layers, *_, **__: [layers[0].scheme.comm.name])
def check_and_project(
    layers: Sequence[_Linear], x: Tensor, shape: list[int] | None = None, whole: bool = False
) -> Sequence[Any]:
    """`project` for any call. A caller that has checked `x` itself passes its whole `shape`. The tokens then need not
    divide evenly, and `x` may be `whole`."""
    if type(x) is BatchOfOne:
        return x.through(lambda plain: project(layers, plain))
    first, x = layers[0], checks.autocast(x)
    scheme, source, target, skips = first.scheme, first._source, first._target, first.skip_bias_add
    recut = [layer._transposed or Ragged in (type(layer.in_cut), type(layer.out_cut)) for layer in layers]

    def make(found: list[int]) -> _Projection:
        width = sum([layer.out_features for layer in layers])
        product = Product(first._is_column, found, first.in_cut, width, first.regather, first.pieces, whole)
        uneven = None if shape or target.divides(found) else found
        repeats = any([max(layer._repeats) > 1 for layer in layers])
        sums_bias = bool(scheme.bias_axes) and any([layer.bias is not None for layer in layers])
        return _Projection(
            scheme.schedule(product), uneven, not (uneven or skips or repeats or sums_bias or any(recut))
        )

    options = first.regather, first.pieces, skips
    made = make(shape) if shape else first._schedule(source, layers, x, options, lambda: enter(layers, x, source), make)
    if made.uneven:
        scheme.saw_uneven(type(first).__name__, made.uneven, target)
    pairs = [layer._recut() if recut[index] else (layer.weight, layer.bias) for index, layer in enumerate(layers)]
    biases: Sequence[Any] = [bias for _, bias in pairs]
    if skips:
        biases = [checks.autocast(bias) for bias in scheme.comm.replicated(biases, target.tokens)]
    else:
        biases = scheme.comm.replicated(biases, scheme.bias_axes) if scheme.bias_axes else operands(biases)
    outputs = made.schedule.run(x, operands([weight for weight, _ in pairs]), [None] * len(layers) if skips else biases)
    outputs = [target.leave(layer._repeat_heads(output)) for layer, output in zip(layers, outputs, strict=True)]
    return list(zip(outputs, biases, strict=True)) if skips else outputs
