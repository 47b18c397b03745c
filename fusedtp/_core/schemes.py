"""The schemes of tensor parallelism. A scheme decides the layouts of activations, how weights are sharded, and the
schedule of a linear, so that no layer needs to know which scheme it runs on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fusedtp._core import checks, dtensors, forward_pass, meshes
from fusedtp._core.autograd import LinearSchedule, Partition, Schedule, SummaSchedule
from fusedtp._core.communicator import Communicator
from fusedtp._core.comparisons import Comparisons
from fusedtp._core.headers import Description, agree
from fusedtp._core.layout import Layout
from fusedtp._core.random import Tracker
from fusedtp._core.sharding import Axes, Cut, Cuts, Ragged, Topology, chunk_sizes, unsplit
from fusedtp.native import C


class Product(NamedTuple):
    """A call of one or more linears on one input."""

    column: bool  # or they are row linears
    shape: Sequence[int]  # of the whole input
    in_cut: Cut
    out_features: int  # of all the linears together
    regather: bool
    pieces: int | None
    whole_input: bool


def placements_of(sharding: Sequence[Axes], mesh_axes: Axes) -> list[Placement]:
    """DTensor's form of a sharding. A grid of one rank has no axes, but its mesh has one dimension."""
    dims = {axis: dim for dim, axes in enumerate(sharding) for axis in axes}
    return [Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh_axes] or [Replicate()]


class Scheme:
    outer: Layout
    inner: Layout
    column_weight: tuple[Axes, Axes]  # the axes that shard the rows and the columns of a column linear's weight
    row_weight: tuple[Axes, Axes]
    bias_axes: Axes  # a linear's schedule leaves it to the layer to sum the bias's gradient over these
    takes_whole = False  # a column linear's schedule can start from a whole input

    # `parallelize` gives a model its own copy of the scheme, with these two changed.
    in_model = False  # all activations come from one split, so the layers need no headers while that divides evenly
    trusted = False  # a trial has shown that the model's code does not mix whole tensors with shards

    def __init__(
        self, mesh: DeviceMesh, sizes: dict[str, int], sequence_parallel: bool, even: bool, debug: bool
    ) -> None:
        self.device = meshes.device_of(mesh.get_group(), mesh.device_type)
        self.sizes, self.sequence_parallel, self.even, self.debug = sizes, sequence_parallel, even, debug
        names = tuple(axis for axis, size in sizes.items() if size > 1)
        topology = Topology(names, tuple(sizes[axis] for axis in names))
        # DTensor nests shards in the order of its mesh's axes. A 3D weight's input features are split over z or y and
        # then over x, and only in this order are both plain `Shard` placements.
        self.mesh_axes = topology.live("depth", "row", "col", "y", "z", "x")
        self.feature_table: tuple[Axes, Axes] = ((), topology.live("row", "col", "y", "z", "x"))
        # DTensor logits are on `activation_mesh`, since two axes may split their batch, in the topology's order.
        self.comm, self.activation_mesh, self.mesh = meshes.build(mesh, topology, self.mesh_axes)
        self.comparisons, self.random = Comparisons(self.comm, self.device, debug), Tracker(self.comm, self.device)
        self.lay_out()

    def lay_out(self) -> None:
        self.whole = Layout(self, "whole", (), (), ())
        self.current = forward_pass.ForwardPass(self.even)
        self.uneven = forward_pass.UnevenGraphs()

    def schedule(self, product: Product) -> Schedule:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> Scheme:
        return self  # a copy of a module lives on the same ranks

    def saw_uneven(self, op: str, shape: Sequence[int], layout: Layout) -> None:
        """Call this where a tensor whose tokens do not divide takes on a layout. Later layers rely on knowing it."""
        if self.in_model:
            forward_pass.note_uneven(self)
        elif self.even:
            raise ValueError(f"{op}: even=True expects tokens that divide evenly in {layout}, got shape {list(shape)}")

    def note_split(self, shape: Sequence[int]) -> None:
        """Records the whole shape of a tensor that takes on the outer layout."""
        if not torch.compiler.is_compiling():
            self.current.tokens = tuple(shape[:-1][:2])
            self.comm.splits += 1

    def replicated(self, owner: nn.Module, parameters: Sequence[Tensor | None], axes: Axes) -> Sequence[Any]:
        """`Communicator.replicated` for a module's own parameters, which may share a bucket with other modules'."""
        buckets = None if torch.compiler.is_compiling() else self.current.buckets
        return (buckets and buckets.find(owner, parameters, axes)) or self.comm.replicated(parameters, axes)

    def padded(self, batch: int) -> int:
        """The next batch size that divides evenly. A rank with no sample would break `view(..., -1, head_dim)`."""
        parts = self.comm.topology.size(*self.inner.batch)
        return (batch + parts - 1) // parts * parts

    def parameter(self, local: Tensor, shape: Sequence[int], sharding: Sequence[Axes], trains: bool) -> nn.Parameter:
        return dtensors.parameter(local, self.mesh, placements_of(sharding, self.mesh_axes), shape, trains)

    def sharding_of(self, parameter: DTensor) -> Cuts:
        pairs = list(zip(self.mesh_axes, parameter.placements, strict=False))
        return tuple([tuple([axis for axis, p in pairs if p.is_shard(dim)]) for dim in range(parameter.dim())])

    def from_rank_0(self, op: str, name: str, dense: Tensor, sharding: Cuts = ()) -> Tensor:
        """This rank's shard of rank 0's tensor, or with no `sharding` all of it. The ranks first check that all have a
        tensor of this shape and dtype."""

        def describe() -> Description:
            checks.tensor(op, name, dense, floating=False)
            return {name: [list(dense.shape), dense.dtype, "meta" if dense.is_meta else "stored"]}, []

        agree(self.comm.group, op, describe)
        sharding = sharding or unsplit(dense.dim())
        if dense.is_meta:
            return dense.new_empty(self.comm.topology.local_shape(sharding, dense.shape, self.comm.rank))
        return self.comm.from_rank_0(dense, sharding, self.device)

    def distribute(self, op: str, name: str, dense: Tensor, sharding: Cuts) -> nn.Parameter:
        """A parameter with rank 0's values."""
        local = self.from_rank_0(op, name, dense, sharding)
        return self.parameter(local, dense.shape, sharding, dense.requires_grad)


class GatherScatter(Scheme):
    """1D and 3D: a linear's input is gathered along one axis, and its output is scattered along the other."""

    def lay_out(self) -> None:
        super().lay_out()
        live = self.comm.topology.live
        self.outer = Layout(self, "outer", live("x"), live("y") if self.sequence_parallel else (), live("z"))
        self.inner = Layout(self, "inner", live("x", "z"), (), live("y"))
        self.column_weight, self.row_weight = (live("y"), live("z", "x")), (live("z"), live("y", "x"))
        self.bias_axes, self.takes_whole = live("x"), self.comm.topology.names == ("y",)

    def schedule(self, product: Product) -> LinearSchedule:
        comm, shape, size = self.comm, product.shape, self.comm.topology.size
        block = comm.extent(comm.topology.live("x"), shape[0])
        over_y = comm.partition("y", 1, shape[1]) if len(shape) > 2 else comm.partition("y", 0, block)
        if product.whole_input or not self.sequence_parallel:
            over_y = Partition(over_y.group)
        over_z, over_x = comm.partition("z", 0, block), Partition()
        if not isinstance(product.in_cut, Ragged):  # a layer with a ragged cut gathers its weight over x itself
            over_x = comm.partition("x", 1, comm.extent(product.in_cut, shape[-1]))
        (first, k), (second, n) = [(over_y, "z"), (over_z, "y")][:: 1 if product.column else -1]
        widths = max(shape[-1] // size(k), 1), max(product.out_features // size(n), 1)
        schedule = LinearSchedule(first, second, over_x, product.regather, product.pieces, widths, comm.name)
        # On other grids a weight gradient has transfers of its own, and a layer that regathers is short of memory.
        if comm.topology.names != ("y",) or product.regather or torch.compiler.is_compiling():
            return schedule
        return LinearSchedule(*schedule[:-1], C.DeferringLinear(*schedule.arguments()))  # type: ignore[call-arg]


class Summa(Scheme):
    """2D and 2.5D: a linear is a SUMMA product on each layer of the grid."""

    def lay_out(self) -> None:
        super().lay_out()
        live = self.comm.topology.live
        self.outer = Layout(self, "outer", live("depth", "row"), (), live("col"))
        self.inner = Layout(self, "inner", live("depth", "row"), (), live("col"))
        self.column_weight = self.row_weight = (live("col"), live("row"))
        self.bias_axes = self.outer.tokens

    def schedule(self, product: Product) -> SummaSchedule:
        *tokens, k = product.shape
        whole = math.prod(tokens) // self.comm.topology.size("depth"), k, product.out_features
        steps = [spans[0][1] for spans in product.in_cut.spans] if isinstance(product.in_cut, Ragged) else None
        return summa_schedule(self.comm, 0, whole, product.pieces, weight=True, steps=steps)


def summa_schedule(
    comm: Communicator,
    form: int,
    whole: Sequence[int],
    pieces: int | None,
    *,
    weight: bool,
    steps: list[int] | None = None,
) -> SummaSchedule:
    """`whole` is the (m, k, n) of one layer of the grid. `steps` are the panels' sizes, unless those are chunks."""
    q, (m, k, n) = comm.topology.size("col"), whole
    groups = [comm.axis_names.get(axis, "") for axis in ("col", "row", "depth" if weight else "")] + [comm.name]
    steps, scale = steps or chunk_sizes((k, n, m)[form], q), [(size + q - 1) // q for size in whole]
    return SummaSchedule(groups, form, steps, weight, -1 if pieces is None else pieces, scale)
