"""Predicts a training step's time and traffic, by adding up the C++ cost model's figures for each layer."""

from __future__ import annotations

import math
from typing import Any

from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.planner.job import Job, batch_parts, ceil, head_parts
from fusedtp.tools.planner.model_sizes import Experts, Layer

# These C++ classes are in csrc/cost/cluster.h. A Cost has the `seconds` of some work, and a rank's `sent_bytes`.
Cluster = Any
Cost = Any


def make_cluster(machine: Machine, nodes: Nodes, ranks: int, element_size: int) -> Cluster:
    """`nodes` must have the rate of every link that these ranks use."""
    links = C.Links(nodes.inside or math.inf, nodes.between or math.inf)
    return C.Cluster(machine.native(), links, ranks, nodes.ranks_each, element_size)


class _Costs:
    """The costs of a job's parts. A method that returns two costs gives those of forward and of backward."""

    def __init__(self, job: Job, machine: Machine, nodes: Nodes) -> None:
        self.job, self.model, self.machine = job, job.model, machine
        self.cluster = make_cluster(machine, nodes, job.grids * job.ranks, job.element_size)
        self.shards = C.Line(job.shards, job.ranks)
        self.replicas = C.Line(job.replicas, job.ranks * job.shards)

    def _line(self, axis: str) -> Any:
        """The ranks along one axis of the grid, as their number and their stride."""
        if axis not in self.job.axes:
            return C.Line(1, 1)
        sizes = list(self.job.axes.values())[list(self.job.axes).index(axis) :]
        return C.Line(sizes[0], math.prod(sizes[1:]))

    def _linear(self, column: bool, k: int, n: int) -> tuple[Cost, Cost]:
        sizes = C.LinearSizes(self.job.samples, self.job.length, k, n)
        if "col" in self.job.axes:
            passes = self.cluster.summa(*map(self._line, ("depth", "row", "col")), sizes)
        else:
            passes = self.cluster.linear(*map(self._line, "xyz"), column, sizes)
        return passes.forward, passes.backward

    def _deferred_backward(self, layer: Layer) -> Cost:
        """The backward of a layer's linears in 1D, where the transfers overlap the weight gradients. With `fully_shard`
        a layer's first all-gather has nothing to overlap, because no weight gradient is deferred past its layer."""
        job, cluster, line = self.job, self.cluster, self._line("y")
        shapes = [(k, ceil(n, job.ranks)) if column else (ceil(k, job.ranks), n) for column, k, n in layer.linears]
        of_inputs = sum((cluster.gemm(1, job.tokens, k, n) for k, n in shapes), C.Cost(0))
        of_weights = sum((cluster.gemm(1, n, k, job.tokens) for k, n in shapes), C.Cost(0))
        transfer, exposed = cluster.gather(line, job.tokens * self.model.hidden), int(job.fully_shard)
        return of_inputs + transfer * exposed + cluster.overlap(of_weights, transfer * (len(shapes) - exposed))

    def _attention(self) -> tuple[Cost, Cost]:
        """Attention has two matmuls in forward and five in backward. A language model's causal mask halves each."""
        job, model = self.job, self.model
        heads = job.samples // batch_parts(job.axes) * ceil(model.heads, head_parts(job.axes))
        flops = heads * job.length**2 * model.head_dim * (1 if model.vocabulary else 2)
        matmul = C.Cost(flops / self.machine.flops)
        return matmul * 2, matmul * 5

    def _experts(self, experts: Experts) -> tuple[Cost, Cost]:
        """Assumes even routing. Nothing overlaps, and a rank fetches half of its gate and up outputs from another."""
        job, cluster, line, hidden = self.job, self.cluster, self._line("y"), self.model.hidden
        rows, width = job.tokens * experts.chosen, ceil(experts.inner, job.ranks)
        products = [(rows / experts.count, 2 * width, hidden), (rows / experts.count, hidden, width)]
        forward = cluster.gather(line, job.tokens * hidden) + cluster.scatter(line, job.tokens * hidden)
        forward = backward = forward + cluster.gather(line, rows * 2 * width)
        for m, n, k in products:
            forward += cluster.gemm(experts.count, m, n, k)
            backward += cluster.gemm(experts.count, m, k, n) + cluster.gemm(experts.count, n, k, m)
        return forward, backward

    def _reduce(self, weights: float) -> Cost:
        elements = weights * self.job.master_size / self.job.element_size  # gradients are reduced at the master size
        shard, gather, scatter = elements / self.job.shards, self.cluster.gather, self.cluster.scatter
        return scatter(self.shards, elements) + scatter(self.replicas, shard) + gather(self.replicas, shard)

    def layers(self, count: int, layer: Layer) -> Cost:
        """The cost of `count` equal layers. `fully_shard`'s transfers for a layer overlap its neighbours' work."""
        linears = [self._linear(*linear) for linear in layer.linears]
        forward, backward = (sum(costs, C.Cost(0)) for costs in zip(*linears, strict=True))
        if self.job.defers:
            backward = min(backward, self._deferred_backward(layer), key=lambda cost: cost.seconds)
        parts = [self._attention(), (forward, backward)]
        parts += [self._experts(layer.experts)] if layer.experts else []
        forward, backward = (sum(costs, C.Cost(0)) for costs in zip(*parts, strict=True))
        backward += forward * self.job.recompute
        weights = self.job.weights(layer)
        gather, reduce = self.cluster.gather(self.shards, weights), self._reduce(weights)
        steady = self.cluster.overlap(forward, gather) + self.cluster.overlap(backward, gather + reduce)
        return steady * (count - 1) + forward + backward + gather * 2 + reduce

    def head(self) -> Cost:
        """The output head, and `fully_shard`'s transfers of both vocabulary tables, which nothing overlaps."""
        job, cluster, hidden, classes = self.job, self.cluster, self.model.hidden, self.model.vocabulary
        if not classes:
            return C.Cost(0)
        cost = cluster.gather(self.shards, job.both_tables) + self._reduce(job.both_tables)
        if not job.fused_loss:
            return sum(self._linear(True, hidden, classes), cost)
        others, rows = batch_parts(job.axes), classes * hidden / head_parts(job.axes)
        line = self._line("col" if "col" in job.axes else "y")
        across = C.Line(others, head_parts(job.axes))  # these ranks split the tokens, and all-gather the weight's rows
        moves = cluster.gather(across, rows) + cluster.scatter(across, rows)
        return cost + moves + cluster.head(line, job.tokens // others, hidden, classes)


def predict_step(job: Job, machine: Machine, nodes: Nodes) -> Cost:
    """The cost of a step's matmuls, attention and transfers. Elementwise work and the optimizer are left out."""
    costs = _Costs(job, machine, nodes)
    return sum((costs.layers(count, layer) for count, layer in job.model.kinds()), costs.head())
