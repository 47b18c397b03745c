"""`Grid` and `Layout`, the public classes around a scheme and its layouts."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fusedtp._core import checks, meshes, replicated
from fusedtp._core.claims import claiming
from fusedtp._core.headers import agree, by_rank
from fusedtp._core.layout import LayoutSpec
from fusedtp._core.schemes import GatherScatter, Scheme, Summa

SCHEMES = ("1d", "2d", "2.5d", "3d")


def grids_for(ranks: int) -> list[tuple[str, dict[str, Any]]]:
    """Every grid that this many ranks can form, as the name of a scheme and the further arguments of `Grid`."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    found: list[tuple[str, dict[str, Any]]] = [("1d", {})]
    for q in reversed(divisors):
        if ranks == q * q:
            found.append(("2d", {}))
        elif q > 1 and ranks % (q * q) == 0:
            found.append(("2.5d", {"depth": ranks // (q * q)}))
    shapes = [(x, y, ranks // (x * y)) for x in divisors for y in divisors if ranks % (x * y) == 0]
    return found + [("3d", {"shape": shape}) for shape in sorted(shapes, key=max) if max(shape) < ranks]


def spell(scheme: str, options: dict[str, Any]) -> str:
    return f"Grid({', '.join([repr(scheme), *(f'{name}={value}' for name, value in options.items())])})"


def axis_sizes(scheme: str, ranks: int, depth: int = 1, shape: Sequence[int] | None = None) -> dict[str, int]:
    if scheme not in SCHEMES:
        raise ValueError(f"Grid: expected scheme to be one of {SCHEMES}, got {scheme!r}")
    if not isinstance(depth, int) or depth < 1 or (depth != 1 and scheme != "2.5d"):
        raise ValueError(f"Grid: expected depth to be 1, or a positive int with scheme '2.5d', got {depth!r}")
    if shape is not None and (
        scheme != "3d"
        or not isinstance(shape, Sequence)
        or len(shape) != 3
        or not all(isinstance(n, int) and n > 0 for n in shape)
    ):
        raise ValueError(f"Grid: expected shape to be None, or three positive ints with scheme '3d', got {shape!r}")

    if scheme == "1d":
        sizes = {"y": ranks}
    elif scheme == "3d":
        sizes = dict(zip("xyz", shape or [round(ranks ** (1 / 3))] * 3, strict=True))
    else:
        q = math.isqrt(ranks // depth)
        sizes = {"depth": depth, "row": q, "col": q}
    if math.prod(sizes.values()) != ranks:
        asked = spell(scheme, {"shape": tuple(shape)} if shape else {"depth": depth} if scheme == "2.5d" else {})
        fitting = ", ".join(spell(*grid) for grid in grids_for(ranks))
        raise ValueError(f"Grid: {ranks} ranks do not form {asked}. These fit: {fitting}")
    return sizes


class Grid:
    """Arranges ranks for one scheme of tensor parallelism. Every rank of the job constructs it.

    Grids of one shape on one mesh share their process groups, which last until `destroy_process_group`.

    Args:
        scheme: "1d", "2d", "2.5d" or "3d".
        mesh: a 1-D DeviceMesh, such as the "tp" slice of your own. By default all ranks; the default
            process group is started if there is none.
        depth: the number of q x q layers in "2.5d".
        shape: (x, y, z) for "3d". By default a cube.
        sequence_parallel: in "1d", whether the sequence is split between blocks.
        even: promises that batches and sequences divide evenly, and skips the ranks' comparison of shapes.

    Attributes:
        outer: the layout of activations between blocks.
        inner: their layout inside attention or an MLP.
        mesh: the parameters' DeviceMesh.
        device: this rank's device.
    """

    def __init__(
        self,
        scheme: str = "1d",
        *,
        mesh: DeviceMesh | None = None,
        depth: int = 1,
        shape: Sequence[int] | None = None,
        sequence_parallel: bool = True,
        even: bool = False,
    ) -> None:
        if mesh is None:
            mesh = meshes.world_mesh()
        if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1 or mesh.get_coordinate() is None:
            raise ValueError(f"Grid: expected mesh to be a 1-D DeviceMesh that holds this rank, got {mesh!r}")
        ranks, self.device = mesh.size(), meshes.device_of(mesh.get_group(), mesh.device_type)

        def describe() -> tuple[dict[str, Any], list[int]]:
            if not sequence_parallel and scheme != "1d":
                raise ValueError(f"Grid: sequence_parallel=False expects scheme '1d', got {scheme!r}")
            sizes = axis_sizes(scheme, ranks, depth, shape)
            shared = {"scheme": scheme, "the axes": sizes, "sequence_parallel": sequence_parallel, "even": even}
            return shared | {"FUSEDTP_DEBUG": replicated.debugging()}, []

        agree(mesh.get_group(), "Grid", describe)
        self.scheme, self.sequence_parallel, self.even = scheme, sequence_parallel, even
        kind = Summa if scheme in ("2d", "2.5d") else GatherScatter
        sizes = axis_sizes(scheme, ranks, depth, shape)
        self._show(kind(mesh, sizes, sequence_parallel, even, replicated.debugging() and ranks > 1))

    def _show(self, scheme: Scheme) -> None:
        self._scheme, self.mesh = scheme, scheme.mesh
        self.outer, self.inner = Layout(scheme.outer), Layout(scheme.inner)

    def __deepcopy__(self, memo: dict[int, Any]) -> Grid:
        return self  # a copy of a module lives on the same ranks

    def __repr__(self) -> str:
        return spell(self.scheme, self._scheme.sizes)


_claims_grid = claiming(lambda self, *_, **__: [self._spec.comm.name])


class Layout:
    """How a grid shards activations, which are `[batch, sequence, ..., features]` or `[rows, features]`. Use
    `grid.outer` or `grid.inner`."""

    def __init__(self, spec: LayoutSpec) -> None:
        self._spec = spec

    @_claims_grid
    def split(
        self, full: Tensor, *, sections: int | Sequence[int] | None = None, head_dim: int | None = None
    ) -> Tensor:
        """This rank's block of a tensor that all ranks hold. Backward gathers the gradient."""
        spec, op = self._spec, f"{self._spec.name}.split"

        def check() -> dict[str, Any]:
            spec.cut(op, full.shape[-1], sections, head_dim)
            return {"the cut": [sections, head_dim]}

        spec.scheme.whole.enter(op, full, check=check, floating=False)
        cut = spec.cut(op, full.shape[-1], sections, head_dim)
        return mark(spec.receive(op, full, full.shape, ((),) * full.dim(), cut=cut), "samples")

    @_claims_grid
    def gather(
        self, local: Tensor, *, sections: int | Sequence[int] | None = None, head_dim: int | None = None
    ) -> Tensor:
        """The whole tensor on every rank."""
        spec, op = self._spec, f"{self._spec.name}.gather"
        shape = spec.enter(op, local, lambda size: spec.cut(op, size, sections, head_dim), floating=False)
        return spec.gather(local, shape, spec.cut(op, shape[-1], sections, head_dim))

    @_claims_grid
    def sum(self, value: Tensor, *, features: bool = False) -> Tensor:
        """Adds up a value that each rank has summed over its own tokens. Pass `features=True` if it has also summed
        over its own features alone."""
        spec, comm = self._spec, self._spec.comm
        op, axes = f"{spec.name}.sum", spec.axes if features else spec.tokens

        def describe() -> tuple[dict[str, Any], Sequence[int]]:
            checks.tensor(op, "value", value, floating=False)
            shared = {"dtype": value.dtype, "requires_grad": checks.gradients([value]), "features": features}
            return shared | {"the number of dimensions": value.dim()}, value.shape

        shapes = [describe()[1]] if spec.scheme.current.even else agree(comm.group, op, describe)
        others = [axis for axis in comm.topology.names if axis not in axes]
        lines: dict[tuple[int, ...], Sequence[int]] = {}  # the shape that each group of summing ranks must share
        for rank, shape in enumerate(shapes):
            if lines.setdefault(tuple([comm.topology.coordinate(rank, axis) for axis in others]), shape) != shape:
                raise ValueError(f"{op}: expected values of one shape, got {by_rank(shapes)}")
        spec.consume(value)
        total = comm.all_reduce(value, axes)
        return spec.leave(total, spec.features) if spec.features and not features else spec.scheme.whole.leave(total)

    def parameter(self, tensor: Tensor) -> nn.Parameter:
        """A parameter with rank 0's values, whose last dimension is split as this layout's features are."""
        dims = getattr(tensor, "ndim", 0)
        sharding = (*[()] * (dims - 1), self._spec.features)[:dims]
        parameter = self._spec.scheme.distribute("layout.parameter", "tensor", tensor, sharding)
        parameter.requires_grad_(tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        return parameter

    def local(self, parameter: Tensor) -> Tensor:
        """This rank's part of a result of `parameter()`, to use on activations in this layout."""
        if not isinstance(parameter, DTensor):
            raise TypeError(f"layout.local: expected a result of layout.parameter(), got {type(parameter).__name__}")
        spec = self._spec
        split = [axis for axes in spec.scheme.sharding_of(parameter) for axis in axes]
        if split and tuple(split) != spec.features:
            raise ValueError(f"layout.local: expected a parameter made by {self}, got one split over {split}")
        return mark(spec.comm.replicated([parameter], tuple([a for a in spec.axes if a not in split]))[0], "features")

    def __repr__(self) -> str:
        return repr(self._spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Layout:
        return self


def mark(tensor: Any, holds: str) -> Tensor:
    """Notes whether a tensor `holds` "samples" or "features", which nn/batch_of_one.py cannot tell from its shape."""
    if not torch.compiler.is_compiling():
        tensor.fusedtp_holds = holds
    return tensor


def scheme_of(grid: Grid) -> Scheme:
    return grid._scheme


def spec_of(layout: Layout) -> LayoutSpec:
    return layout._spec


def variant(grid: Grid, **changes: bool) -> Grid:
    """A grid with the same ranks and groups, whose scheme has these other attributes."""
    twin, scheme = copy.copy(grid), copy.copy(grid._scheme)
    vars(scheme).update(changes)
    scheme.lay_out()
    twin._show(scheme)
    return twin
