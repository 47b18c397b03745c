"""The arrangement of ranks, and what it implies for activations and weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fusedtp.grid import _debug, _meshes
from fusedtp.grid._blocks import Axes, Lattice
from fusedtp.grid._headers import agree
from fusedtp.grid._layout import Layout, Pace

SCHEMES = ("1d", "2d", "2.5d", "3d")


def grids_for(ranks: int) -> list[tuple[str, dict[str, Any]]]:
    """Every scheme, with its options, that this many ranks can form."""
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
            mesh = _meshes.world_mesh()
        if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1 or mesh.get_coordinate() is None:
            raise ValueError(f"Grid: expected mesh to be a 1-D DeviceMesh that holds this rank, got {mesh!r}")
        ranks, self.device = mesh.size(), _meshes.device_of(mesh.get_group(), mesh.device_type)

        def describe() -> tuple[dict[str, Any], list[int]]:
            if not sequence_parallel and scheme != "1d":
                raise ValueError(f"Grid: sequence_parallel=False expects scheme '1d', got {scheme!r}")
            sizes = axis_sizes(scheme, ranks, depth, shape)
            shared = {"scheme": scheme, "the axes": sizes, "sequence_parallel": sequence_parallel, "even": even}
            return shared | {"FUSEDTP_DEBUG": _debug.wanted()}, []

        agree(mesh.get_group(), "Grid", describe)
        self.scheme, self.sequence_parallel, self.even = scheme, sequence_parallel, even
        self._debug = _debug.wanted() and ranks > 1
        self._sizes = axis_sizes(scheme, ranks, depth, shape)
        names = tuple(axis for axis, size in self._sizes.items() if size > 1)
        lattice = Lattice(names, tuple(self._sizes[axis] for axis in names))
        self._summa = "col" in self._sizes
        # DTensor nests shards in the order of its mesh. Only this one makes "in: z, x" and "in: y, x" plain Shards.
        self._mesh_axes = names if self._summa else lattice.live("y", "z", "x")
        self._team, self.mesh = _meshes.build(mesh, lattice, self._mesh_axes)
        self._lay_out(Pace(even))

    @property
    def _debugging(self) -> bool:
        return self._debug and not torch.compiler.is_compiling()

    def _lay_out(self, pace: Pace) -> None:
        live = self._team.lattice.live
        self._pace = pace
        self._feature_table: tuple[Axes, Axes] = ((), tuple([axis for axis in self._mesh_axes if axis != "depth"]))
        self._whole = Layout(self, "whole", (), (), ())
        if self._summa:
            self.outer = Layout(self, "outer", live("depth", "row"), (), live("col"))
            self.inner = Layout(self, "inner", live("depth", "row"), (), live("col"))
            self._column_weight = self._row_weight = (live("col"), live("row"))
        else:
            self.outer = Layout(self, "outer", live("x"), live("y") if self.sequence_parallel else (), live("z"))
            self.inner = Layout(self, "inner", live("x", "z"), (), live("y"))
            self._column_weight, self._row_weight = (live("y"), live("z", "x")), (live("z"), live("y", "x"))

    def _with_pace(self, pace: Pace) -> Grid:
        """The same ranks and groups, under another rule for when shapes are compared."""
        twin = copy.copy(self)
        twin._lay_out(pace)
        return twin

    def _parameter(
        self, local: Tensor, shape: Sequence[int], sharding: Sequence[Axes], requires_grad: bool = True
    ) -> nn.Parameter:
        dims = {axis: dim for dim, axes in enumerate(sharding) for axis in axes}
        placements: list[Placement] = [Shard(dims[axis]) if axis in dims else Replicate() for axis in self._mesh_axes]
        dense = torch.empty(tuple(shape), device="meta")
        value = DTensor.from_local(
            local, self.mesh, placements or [Replicate()], shape=dense.shape, stride=dense.stride()
        )
        return nn.Parameter(value, requires_grad)

    def _sharding(self, parameter: DTensor) -> tuple[Axes, ...]:
        pairs = list(zip(self._mesh_axes, parameter.placements, strict=False))
        return tuple([tuple([axis for axis, p in pairs if p.is_shard(dim)]) for dim in range(parameter.dim())])

    def _distribute(self, dense: Tensor, sharding: tuple[Axes, ...]) -> nn.Parameter:
        """A parameter that holds rank 0's values."""
        team, shape = self._team, dense.shape
        if dense.is_meta:
            local = dense.new_empty(team.lattice.local_shape(sharding, shape, team.rank))
        else:
            local = team.from_rank_0(dense, sharding, self.device)
        return self._parameter(local, shape, sharding, dense.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Grid:
        return self  # a copy of a module lives on the same ranks

    def __repr__(self) -> str:
        return spell(self.scheme, self._sizes)
