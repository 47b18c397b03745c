"""Tries the ways to train a model on some ranks, and says of each what it costs or why it cannot be had."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fusedtp.grid import axis_sizes, grids_for, spell
from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.planner import memory
from fusedtp.tools.planner.job import AxisSizes, Job, Options, batch_parts, head_parts
from fusedtp.tools.planner.model_sizes import Sizes
from fusedtp.tools.planner.step_time import Cluster, predict_step

GIB = 2**30
# Estimates of what a GPU holds besides tensors. docs/planner.md gives the reasons.
CONTEXT_BYTES, COMMUNICATOR_BYTES, UNUSABLE_SHARE = GIB, GIB // 2, 0.1


def allowance_bytes(job: Job, nodes: Nodes, tensor_bytes: float) -> float:
    options, axes = job.options, sum(size > 1 for size in job.axes.values())
    communicators = axes + (axes > 1) + (options.replicas > 1) + (options.shards > 1)
    on_peer_memory = 1 < job.ranks <= nodes.ranks_each and job.ranks == job.axes.get("y")
    buffers = (2 + options.fused_loss) * job.tokens * job.model.hidden * job.element_size * on_peer_memory
    return CONTEXT_BYTES + communicators * COMMUNICATOR_BYTES + buffers + UNUSABLE_SHARE * tensor_bytes


def label(grid: str, replicas: int, shards: int) -> str:
    parts = [f"{count} {name}" for count, name in ((replicas, "replicas"), (shards, "shards")) if count > 1]
    return " x ".join([*parts, grid])


@dataclass(frozen=True)
class Question:
    model: Sizes
    machine: Machine
    nodes: Nodes
    element_size: int
    batch: int  # of one grid
    length: int
    ranks: int | None  # in a grid
    gpus: int | None  # in the job. None: one grid
    recompute: bool | None  # None: where it is needed
    fused_loss: bool
    memory_bytes: float | None
    allowance_bytes: float | None  # None: estimated

    def answer(self) -> tuple[list[dict[str, Any]], dict[str, str]]:
        """A row for each way that fits, and by its label the reason against each of the others."""
        rows, left_out = [], {}
        for ranks in self._grid_sizes():
            grids = list(grids_for(ranks))
            for scheme, extras in grids[:1] if self.gpus and ranks == 1 else grids:  # on one rank all are alike
                grid, axes = spell(scheme, extras), axis_sizes(scheme, ranks, **extras)
                refusal = self._refusal(scheme, axes)
                for options in self._data_parallelism(ranks):
                    result = refusal or self._row(axes, options)
                    if isinstance(result, str):
                        left_out[label(grid, options.replicas, options.shards)] = result
                    else:
                        rows.append({"grid": grid, **result})
        return rows, left_out

    def _grid_sizes(self) -> list[int]:
        if self.ranks or not self.gpus:
            return [self.ranks or 1]
        most = min(self.gpus, self.model.heads * self.batch)  # a larger grid has ranks with no head or no sample
        return [ranks for ranks in range(1, most + 1) if self.gpus % ranks == 0]

    def _data_parallelism(self, ranks: int) -> Iterator[Options]:
        """All replicas, all shards, and a replica on each node."""
        grids = (self.gpus or ranks) // ranks
        on_a_node = math.gcd(grids, self.nodes.ranks_each // ranks) if self.nodes.ranks_each % ranks == 0 else 1
        for shards in sorted({1, on_a_node, grids}):
            yield Options(grids // shards, shards, fused_loss=self.fused_loss)

    def _refusal(self, scheme: str, axes: AxisSizes) -> str:
        if (parts := head_parts(axes)) > self.model.heads:
            return f"it splits the {self.model.heads} heads {parts} ways"
        if self.model.experts and scheme != "1d":
            return "experts need the 1D grid"
        if (parts := axes.get("col") or axes.get("z", 1)) > C.MOST_NORM_RANKS:
            return f"it splits a norm's features {parts} ways, and {C.MOST_NORM_RANKS} is the most"
        if self.gpus and (parts := batch_parts(axes)) > self.batch:
            return f"it splits a batch of {self.batch} {parts} ways"
        if self.gpus and self.gpus > math.prod(axes.values()):  # data parallelism needs fully_shard, also for replicas
            if axes.get("x", 1) > 1:
                return "fully_shard does not take a 3D grid with x above 1"
            if sum(size > 1 for size in axes.values()) > 2:
                return "fully_shard takes a grid of at most two axes"
        if self.gpus and (terms := max(axes.values())) > C.MOST_TERMS:
            return f"it sums over {terms} ranks, and {C.MOST_TERMS} is the most"
        return ""

    def _row(self, axes: AxisSizes, options: Options) -> dict[str, Any] | str:
        for recompute in (False, True) if self.recompute is None else (self.recompute,):
            options = dataclasses.replace(options, recompute=recompute)
            job = Job(self.model, axes, self.batch, self.length, self.element_size, options)
            tensors = memory.peak_bytes(job)
            allowance = self.allowance_bytes or allowance_bytes(job, self.nodes, tensors)
            if self.memory_bytes is None or tensors + allowance <= self.memory_bytes:
                break
        else:
            return f"it needs {(tensors + allowance) / GIB:.1f} GiB a rank" + " with recomputation" * recompute
        cluster = Cluster(axes, self.machine, self.nodes, self.element_size, options.grids)
        step = predict_step(cluster, self.model, self.batch, self.length, options)
        return {
            **vars(step),
            "allowance_bytes": allowance,
            "tokens_per_second": options.grids * self.batch * self.length / step.seconds,
            "ranks": job.ranks,
            "data_parallel": options.grids,
            **vars(options),
        }
