"""Predicts a training step's time and traffic, by adding up the C++ cost model's figures for each layer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.planner.job import Job, batch_parts, ceil, head_parts
from fusedtp.tools.planner.sizes import Attention, Experts, Layer, Linear

# These C++ classes are in csrc/cost/cluster.h. A Cost has the `seconds` of some work, and a rank's `sent_bytes`.
Cluster = Any
Cost = Any
H100_NAME, H100_MULTIPROCESSORS, H100S_ON_A_NODE = "NVIDIA H100 80GB HBM3", 132, 8


def h100_rates(element_size: int) -> Any:
    return C.published_rates(H100_NAME, H100_MULTIPROCESSORS, element_size, H100S_ON_A_NODE)


def make_cluster(machine: Machine, nodes: Nodes, ranks: int, element_size: int) -> Cluster:
    """`nodes` must have the rate of every link that these ranks use."""
    links = C.Links(nodes.inside or math.inf, nodes.between or math.inf)
    return C.Cluster(machine.native(), links, ranks, nodes.ranks_each, element_size)


class _Costs:
    """The costs of a job's parts. A method that returns two costs gives those of forward and of backward."""

    def __init__(self, job: Job, machine: Machine, nodes: Nodes) -> None:
        self.job, self.model, self.machine, self.nodes = job, job.model, machine, nodes
        self.cluster = make_cluster(machine, nodes, job.grids * job.ranks, job.element_size)
        self.shards = C.Line(job.shards, job.ranks)
        self.replicas = C.Line(job.replicas, job.ranks * job.shards)
        self.known: dict[object, Any] = {}  # the passes of each linear that has been simulated

    def _line(self, axis: str) -> Any:
        """The ranks along one axis of the grid, as their number and their stride."""
        if axis not in self.job.axes:
            return C.Line(1, 1)
        sizes = list(self.job.axes.values())[list(self.job.axes).index(axis) :]
        return C.Line(sizes[0], math.prod(sizes[1:]))

    def _split_linear(self, column: bool, k: int, n: int, trains: bool, rows: float = 1) -> tuple[Cost, Cost]:
        """The backward of a frozen linear is the forward of its transpose."""
        if (key := (column, k, n, rows)) not in self.known:
            sizes = C.LinearSizes(self.job.samples, math.ceil(self.job.length * rows), k, n)
            if "col" in self.job.axes:
                self.known[key] = self.cluster.summa(*map(self._line, ("depth", "row", "col")), sizes)
            else:
                self.known[key] = self.cluster.linear(*map(self._line, "xyz"), column, sizes)
        passes = self.known[key]
        return passes.forward, passes.backward if trains else self._split_linear(not column, n, k, True, rows)[0]

    def _local(self, rows: float, k: int, n: int, trains: bool, count: int = 1) -> tuple[Cost, Cost]:
        """`count` matmuls that need no transfer."""
        gemm = self.cluster.gemm
        return gemm(count, rows, n, k), gemm(count, rows, k, n) + gemm(count, n, k, rows) * trains

    def _linear(self, linear: Linear) -> tuple[Cost, Cost]:
        job, kind, k, n, trains, rows = self.job, linear.kind, linear.k, linear.n, linear.trains, linear.rows
        if kind in ("column", "row"):
            return self._split_linear(kind == "column", k, n, trains, rows)
        tokens = job.own_tokens if kind == "outer" else job.tokens / batch_parts(job.axes)
        return self._local(tokens * rows, k, ceil(n, head_parts(job.axes)) if kind == "local" else n, trains)

    def _adapters(self, linear: Linear) -> Iterator[tuple[Cost, Cost]]:
        """Of an adapter's two linears, one is split as the linear that it adapts, and the other is not split."""
        unsplit: Any = "outer" if linear.kind in ("column", "row", "outer") else "whole"
        for rank, n in linear.adapters:
            first, second = (linear.kind, unsplit) if linear.kind == "row" else (unsplit, linear.kind)
            yield self._linear(Linear(first, linear.k, rank, rows=linear.rows))
            yield self._linear(Linear(second, rank, n, rows=linear.rows))

    def _deferred_backward(self, linears: list[Linear]) -> Cost:
        """The backward of a layer's linears in 1D, where the transfers overlap the weight gradients. With `fully_shard`
        a layer's first all-gather has nothing to overlap, because no weight gradient is deferred past its layer."""
        job, cluster = self.job, self.cluster
        of_inputs, of_weights, transfers = C.Cost(0), C.Cost(0), []
        for linear in linears:
            kind, k, n, rows = linear.kind, linear.k, linear.n, linear.rows
            transfers.append(cluster.gather(self._line("y"), job.tokens * rows * (k if kind == "column" else n)))
            k, n = (k, ceil(n, job.ranks)) if kind == "column" else (ceil(k, job.ranks), n)
            of_inputs += cluster.gemm(1, job.tokens * rows, k, n)
            of_weights += cluster.gemm(1, n, k, job.tokens * rows)
        exposed = transfers.pop() if job.fully_shard else C.Cost(0)
        return of_inputs + exposed + cluster.overlap(of_weights, sum(transfers, C.Cost(0)))

    def _attention(self, attention: Attention) -> tuple[Cost, Cost]:
        """Attention has two matmuls in forward and five in backward. A fused kernel skips the pairs of tokens that a
        causal mask or a sliding window rules out."""
        job, length = self.job, self.job.length
        heads = ceil(attention.heads, head_parts(job.axes)) if attention.split else attention.heads
        pairs: float = length**2
        if self.model.causal and self.model.fused_attention:
            pairs = (pairs - max(length - (attention.window or length), 0) ** 2) / 2
        each = C.Cost(2 * job.samples // batch_parts(job.axes) * heads * pairs / self.machine.flops)
        return each * (attention.key_dim + attention.value_dim), each * (
            3 * attention.key_dim + 2 * attention.value_dim
        )

    def _experts(self, experts: Experts) -> tuple[Cost, Cost]:
        """Assumes even routing. The experts compute in the residual stream's dtype, which may be slower."""
        job, (number, chosen, hidden, inner, gated, *_) = self.job, experts
        slower = h100_rates(job.element_size).flops / h100_rates(job.stream_size).flops
        machine = dataclasses.replace(self.machine, flops=self.machine.flops / slower)
        cluster = make_cluster(machine, self.nodes, job.grids * job.ranks, job.stream_size)
        line, ranks = (self._line("y"), job.ranks) if experts.split else (C.Line(1, 1), 1)
        sizes = C.ExpertSizes(job.tokens, number, chosen, hidden, inner, gated)
        passes = cluster.experts(line, sizes, job.whole_experts, 0)
        own, width = job.own_experts(number), inner if job.whole_experts else ceil(inner, ranks)
        of_weights = cluster.gemm(own, (2 + gated) * width, hidden, job.tokens * chosen / number)
        return passes.forward, passes.backward + of_weights * (experts.trains - 1)

    def _reduce(self, weights: float) -> Cost:
        if not weights:
            return C.Cost(0)
        elements = weights * self.job.master_size / self.job.element_size  # gradients are reduced at the master size
        shard, gather, scatter = elements / self.job.shards, self.cluster.gather, self.cluster.scatter
        return scatter(self.shards, elements) + scatter(self.replicas, shard) + gather(self.replicas, shard)

    def layers(self, count: int, layer: Layer) -> Cost:
        """The cost of `count` equal layers. `fully_shard`'s transfers for a layer overlap its neighbours' work."""
        job, line = self.job, self._line("y")
        deferring = [each for each in layer.linears if job.defers and each.trains and each.kind in ("column", "row")]
        forward, backward = _total(map(self._linear, deferring))
        if deferring:
            backward = min(backward, self._deferred_backward(deferring), key=lambda cost: cost.seconds)
        parts = [(forward, backward), *(self._linear(each) for each in layer.linears if each not in deferring)]
        parts += [costs for each in layer.linears for costs in self._adapters(each)]
        parts += [*map(self._attention, layer.attention), *map(self._experts, layer.experts)]
        activation = job.tokens * self.model.hidden
        parts += [(self.cluster.gather(line, activation), self.cluster.scatter(line, activation))] * layer.gathers
        forward, backward = _total(parts)
        backward += forward * job.recompute
        every, trained = job.elements(layer.weights)
        gather, reduce = self.cluster.gather(self.shards, every), self._reduce(trained)
        steady = self.cluster.overlap(forward, gather) + self.cluster.overlap(backward, gather + reduce)
        return steady * (count - 1) + forward + backward + gather * 2 + reduce

    def head(self) -> Cost:
        """The output head, and `fully_shard`'s transfers of the weights outside the layers, which nothing overlaps."""
        job, cluster = self.job, self.cluster
        every, trained = job.elements(self.model.rest)
        cost = cluster.gather(self.shards, every) + self._reduce(trained)
        if not self.model.head:
            return cost
        hidden, classes, split, _, trains = self.model.head
        line, parts = self._line("col" if "col" in job.axes else "y"), head_parts(job.axes)
        if not split:
            return sum(self._local(job.tokens, hidden, classes, trains), cost)
        if not job.fused_loss:
            cost += cluster.gather(C.Line(job.ranks, 1), job.tokens * classes) * job.whole_logits
            return sum(self._split_linear(True, hidden, classes, trains), cost)
        others, rows = batch_parts(job.axes), classes * hidden / parts
        across = C.Line(others, parts)  # these ranks split the tokens, and all-gather the weight's rows
        cost += cluster.gather(across, rows) + cluster.scatter(across, rows) * trains
        cost += cluster.head(line, job.tokens // others, hidden, classes)
        return cost + cluster.gemm(1, ceil(classes, parts), hidden, job.tokens // others) * (trains - 1)


def _total(parts: Iterable[tuple[Cost, Cost]]) -> tuple[Cost, Cost]:
    forward, backward = C.Cost(0), C.Cost(0)
    for each in parts:
        forward, backward = forward + each[0], backward + each[1]
    return forward, backward


def predict_step(job: Job, machine: Machine, nodes: Nodes) -> Cost:
    """The cost of a step's matmuls, attention and transfers. It leaves out the optimizer, and all elementwise
    work but that of experts."""
    costs = _Costs(job, machine, nodes)
    return sum((costs.layers(count, layer) for count, layer in job.model.kinds), costs.head())
