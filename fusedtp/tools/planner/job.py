"""A training job as the planner sees it, and how its grid shares out the model and the batch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusedtp.tools.planner.model_sizes import Layer, Sizes

AxisSizes = dict[str, int]  # in the order that numbers the ranks, the last axis fastest


def ceil(size: int, parts: int) -> int:
    return -(-size // parts)


def linear_elements(axes: AxisSizes, column: bool, tokens: int, k: int, n: int) -> dict[str, float]:
    """What a rank sends for one linear in forward and backward, and the activations that it saves."""
    p = math.prod(axes.values())
    if "col" in axes:
        d, q = axes["depth"], axes["col"]
        return {"sent": (3 * (q - 1) * (tokens * k + d * k * n) + 2 * (d - 1) * k * n) / p, "saved": tokens * k / p}
    gathering, summing = (axes.get(axis, 1) for axis in ("yz" if column else "zy"))
    activations = 2 * tokens * ((gathering - 1) * k + (summing - 1) * n)
    return {"sent": (activations + 3 * (axes.get("x", 1) - 1) * k * n) / p, "saved": gathering * tokens * k / p}


def head_parts(axes: AxisSizes) -> int:
    return axes.get("col") or axes["y"]


def batch_parts(axes: AxisSizes) -> int:
    return math.prod(axes.values()) // head_parts(axes)


@dataclass(frozen=True)
class Options:
    """The ranks are numbered as a mesh of (replicas, shards, grid)."""

    replicas: int = 1
    shards: int = 1  # the grids over which `fully_shard` spreads one replica
    recompute: bool = False  # every layer
    fused_loss: bool = False

    @property
    def grids(self) -> int:
        return self.replicas * self.shards


@dataclass(frozen=True)
class Job:
    model: Sizes
    axes: AxisSizes
    batch: int  # of one grid
    length: int
    element_size: int  # of the matmuls
    options: Options

    @property
    def ranks(self) -> int:
        return math.prod(self.axes.values())

    @property
    def defers(self) -> bool:
        """Whether weight gradients wait for later transfers, as they do on a 1D grid."""
        return 1 < self.ranks == self.axes.get("y")

    @property
    def samples(self) -> int:
        """parallelize() pads the batch."""
        return ceil(self.batch, batch_parts(self.axes)) * batch_parts(self.axes)

    @property
    def tokens(self) -> int:
        return self.samples * self.length

    @property
    def wide_size(self) -> int:
        """Of the stored weights, their gradients and the optimizer's moments."""
        return max(self.element_size, 4)

    @property
    def fully_shard(self) -> bool:
        """Whether its mixed precision casts the weights. If not, autocast does, which Transformers' experts ignore."""
        return self.options.grids > 1 or (self.model.experts is not None and self.element_size < self.wide_size)

    def _share(self, weights: float) -> float:
        return weights * self.axes.get("depth", 1) / self.ranks

    def weights(self, layer: Layer) -> float:
        """On one rank of the grid. `fully_shard` deals out whole experts, and pads them to a multiple of its ranks."""
        hidden, split = self.model.hidden, sum(k * n for _, k, n in layer.linears)
        if experts := layer.experts:
            count = ceil(experts.count, self.options.shards) * self.options.shards
            return self._share(split + count * 3 * hidden * experts.inner) + count * hidden
        return self._share(split)

    @property
    def table(self) -> float:
        """The same for the embedding, or for the head."""
        return self._share(self.model.vocabulary * self.model.hidden)

    @property
    def ends(self) -> float:
        """The same for both."""
        return self.table * (1 if self.model.tied else 2)
