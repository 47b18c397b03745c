"""Predicts a training step, by adding up what the C++ cost model says of the model's layers."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.planner import memory
from fusedtp.tools.planner.job import AxisSizes, Job, Options, batch_parts, ceil, head_parts
from fusedtp.tools.planner.model_sizes import Experts, Layer, Sizes

Cost = Any  # see csrc/cost/cluster.h


@dataclass(frozen=True)
class Cluster:
    """A grid on some hardware. `nodes` has the rate of every link that the job uses."""

    axes: AxisSizes
    machine: Machine
    nodes: Nodes
    element_size: int
    grids: int = 1  # in the job

    @functools.cached_property
    def native(self) -> Any:
        links = C.Links(self.nodes.inside or math.inf, self.nodes.between or math.inf)
        ranks = self.grids * math.prod(self.axes.values())
        return C.Cluster(self.machine.native(), links, ranks, self.nodes.ranks_each, self.element_size)

    def line(self, axis: str) -> Any:
        if axis not in self.axes:
            return C.Line(1, 1)
        sizes = list(self.axes.values())[list(self.axes).index(axis) :]
        return C.Line(sizes[0], math.prod(sizes[1:]))

    def linear(self, column: bool, samples: int, length: int, k: int, n: int) -> Any:
        """The costs of `forward` and `backward`."""
        sizes = C.LinearSizes(samples, length, k, n)
        if "col" in self.axes:
            return self.native.summa(*map(self.line, ("depth", "row", "col")), sizes)
        return self.native.linear(*map(self.line, "xyz"), column, sizes)

    def forward_seconds(self, column: bool, tokens: int, k: int, n: int) -> float:
        samples = batch_parts(self.axes)
        return self.linear(column, samples, ceil(tokens, samples), k, n).forward.seconds


@dataclass(frozen=True)
class Step:
    seconds: float
    sent_bytes: float  # by one rank
    memory_bytes: float  # on one rank


class _Costs:
    """A job's parts on its cluster. A pair is forward and backward."""

    def __init__(self, cluster: Cluster, job: Job) -> None:
        self.cluster, self.native, self.job, self.model = cluster, cluster.native, job, job.model
        self.shards = C.Line(job.options.shards, job.ranks)
        self.replicas = C.Line(job.options.replicas, job.ranks * job.options.shards)

    def _linear(self, column: bool, k: int, n: int) -> tuple[Cost, Cost]:
        passes = self.cluster.linear(column, self.job.samples, self.job.length, k, n)
        return passes.forward, passes.backward

    def _deferred_backward(self, layer: Layer) -> Cost:
        """In 1D, the linears' transfers travel under the layer's weight gradients. `fully_shard` leaves the first
        gather of each layer exposed, since no gradient waits past its unit."""
        job, native, line = self.job, self.native, self.cluster.line("y")
        shapes = [(k, ceil(n, job.ranks)) if column else (ceil(k, job.ranks), n) for column, k, n in layer.linears]
        of_inputs = sum((native.gemm(1, job.tokens, k, n) for k, n in shapes), C.Cost(0))
        of_weights = sum((native.gemm(1, n, k, job.tokens) for k, n in shapes), C.Cost(0))
        transfer, exposed = native.gather(line, job.tokens * self.model.hidden), int(job.fully_shard)
        return of_inputs + transfer * exposed + native.overlap(of_weights, transfer * (len(shapes) - exposed))

    def _attention(self) -> tuple[Cost, Cost]:
        """Two matmuls in forward and five in backward. A causal mask spares half of each."""
        job, model = self.job, self.model
        heads = job.samples // batch_parts(job.axes) * ceil(model.heads, head_parts(job.axes))
        flops = heads * job.length**2 * model.head_dim * (1 if model.vocabulary else 2)
        matmul = C.Cost(flops / self.cluster.machine.flops)
        return matmul * 2, matmul * 5

    def _experts(self, experts: Experts) -> tuple[Cost, Cost]:
        """With even routing. Nothing overlaps, and a rank gets the gates or the values of its width from another."""
        job, native, line, hidden = self.job, self.native, self.cluster.line("y"), self.model.hidden
        rows, width = job.tokens * experts.chosen, ceil(experts.inner, job.ranks)
        products = [(rows / experts.count, 2 * width, hidden), (rows / experts.count, hidden, width)]
        forward = native.gather(line, job.tokens * hidden) + native.scatter(line, job.tokens * hidden)
        forward = backward = forward + native.gather(line, rows * 2 * width)
        for m, n, k in products:
            forward += native.gemm(experts.count, m, n, k)
            backward += native.gemm(experts.count, m, k, n) + native.gemm(experts.count, n, k, m)
        return forward, backward

    def _unshard(self, weights: float) -> Cost:
        return self.native.gather(self.shards, weights)

    def _reduce(self, weights: float) -> Cost:
        wide = weights * self.job.wide_size / self.job.element_size
        own, native = wide / self.job.options.shards, self.native
        return (
            native.scatter(self.shards, wide) + native.scatter(self.replicas, own) + native.gather(self.replicas, own)
        )

    def layers(self, count: int, layer: Layer) -> Cost:
        """`fully_shard` gathers the next layer's weights and sums the last one's gradients meanwhile."""
        linears = [self._linear(*linear) for linear in layer.linears]
        forward, backward = (sum(costs, C.Cost(0)) for costs in zip(*linears, strict=True))
        if self.job.defers:
            backward = min(backward, self._deferred_backward(layer), key=lambda cost: cost.seconds)
        parts = [self._attention(), (forward, backward)]
        parts += [self._experts(layer.experts)] if layer.experts else []
        forward, backward = (sum(costs, C.Cost(0)) for costs in zip(*parts, strict=True))
        backward += forward * self.job.options.recompute
        gather, reduce = self._unshard(self.job.weights(layer)), self._reduce(self.job.weights(layer))
        steady = self.native.overlap(forward, gather) + self.native.overlap(backward, gather + reduce)
        return steady * (count - 1) + forward + backward + gather * 2 + reduce

    def ends(self) -> Cost:
        """The head. The weights at the model's ends travel with nothing to hide under."""
        job, native, hidden, classes = self.job, self.native, self.model.hidden, self.model.vocabulary
        if not classes:
            return C.Cost(0)
        cost = self._unshard(job.ends) + self._reduce(job.ends)
        if not job.options.fused_loss:
            return sum(self._linear(True, hidden, classes), cost)
        others, rows = batch_parts(job.axes), classes * hidden / head_parts(job.axes)
        line = self.cluster.line("col" if "col" in job.axes else "y")
        across = C.Line(others, head_parts(job.axes))  # they share out the tokens, so each needs whole rows
        moves = native.gather(across, rows) + native.scatter(across, rows)
        return cost + moves + native.head(line, job.tokens // others, hidden, classes)


def predict_step(cluster: Cluster, model: Sizes, batch: int, length: int, options: Options | None = None) -> Step:
    """The matmuls, attention and the transfers. Elementwise work and the optimizer are left out of the time."""
    job = Job(model, cluster.axes, batch, length, cluster.element_size, options or Options())
    costs = _Costs(cluster, job)
    total = sum((costs.layers(count, layer) for count, layer in model.kinds()), costs.ends())
    return Step(total.seconds, total.sent_bytes, memory.peak_bytes(job))
