"""How an activation is sharded over a grid."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp._core import checks, partial, whole_results
from fusedtp._core.claims import claims_grid
from fusedtp._core.comparisons import BATCH
from fusedtp._core.headers import Description, Fields, agree, by_rank
from fusedtp._core.sharding import Axes, Cut, Sharding, Topology, cut_sections, unsplit

if TYPE_CHECKING:
    from fusedtp._core.schemes import Scheme

# The number of features and their cut, or a function that gives the cut of any number.
Features = tuple[int, Cut] | Callable[[int], Cut]


class Layout:
    """How a grid shards activations: the axes that split the batch, the sequence and the features. Activations are
    `[batch, sequence, ..., features]` or `[rows, features]`. Use `grid.outer` or `grid.inner`."""

    def __init__(self, scheme: Scheme, name: str, batch: Axes, sequence: Axes, features: Axes) -> None:
        self.scheme, self.comm, self.name = scheme, scheme.comm, name
        self.batch, self.sequence, self.features = batch, sequence, features
        self.tokens = batch + sequence
        self.axes = self.tokens + features
        self.feature_rank = self.comm.coordinate(features[0]) if features else 0

    def __repr__(self) -> str:
        parts = zip("BSF", (self.batch, self.sequence, self.features), strict=True)
        return f"the {self.name} layout [{', '.join(f'{n}:' + ','.join(axes) if axes else n for n, axes in parts)}]"

    def __deepcopy__(self, memo: dict[int, Any]) -> Layout:
        return self

    @claims_grid
    def split(
        self, full: Tensor, *, sections: int | Sequence[int] | None = None, head_dim: int | None = None
    ) -> Tensor:
        """This rank's block of a tensor that all ranks hold. Backward gathers the gradient."""
        op = f"{self.name}.split"

        def check() -> Fields:
            self.cut(op, full.shape[-1], sections, head_dim)
            return {"the cut": [sections, head_dim]}

        self.scheme.whole.enter(op, full, check=check, floating=False)
        cut = self.cut(op, full.shape[-1], sections, head_dim)
        return _mark(self.receive(op, full, full.shape, unsplit(full.dim()), cut=cut), "samples")

    @claims_grid
    def gather(
        self, local: Tensor, *, sections: int | Sequence[int] | None = None, head_dim: int | None = None
    ) -> Tensor:
        """The whole tensor on every rank."""
        op = f"{self.name}.gather"
        shape = self.enter(op, local, lambda size: self.cut(op, size, sections, head_dim), floating=False)
        return self.to_whole(local, shape, self.cut(op, shape[-1], sections, head_dim))

    @claims_grid
    def sum(self, value: Tensor, *, features: bool = False) -> Tensor:
        """Adds up a value that each rank has summed over its own tokens. Pass `features=True` if it has also summed
        over its own features alone."""
        op, comm, axes = f"{self.name}.sum", self.comm, self.axes if features else self.tokens

        def describe() -> Description:
            checks.tensor(op, "value", value, floating=False)
            shared = {"dtype": value.dtype, "requires_grad": checks.gradients([value]), "features": features}
            return shared | {"the number of dimensions": value.dim()}, value.shape

        shapes = [describe()[1]] if self.scheme.current.even else agree(comm.group, op, describe)
        others = [axis for axis in comm.topology.names if axis not in axes]
        lines: dict[tuple[int, ...], Sequence[int]] = {}  # the shape that each group of summing ranks must share
        for rank, shape in enumerate(shapes):
            if lines.setdefault(tuple([comm.topology.coordinate(rank, axis) for axis in others]), shape) != shape:
                raise ValueError(f"{op}: expected values of one shape, got {by_rank(shapes)}")
        self.consume(value)
        total = comm.all_reduce(value, axes)
        return self.leave(total, self.features) if self.features and not features else self.scheme.whole.leave(total)

    def parameter(self, tensor: Tensor) -> nn.Parameter:
        """A parameter with rank 0's values, whose last dimension is split as this layout's features are."""
        dims = getattr(tensor, "ndim", 0)
        sharding = (*unsplit(dims - 1), self.features)[:dims]
        parameter = self.scheme.distribute("layout.parameter", "tensor", tensor, sharding)
        parameter.requires_grad_(tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        return parameter

    def local(self, parameter: Tensor) -> Tensor:
        """This rank's part of a result of `parameter()`, to use on activations in this layout."""
        if not isinstance(parameter, DTensor):
            raise TypeError(f"layout.local: expected a result of layout.parameter(), got {type(parameter).__name__}")
        split = [axis for axes in self.scheme.sharding_of(parameter) for axis in axes]
        if split and tuple(split) != self.features:
            raise ValueError(f"layout.local: expected a parameter made by {self}, got one split over {split}")
        return _mark(self.comm.replicated([parameter], tuple([a for a in self.axes if a not in split]))[0], "features")

    # The methods below are for fusedtp's own layers.

    def sharding(self, dims: int, cut: Cut | None = None) -> Sharding:
        last = self.features if cut is None else cut
        return (self.tokens, last)[2 - dims :] if dims <= 2 else (self.batch, self.sequence, *[()] * (dims - 3), last)

    def cut(self, op: str, size: int, sections: int | Sequence[int] | None, head_dim: int | None) -> Cut:
        return cut_sections(op, self.comm.topology, self.features, size, sections, head_dim)

    def enter(
        self,
        op: str,
        x: Tensor,
        features: Features | None = None,
        check: Callable[[], Fields] = dict,
        *,
        least_dims: int = 1,
        floating: bool = True,
    ) -> list[int]:
        """Checks that `x` is in this layout, and returns its whole shape. `check` validates more arguments, and returns
        what the ranks must agree on."""
        comm, scheme, stated = self.comm, self.scheme, features if isinstance(features, tuple) else None

        def describe() -> Description:
            checks.tensor(op, "the input", x, least_dims=least_dims, floating=floating)
            if x.device.type not in (scheme.device.type, "meta"):
                raise ValueError(f"{op}: expected the input on the grid's device {scheme.device}, got {x.device}")
            shared = {"dtype": x.dtype, "the number of dimensions": x.dim(), "requires_grad": checks.gradients([x])}
            return shared | check(), x.shape

        # `even` promises only that the tokens divide. Features whose number no module has stated may still be uneven.
        if scheme.current.even and (
            torch.compiler.is_compiling() or ((stated or not self.features) and not scheme.debug)
        ):
            describe()
            cuts: Any = self.sharding(x.dim())
            shape = [size * comm.topology.size(*axes) for size, axes in zip(x.shape, cuts, strict=True)]
            if stated:
                shape[-1], expected = stated[0], comm.extent(stated[1], stated[0])
                if x.shape[-1] != expected:
                    raise self._misfit(op, f"{stated[0]} features, {expected} on this rank", f"shape {list(x.shape)}")
        else:
            shapes = tuple(map(tuple, agree(comm.group, op, describe)))
            shape = list(whole_shape(comm.topology, self.sharding(x.dim()), shapes))
            shape[-1], cut = stated or (shape[-1], features(shape[-1]) if callable(features) else None)
            if shapes != (fitting := local_shapes(comm.topology, self.sharding(x.dim(), cut), tuple(shape))):
                raise self._misfit(op, f"shapes {by_rank(list(map(list, fitting)))}", by_rank(list(map(list, shapes))))
        if self.name == "whole":
            self.compare(op, "the input", x)
        self.consume(x)
        return shape

    def compare(self, op: str, name: str, whole: Tensor) -> None:
        """Checks that all ranks hold the same values of a whole tensor that the user has passed."""
        if not torch.compiler.is_compiling() and not self.scheme.current.inputs_compared:
            self.scheme.comparisons.compare(op, BATCH, {name: whole})

    def _misfit(self, op: str, expected: str, actual: str) -> ValueError:
        if self.name == "whole":
            return ValueError(f"{op}: expected the same whole tensor on every rank, got {actual}")
        other = self.scheme.inner if self.name == "outer" else self.scheme.outer
        return ValueError(
            f"{op}: expected an input in {self} ({expected}), got {actual}. Is it in {other}, or still whole?"
        )

    def consume(self, x: Tensor) -> None:
        """Tells partial.py that `x` is used in this layout."""
        if not torch.compiler.is_compiling() and self.comm.sources != self.scheme.current.earlier_sources:
            partial.consumed(self.comm, x, self.axes)

    def leave(self, y: Any, axes: Axes | None = None) -> Tensor:
        """Labels the autograd node of a result, for partial.py, as being in this layout or as differing along `axes`
        alone."""
        if not torch.compiler.is_compiling():
            axes = self.axes if axes is None else axes
            if y.grad_fn is not None:
                y.grad_fn.metadata[partial.LABEL] = self.comm, axes, None
            if not self.scheme.trusted and len(axes) < len(self.comm.topology.names):
                self.comm.sources += 1
            if self.name == "whole" and not self.scheme.current.inputs_compared:
                self.scheme.comparisons.compare_gradient("backward", "a whole result", y)
        return y

    def divides(self, shape: Sequence[int]) -> bool:
        cuts: Any = self.sharding(len(shape))[:-1]
        return all([size % self.comm.topology.size(*axes) == 0 for size, axes in zip(shape, cuts, strict=False)])

    def receive(
        self, op: str, x: Tensor, shape: Sequence[int], old: Sharding, partial: Axes = (), cut: Cut | None = None
    ) -> Tensor:
        """Moves a tensor from the sharding `old` into this layout, and sums it over the `partial` axes."""
        if not self.divides(shape):
            self.scheme.saw_uneven(op, shape, self)
        if self.name == "outer":
            self.scheme.note_split(shape)
        if partial and not self.axes:  # every rank wants the whole sum, and an all-reduce gives it with less traffic
            x, partial = self.comm.all_reduce(x, partial), ()
            if not any(old):
                return self.leave(x)
        return self.leave(self.comm.redistribute(x, shape, old, self.sharding(len(shape), cut), partial))

    def to_whole(self, x: Tensor, shape: Sequence[int], cut: Cut | None = None) -> Tensor:
        """`gather` for a tensor that `enter` has checked."""
        return whole_results.note_whole(self.scheme.whole.receive("gather", x, shape, self.sharding(len(shape), cut)))


def _mark(tensor: Any, holds: str) -> Tensor:
    """Notes whether a tensor `holds` "samples" or "features", which nn/batch_of_one.py cannot tell from its shape."""
    if not torch.compiler.is_compiling():
        tensor.fusedtp_holds = holds
    return tensor


@functools.lru_cache(maxsize=256)
def whole_shape(topology: Topology, sharding: Any, shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    """The whole tensor's shape, from all ranks' shapes. Each dimension is added up over the ranks that differ from rank
    0 only along the axes that split it."""

    def line(axes: Axes) -> list[int]:
        others = [axis for axis in topology.names if axis not in axes]
        return [rank for rank in range(len(shapes)) if not any(topology.coordinate(rank, axis) for axis in others)]

    return tuple(sum(shapes[rank][dim] for rank in line(axes)) for dim, axes in enumerate(sharding))


@functools.lru_cache(maxsize=256)
def local_shapes(topology: Topology, sharding: Sharding, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(topology.local_shape(sharding, shape, rank)) for rank in range(topology.size(*topology.names)))
