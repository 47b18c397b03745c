"""How an activation is spread over a grid."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp.grid import _debug, _provenance
from fusedtp.grid._blocks import Axes, Dealt, Lattice, Sharding, deal
from fusedtp.grid._headers import agree, by_rank
from fusedtp.ops import _checks

if TYPE_CHECKING:
    from fusedtp.grid._grid import Grid

Features = tuple[int, Axes | Dealt]  # how many there are in all, and how they are cut
Check = Callable[[], dict[str, Any]]  # validates more arguments, and returns what the ranks must agree on


class Pace:
    """Decides whether ranks compare shapes before an operation, or work them out from their own."""

    def __init__(self, even: bool) -> None:
        self.trusting = even

    def saw_uneven(self, op: str, shape: Sequence[int], layout: Layout) -> None:
        if self.trusting:
            raise ValueError(f"{op}: even=True expects tokens that divide evenly in {layout}, got shape {list(shape)}")


class Layout:
    """Activations are `[batch, sequence, ..., features]`, or `[rows, features]`. Get one from a Grid."""

    def __init__(self, grid: Grid, name: str, batch: Axes, sequence: Axes, features: Axes) -> None:
        self._grid, self._team, self._name = grid, grid._team, name
        self._batch, self._sequence, self._features = batch, sequence, features
        self._tokens = batch + sequence
        self._axes = self._tokens + features

    def split(
        self, full: Tensor, *, sections: int | Sequence[int] | None = None, head_dim: int | None = None
    ) -> Tensor:
        """This rank's block of a tensor that all ranks hold. Backward gathers the gradient."""
        op = f"{self._name}.split"
        self._grid._whole._enter(
            op, full, check=lambda: {"the cut": self._check_cut(op, full, sections, head_dim)}, floating=False
        )
        cut = self._deal(op, full.shape[-1], sections, head_dim)
        return self._receive(op, full, full.shape, ((),) * full.dim(), cut=cut)

    def gather(
        self, local: Tensor, *, sections: int | Sequence[int] | None = None, head_dim: int | None = None
    ) -> Tensor:
        """The whole tensor on every rank, for all to use alike. Backward takes this rank's block."""
        op = f"{self._name}.gather"
        # Sections are dealt by their sizes, so what each rank should hold is known only once the total is.
        shape = self._enter(
            op, local, deal_features=lambda size: self._deal(op, size, sections, head_dim), floating=False
        )
        return self._gather(local, shape, self._deal(op, shape[-1], sections, head_dim))

    def sum(self, value: Tensor, *, features: bool = False) -> Tensor:
        """Adds each rank's total over its tokens. With `features`, the totals also cover its features alone."""
        op, axes = f"{self._name}.sum", self._axes if features else self._tokens

        def describe() -> tuple[dict[str, Any], Sequence[int]]:
            _checks.tensor(op, "value", value, floating=False)
            return {
                "dtype": value.dtype,
                "requires_grad": _checks.gradients([value]),
                "features": features,
                "the number of dimensions": value.dim(),
            }, value.shape

        if self._grid._pace.trusting:
            describe()
        else:
            shapes, lattice = agree(self._team.group, op, describe), self._team.lattice
            lines: dict[tuple[int, ...], list[int]] = {}
            for rank, shape in enumerate(shapes):
                if (
                    lines.setdefault(tuple(lattice.place(rank, a) for a in lattice.names if a not in axes), shape)
                    != shape
                ):
                    raise ValueError(f"{op}: expected values of one shape, got {by_rank(shapes)}")
        _provenance.consumed(self._team, value, self._axes)
        remaining = tuple([axis for axis in self._axes if axis not in axes])
        return _provenance.produced(self._team, self._team.sum(value, axes), remaining)

    def parameter(self, tensor: Tensor) -> nn.Parameter:
        """A parameter with rank 0's values, whose last dimension is split as this layout's features are."""
        self._grid._whole._agree_on("layout.parameter", {"tensor": tensor})
        sharding: tuple[Axes, ...] = (*[()] * (tensor.dim() - 1), self._features) if tensor.dim() else ()
        parameter = self._grid._distribute(tensor, sharding)
        parameter.requires_grad_(tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        return parameter

    def local(self, parameter: Tensor) -> Tensor:
        """This rank's part of such a parameter, to use on activations in this layout."""
        if not isinstance(parameter, DTensor):
            raise TypeError(f"layout.local: expected a result of layout.parameter(), got {type(parameter).__name__}")
        split = [axis for axes in self._grid._sharding(parameter) for axis in axes]
        if split and tuple(split) != self._features:
            raise ValueError(f"layout.local: expected a parameter made by {self}, got one split over {split}")
        value: Any = self._team.for_foreign_code(parameter, tuple([a for a in self._axes if a not in split]))
        if not torch.compiler.is_compiling():
            value._per_feature = True  # see nn/_batch_of_one.py
        return value

    def __repr__(self) -> str:
        parts = zip("BSF", (self._batch, self._sequence, self._features), strict=True)
        return f"the {self._name} layout [{', '.join(f'{n}:' + ','.join(axes) if axes else n for n, axes in parts)}]"

    def __deepcopy__(self, memo: dict[int, Any]) -> Layout:
        return self

    def _sharding(self, dims: int, cut: Axes | Dealt | None = None) -> Sharding:
        last = self._features if cut is None else cut
        if dims <= 2:
            return (self._tokens, last)[2 - dims :]
        return (self._batch, self._sequence, *[()] * (dims - 3), last)

    def _deal(self, op: str, size: int, sections: int | Sequence[int] | None, head_dim: int | None) -> Axes | Dealt:
        return deal(op, self._team.lattice, self._features, size, sections, head_dim)

    def _check_cut(self, op: str, full: Tensor, sections: Any, head_dim: int | None) -> list[Any]:
        self._deal(op, full.shape[-1], sections, head_dim)
        return [sections, head_dim]

    def _agree_on(self, op: str, tensors: dict[str, Any]) -> None:
        """Checks that all ranks hold whole tensors of the same kind. Used when parameters are made."""

        def describe() -> tuple[dict[str, Any], list[int]]:
            for name, tensor in tensors.items():
                _checks.tensor(op, name, tensor, floating=False)
            return {
                name: [list(t.shape), t.dtype, "meta" if t.is_meta else "stored"] for name, t in tensors.items()
            }, []

        agree(self._team.group, op, describe)

    def _enter(
        self,
        op: str,
        x: Tensor,
        features: Features | None = None,
        *,
        check: Check | None = None,
        deal_features: Callable[[int], Axes | Dealt] | None = None,
        least_dims: int = 1,
        floating: bool = True,
    ) -> list[int]:
        """Checks that `x` is in this layout, and returns its whole shape."""
        team = self._team

        def describe() -> tuple[dict[str, Any], Sequence[int]]:
            _checks.tensor(op, "the input", x, least_dims=least_dims, floating=floating)
            if x.device.type not in (self._grid.device.type, "meta"):
                raise ValueError(f"{op}: expected the input on the grid's device {self._grid.device}, got {x.device}")
            shared = {"dtype": x.dtype, "the number of dimensions": x.dim(), "requires_grad": _checks.gradients([x])}
            return shared | ({} if check is None else check()), x.shape

        # The promise of even=True is about tokens. Features that no module has announced may still be uneven.
        known = features is not None or not self._features or torch.compiler.is_compiling()
        if self._grid._pace.trusting and known and not self._grid._debugging:
            describe()
            sharding = self._sharding(x.dim())
            shape = [size * team.lattice.size(*axes) for size, axes in zip(x.shape, sharding, strict=True)]  # type: ignore[misc]
            if features:
                shape[-1], expected = features[0], team.extent(features[1], features[0])
                if x.shape[-1] != expected:
                    raise self._misfit(op, f"{features[0]} features, {expected} on this rank", f"shape {list(x.shape)}")
        else:
            shapes = tuple(map(tuple, agree(team.group, op, describe)))
            shape = list(_whole_shape(team.lattice, self._sharding(x.dim()), shapes))
            shape[-1] = features[0] if features else shape[-1]
            cut = features[1] if features else deal_features(shape[-1]) if deal_features else None
            expected_shapes = _local_shapes(team.lattice, self._sharding(x.dim(), cut), tuple(shape))
            if shapes != expected_shapes:
                raise self._misfit(
                    op, f"shapes {by_rank([list(s) for s in expected_shapes])}", by_rank([list(s) for s in shapes])
                )
        if self._name == "whole":
            _debug.check_batch(self._grid, op, {"the input": x})
        _provenance.consumed(team, x, self._axes)
        return shape

    def _misfit(self, op: str, expected: str, actual: str) -> ValueError:
        if self._name == "whole":
            return ValueError(f"{op}: expected the same whole tensor on every rank, got {actual}")
        other = self._grid.inner if self._name == "outer" else self._grid.outer
        return ValueError(
            f"{op}: expected an input in {self} ({expected}), got {actual}. Is it in {other}, or still whole?"
        )

    def _leave(self, y: Tensor) -> Tensor:
        return _provenance.produced(self._team, y, self._axes)

    def _require_even(self, op: str, shape: Sequence[int]) -> None:
        """Called wherever a tensor takes on this layout, since later layers may rely on equal blocks."""
        for size, axes in zip(shape[:-1], self._sharding(len(shape)), strict=False):
            if size % self._team.lattice.size(*axes):  # type: ignore[misc]
                return self._grid._pace.saw_uneven(op, shape, self)

    def _receive(
        self,
        op: str,
        x: Tensor,
        shape: Sequence[int],
        source: Sharding,
        *,
        partial: Axes = (),
        cut: Axes | Dealt | None = None,
    ) -> Tensor:
        """Moves a tensor of any sharding into this layout."""
        self._require_even(op, shape)
        return self._leave(self._team.move(x, shape, source, self._sharding(len(shape), cut), partial=partial))

    def _gather(self, local: Tensor, shape: Sequence[int], cut: Axes | Dealt | None = None) -> Tensor:
        whole = self._team.move(local, shape, self._sharding(len(shape), cut), ((),) * len(shape))
        return self._grid._whole._leave(whole)


@functools.lru_cache(maxsize=256)
def _whole_shape(lattice: Lattice, sharding: tuple[Axes, ...], shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    """Adds up each dimension over one line of ranks through rank 0."""

    def line(axes: Axes) -> list[int]:
        others = [axis for axis in lattice.names if axis not in axes]
        return [rank for rank in range(len(shapes)) if not any(lattice.place(rank, axis) for axis in others)]

    return tuple(sum(shapes[rank][dim] for rank in line(axes)) for dim, axes in enumerate(sharding))


@functools.lru_cache(maxsize=256)
def _local_shapes(lattice: Lattice, sharding: Sharding, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(lattice.local_shape(sharding, shape, rank)) for rank in range(lattice.size(*lattice.names)))
