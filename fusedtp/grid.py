"""`Grid`, the public class around a scheme."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from fusedtp._core import meshes, replicated
from fusedtp._core.headers import Description, agree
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


def _own_part_of_job(ranks: int | None, replicas: int) -> DeviceMesh:
    """Divides the job into grids of `ranks` neighbouring ranks, and returns the mesh of this rank's grid."""
    world = meshes.world_mesh()
    size = world.size() if ranks is None else ranks

    def describe() -> Description:
        if type(size) is not int or size < 1 or world.size() % size:
            raise ValueError(f"Grid: expected ranks to divide the job's {world.size()} ranks, got {ranks!r}")
        if type(replicas) is not int or replicas < 1 or (world.size() // size) % replicas:
            raise ValueError(f"Grid: expected replicas to divide the {world.size() // size} grids, got {replicas!r}")
        return {"ranks": size, "replicas": replicas}, []

    agree(world.get_group(), "Grid", describe)
    if (count := world.size() // size) == 1:
        return world
    data = {"dp": count} if replicas == 1 else {"replicate": replicas, "shard": count // replicas}
    return meshes.divide(world, data | {"tp": size})["tp"]


class Grid:
    """Arranges ranks for one scheme of tensor parallelism. Every rank of the job constructs it.

    Grids of one shape on one mesh share their process groups, which last until `destroy_process_group`.

    Args:
        scheme: "1d", "2d", "2.5d" or "3d".
        ranks: how many neighbouring ranks form one grid. By default all ranks of the job do. A larger job has several
            grids, for data parallelism. The default process group is started if there is none.
        replicas: how many complete copies of the parameters those grids keep under `fully_shard`. With 1 they share one
            copy, and with as many as there are grids, each has its own.
        mesh: instead of `ranks`, a 1-D DeviceMesh, such as the "tp" slice of your own.
        depth: the number of q x q layers in "2.5d".
        shape: (x, y, z) for "3d". By default a cube.
        sequence_parallel: in "1d", whether the sequence is split between blocks.
        even: promises that batches and sequences divide evenly, and skips the ranks' comparison of shapes.

    Attributes:
        outer: the layout of activations between blocks.
        inner: their layout inside attention or an MLP.
        mesh: the parameters' DeviceMesh.
        device: this rank's device.
        index, count: which of the grids this is, and how many there are. Each grid needs batches of its own.
        data_mesh: the mesh across the grids, for `fully_shard`, or None if there is one grid. With `mesh`, it has the
            other dimensions of the mesh that you sliced.
    """

    def __init__(
        self,
        scheme: str = "1d",
        *,
        ranks: int | None = None,
        replicas: int = 1,
        mesh: DeviceMesh | None = None,
        depth: int = 1,
        shape: Sequence[int] | None = None,
        sequence_parallel: bool = True,
        even: bool = False,
    ) -> None:
        conflict = mesh is not None and (ranks, replicas) != (None, 1)
        if mesh is None:
            mesh = _own_part_of_job(ranks, replicas)
        if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1 or mesh.get_coordinate() is None:
            raise ValueError(f"Grid: expected mesh to be a 1-D DeviceMesh that holds this rank, got {mesh!r}")
        ranks, self.device = mesh.size(), meshes.device_of(mesh.get_group(), mesh.device_type)

        def describe() -> Description:
            if conflict:
                raise ValueError("Grid: expected either mesh, or ranks and replicas, got both")
            if not sequence_parallel and scheme != "1d":
                raise ValueError(f"Grid: sequence_parallel=False expects scheme '1d', got {scheme!r}")
            sizes = axis_sizes(scheme, ranks, depth, shape)
            shared = {"scheme": scheme, "the axes": sizes, "sequence_parallel": sequence_parallel, "even": even}
            return shared | {"FUSEDTP_DEBUG": replicated.debugging()}, []

        agree(mesh.get_group(), "Grid", describe)
        self.scheme, self.sequence_parallel, self.even = scheme, sequence_parallel, even
        kind = Summa if scheme in ("2d", "2.5d") else GatherScatter
        sizes = axis_sizes(scheme, ranks, depth, shape)
        self._scheme = kind(mesh, sizes, sequence_parallel, even, replicated.debugging() and ranks > 1)
        self.mesh, self.outer, self.inner = self._scheme.mesh, self._scheme.outer, self._scheme.inner
        self.data_mesh = data = meshes.across(mesh)
        self.count = 1 if data is None else data.size()
        self.index = 0 if data is None else data.mesh.flatten().tolist().index(data.get_rank())

    def __deepcopy__(self, memo: dict[int, Any]) -> Grid:
        return self  # a copy of a module lives on the same ranks

    def __repr__(self) -> str:
        return spell(self.scheme, self._scheme.sizes)


def scheme_of(grid: Grid) -> Scheme:
    return grid._scheme


def variant(grid: Grid, **changes: bool) -> Grid:
    """A grid with the same ranks and groups, whose scheme has these other attributes."""
    twin, scheme = copy.copy(grid), copy.copy(grid._scheme)
    vars(scheme).update(changes)
    scheme.lay_out()
    twin._scheme, twin.outer, twin.inner = scheme, scheme.outer, scheme.inner
    return twin
