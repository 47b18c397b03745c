"""Tries each way to train a model on some GPUs, and gives either its predicted costs or why it is left out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusedtp.grid import axis_sizes, grids_for, spell
from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.planner import memory
from fusedtp.tools.planner.job import Job, batch_parts, head_parts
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


def label(grid: str, job: Job) -> str:
    parts = [f"{count} {name}" for count, name in ((job.replicas, "replicas"), (job.shards, "shards")) if count > 1]
    return " x ".join([*parts, grid])


def _refusal(scheme: str, job: Job) -> str:
    """Why the job cannot run on its grid, or "" if it can."""
    axes = job.axes
    if (parts := head_parts(axes)) > job.model.heads:
        return f"it splits the {job.model.heads} heads {parts} ways"
    if job.model.experts and scheme != "1d":
        return "experts need the 1D grid"
    if (parts := axes.get("col") or axes.get("z", 1)) > C.MOST_NORM_RANKS:
        return f"it splits a norm's features {parts} ways, and {C.MOST_NORM_RANKS} is the most"
    if (parts := batch_parts(axes)) > job.batch:
        return f"it splits a batch of {job.batch} {parts} ways"
    if job.grids > 1 and axes.get("x", 1) > 1:  # data parallelism needs fully_shard, even if it only replicates
        return "fully_shard does not take a 3D grid with x above 1"
    if job.grids > 1 and sum(size > 1 for size in axes.values()) > 2:
        return "fully_shard takes a grid of at most two axes"
    if (terms := max(axes.values())) > C.MOST_TERMS:
        return f"it sums over {terms} ranks, and {C.MOST_TERMS} is the most"
    return ""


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
    workload: Job  # the search replaces its `axes`, `replicas`, `shards` and `recompute`
    machine: Machine
    nodes: Nodes
    gpus: int
    ranks: int | None  # the size of a grid, or None to try every size
    recompute: bool | None  # None recomputes only where memory would run out otherwise
    memory_bytes: float
    allowance_bytes: float | None  # None has it estimated

    def run(self) -> tuple[list[Prediction], dict[str, str]]:
        """Returns a prediction for each job that fits, and a dict from each other job's label to why it is left out."""
        predictions, left_out = [], {}
        for scheme, grid, job in self._jobs():
            result = _refusal(scheme, job) or self._predict(grid, job)
            if isinstance(result, str):
                left_out[label(grid, job)] = result
            else:
                predictions.append(result)
        return predictions, left_out

    def _jobs(self) -> Iterator[tuple[str, str, Job]]:
        """Yields every grid as its scheme and its call, with each kind of data parallelism over the remaining GPUs."""
        most = min(self.gpus, self.workload.model.heads * self.workload.batch)  # more would lack a head or a sample
        for ranks in [self.ranks] if self.ranks else [n for n in range(1, most + 1) if self.gpus % n == 0]:
            grids = self.gpus // ranks
            on_a_node = math.gcd(grids, self.nodes.ranks_each // ranks) if self.nodes.ranks_each % ranks == 0 else 1
            for scheme, options in grids_for(ranks) if ranks > 1 else [("1d", {})]:
                axes = axis_sizes(scheme, ranks, **options)
                for shards in sorted({1, on_a_node, grids}):  # only replicas, a replica on each node, or only shards
                    job = replace(self.workload, axes=axes, replicas=grids // shards, shards=shards)
                    yield scheme, spell(scheme, options), job

    def _predict(self, grid: str, job: Job) -> Prediction | str:
        """Returns the job's costs, or a sentence that says how much memory it would need."""
        for recompute in (False, True) if self.recompute is None else (self.recompute,):
            job = replace(job, recompute=recompute)
            tensors = memory.peak_bytes(job)
            allowance = self.allowance_bytes or allowance_bytes(job, self.nodes, tensors)
            if tensors + allowance <= self.memory_bytes:
                step = predict_step(job, self.machine, self.nodes)
                return Prediction(grid, job, step.seconds, step.sent_bytes, tensors, allowance)
        return f"it needs {(tensors + allowance) / GIB:.1f} GiB a rank" + " with recomputation" * recompute
