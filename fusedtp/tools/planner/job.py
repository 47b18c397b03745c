"""Describes a training job, and computes each rank's share of the model and of the batch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusedtp.tools.planner.model_sizes import Layer, Sizes

AxisSizes = dict[str, int]  # the size of each axis of a grid; ranks along the last axis have consecutive numbers


def ceil(size: int, parts: int) -> int:
    return -(-size // parts)


def head_parts(axes: AxisSizes) -> int:
    """Into how many parts the grid splits the attention heads, an MLP's width and the vocabulary."""
    return axes.get("col") or axes["y"]


def batch_parts(axes: AxisSizes) -> int:
    return math.prod(axes.values()) // head_parts(axes)


@dataclass(frozen=True)
class Job:
    """Several equal grids that train one model. The ranks are numbered as a mesh of (replicas, shards, grid)."""

    model: Sizes
    axes: AxisSizes
    batch: int  # the samples of one grid
    length: int
    element_size: int  # the bytes of an element in the matmuls
    replicas: int = 1
    shards: int = 1  # the number of grids over which `fully_shard` shards one replica
    recompute: bool = False  # whether every layer is checkpointed
    fused_loss: bool = False

    @property
    def grids(self) -> int:
        return self.replicas * self.shards

    @property
    def ranks(self) -> int:
        return math.prod(self.axes.values())

    @property
    def defers(self) -> bool:
        """Whether weight gradients are computed later, to hide other layers' transfers. Only a 1D grid does that."""
        return 1 < self.ranks == self.axes.get("y")

    @property
    def samples(self) -> int:
        """The batch after `parallelize` has padded it to a multiple of the ranks that split it."""
        return ceil(self.batch, batch_parts(self.axes)) * batch_parts(self.axes)

    @property
    def tokens(self) -> int:
        return self.samples * self.length

    @property
    def master_size(self) -> int:
        """The bytes of an element of the stored weights, their gradients and the optimizer's moments."""
        return max(self.element_size, 4)

    @property
    def fully_shard(self) -> bool:
        """Whether `fully_shard` casts the weights in place of autocast. Transformers' experts ignore autocast."""
        return self.grids > 1 or (self.model.experts is not None and self.element_size < self.master_size)

    def _share(self, weights: float) -> float:
        return weights * self.axes.get("depth", 1) / self.ranks

    def weights(self, layer: Layer) -> float:
        """A layer's weight elements on one rank of a grid. `fully_shard` pads the experts to a multiple of `shards`."""
        hidden, split = self.model.hidden, sum(k * n for _, k, n in layer.linears)
        if experts := layer.experts:
            count = ceil(experts.count, self.shards) * self.shards
            return self._share(split + count * 3 * hidden * experts.inner) + count * hidden
        return self._share(split)

    @property
    def table(self) -> float:
        """The elements of one vocabulary table (the embedding or the output head) on one rank of a grid."""
        return self._share(self.model.vocabulary * self.model.hidden)

    @property
    def both_tables(self) -> float:
        """The elements of both vocabulary tables on one rank of a grid, with a tied table counted once."""
        return self.table * (1 if self.model.tied else 2)
