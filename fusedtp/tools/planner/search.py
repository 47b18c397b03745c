"""Tries each way to train a model on some GPUs, and gives either its predicted costs or why it is left out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fusedtp.grid import axis_sizes, grids_for, spell
from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.planner import memory
from fusedtp.tools.planner.job import AxisSizes, Job, batch_parts, head_parts
from fusedtp.tools.planner.reader import Reader
from fusedtp.tools.planner.step_time import predict_step

GIB = 2**30
# Estimates of what a GPU holds besides tensors. docs/planner.md gives the reasons.
CONTEXT_BYTES, COMMUNICATOR_BYTES, UNUSABLE_SHARE = GIB, GIB // 2, 0.1


def allowance_bytes(job: Job, nodes: Nodes, tensor_bytes: float) -> float:
    axes = sum(size > 1 for size in job.axes.values())
    communicators = axes + (axes > 1) + (job.replicas > 1) + (job.shards > 1)
    on_peer_memory = 1 < job.ranks <= nodes.ranks_each and job.ranks == job.axes.get("y")
    buffers = (2 + job.fused_loss) * job.tokens * job.model.hidden * job.element_size * on_peer_memory
    return CONTEXT_BYTES + communicators * COMMUNICATOR_BYTES + buffers + UNUSABLE_SHARE * tensor_bytes


class Layout(NamedTuple):
    """A way to arrange the GPUs."""

    grid: str  # the call that makes the grid
    axes: AxisSizes
    replicas: int
    shards: int

    def __str__(self) -> str:
        counts = {"replicas": self.replicas, "shards": self.shards}
        return " x ".join([*(f"{count} {name}" for name, count in counts.items() if count > 1), self.grid])


@dataclass(frozen=True)
class Prediction:
    """The costs of one training step on one rank."""

    grid: str  # the call that makes the grid
    job: Job
    seconds: float
    sent_bytes: float
    memory_bytes: float
    allowance_bytes: float

    @property
    def tokens_per_second(self) -> float:
        return self.job.grids * self.job.batch * self.job.length / self.seconds


@dataclass(frozen=True)
class Search:
    reader: Reader
    batch: int
    length: int
    element_size: int
    fused_loss: bool
    machine: Machine
    nodes: Nodes
    gpus: int
    ranks: int | None  # the size of a grid, or None to try every size
    recompute: bool | None  # None recomputes only where memory would run out otherwise
    memory_bytes: float
    allowance_bytes: float | None  # None has it estimated

    def run(self) -> tuple[list[Prediction], dict[str, str]]:
        """Returns a prediction for each job that fits, and a dict from each other layout to why it is left out."""
        predictions, left_out = [], {}
        for layout in self._layouts(grids_for):
            if isinstance(found := self._fitting(layout), str):
                left_out[str(layout)] = found
            else:
                job, tensors, allowance = found
                step = predict_step(job, self.machine, self.nodes)
                predictions.append(Prediction(layout.grid, job, step.seconds, step.sent_bytes, tensors, allowance))
        return predictions, left_out

    def fits(self) -> bool:
        """Whether the job fits on 1D grids. The other grids are not tried, since each kind needs a plan of its own."""
        each = self.element_size if self.reader.lora else 4 * max(self.element_size, 4)
        if self.reader.parameters * each > self.gpus * self.memory_bytes:
            return False
        return any(not isinstance(self._fitting(layout), str) for layout in self._layouts(lambda _: [("1d", {})]))

    def _layouts(self, grids_of: Callable[[int], list[tuple[str, dict[str, Any]]]]) -> Iterator[Layout]:
        """Yields every grid, with each kind of data parallelism over the remaining GPUs. The largest grids come first,
        so that a plan which several grids share is derived on the one that splits the most."""
        most = min(self.gpus, self.reader.heads * self.batch)  # more would lack a head or a sample
        for ranks in [self.ranks] if self.ranks else [n for n in range(most, 0, -1) if self.gpus % n == 0]:
            grids = self.gpus // ranks
            on_a_node = math.gcd(grids, self.nodes.ranks_each // ranks) if self.nodes.ranks_each % ranks == 0 else 1
            for scheme, options in grids_of(ranks) if ranks > 1 else [("1d", {})]:
                axes = axis_sizes(scheme, ranks, **options)
                for shards in sorted({1, on_a_node, grids}):  # only replicas, a replica on each node, or only shards
                    yield Layout(spell(scheme, options), axes, grids // shards, shards)

    def _refusal(self, layout: Layout) -> str:
        """Why no model with these heads can run on this grid, or ""."""
        axes, several = layout.axes, layout.replicas * layout.shards > 1
        if (parts := head_parts(axes)) > self.reader.heads:
            return f"it splits the {self.reader.heads} heads {parts} ways"
        if (parts := axes.get("col") or axes.get("z", 1)) > C.MOST_NORM_RANKS:
            return f"it splits a norm's features {parts} ways, and {C.MOST_NORM_RANKS} is the most"
        if (parts := batch_parts(axes)) > self.batch:
            return f"it splits a batch of {self.batch} {parts} ways"
        if several and axes.get("x", 1) > 1:  # data parallelism needs fully_shard, even if it only replicates
            return "fully_shard does not take a 3D grid with x above 1"
        if several and sum(size > 1 for size in axes.values()) > 2:
            return "fully_shard takes a grid of at most two axes"
        if (terms := max(axes.values())) > C.MOST_TERMS:
            return f"it sums over {terms} ranks, and {C.MOST_TERMS} is the most"
        return ""

    def _fitting(self, layout: Layout) -> tuple[Job, float, float] | str:
        """Returns the job with the bytes of its tensors and its allowance, or why it does not run or fit."""
        choices = {"replicas": layout.replicas, "shards": layout.shards, "fused_loss": self.fused_loss}
        job = self._refusal(layout) or self.reader.job(
            layout.axes, self.batch, self.length, self.element_size, **choices
        )
        if isinstance(job, str):
            return job
        for recompute in (False, self.reader.recomputes) if self.recompute is None else (self.recompute,):
            job = replace(job, recompute=recompute)
            tensors = memory.peak_bytes(job)
            allowance = self.allowance_bytes or allowance_bytes(job, self.nodes, tensors)
            if tensors + allowance <= self.memory_bytes:
                return job, tensors, allowance
        return f"it needs {(tensors + allowance) / GIB:.1f} GiB a rank" + " with recomputation" * recompute
