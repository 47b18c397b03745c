"""Describes a training job, and computes each rank's share of the model and of the batch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fusedtp.tools.planner.sizes import Sizes, Weight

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
    whole_logits: bool = False  # without the fused loss, whether every rank gets all the logits
    lora: bool = False
    whole_experts: bool = False  # whether each rank has some of the experts, and not a part of every one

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
    def experts_layout(self) -> str | None:
        """The argument `experts` of `parallelize`, or None if the grid splits no experts."""
        splits = self.ranks > 1 and any(each.split for _, layer in self.model.kinds for each in layer.experts)
        return ("whole" if self.whole_experts else "split") if splits else None

    @property
    def samples(self) -> int:
        """The batch after `parallelize` has padded it to a multiple of the ranks that split it."""
        return ceil(self.batch, batch_parts(self.axes)) * batch_parts(self.axes)

    @property
    def tokens(self) -> int:
        return self.samples * self.length

    @property
    def own_tokens(self) -> float:
        """A rank's share of the tokens between attention and MLP modules."""
        return self.tokens / self.ranks if self.model.sequence_parallel else self.tokens

    @property
    def master_size(self) -> int:
        """The bytes of an element of the weights that train, their gradients and the optimizer's moments. Frozen
        weights are stored in the matmuls' dtype."""
        return max(self.element_size, 4)

    @property
    def fully_shard(self) -> bool:
        return self.grids > 1

    @property
    def autocast(self) -> bool:
        """Whether autocast casts the weights that train. With several grids, `fully_shard` does."""
        return self.element_size < self.master_size and not self.fully_shard

    @property
    def stream_size(self) -> int:
        """The bytes of an element of the residual stream. Transformers' experts ignore autocast, and use this size."""
        return self.master_size if self.autocast and not self.lora else self.element_size

    def share(self, elements: float) -> float:
        """The part of a sharded weight that one rank of a grid has."""
        return elements * self.axes.get("depth", 1) / self.ranks

    def own_experts(self, number: int) -> int:
        """How many of so many experts a rank computes with, at most."""
        return ceil(number, self.ranks) if self.whole_experts else number

    def elements(self, weights: Iterable[Weight]) -> tuple[float, float]:
        """The elements of these weights on one rank of a grid: all of them, and those that train."""
        every = trained = 0.0
        for elements, split, trains, stack in weights:
            own = self.share(elements) if split else elements
            if stack > 1:
                held = self.own_experts(stack) if split else stack
                own = (elements if self.whole_experts else own) / stack * ceil(held, self.shards) * self.shards
            every, trained = every + own, trained + own * trains
        return every, trained
