"""Predicts a training step on a grid, by putting together the cost model's times for its operations."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from fusedtp.native import C
from fusedtp.tuning.config import Sizes
from fusedtp.tuning.file import Machine, Nodes, Problem

AxisSizes = dict[str, int]  # in the order that numbers the ranks, the last axis fastest


def _ceil(size: int, parts: int) -> int:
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


@dataclass(frozen=True)
class Cluster:
    """A grid on some hardware. `nodes` has the rate of every link that the grid uses."""

    axes: AxisSizes
    machine: Machine
    nodes: Nodes
    element_size: int

    def size(self, *axes: str) -> int:
        return math.prod(self.axes.get(axis, 1) for axis in axes)

    def _byte_seconds(self, axis: str, two_level: bool) -> float:
        if self.size(axis) == 1:
            return 0
        names, size, each = list(self.axes), self.size(axis), self.nodes.ranks_each
        stride = self.size(*names[names.index(axis) + 1 :])
        near = (
            size if self.size(*names) <= each or each % (stride * size) == 0 else min(max(each // stride, 1), size - 1)
        )
        far = (size - near) / (size - 1)
        if two_level:  # a shard enters or leaves a node once, and the node's ranks share that work
            far /= near
        shares = (far, self.nodes.between), (1 - far, self.nodes.inside)
        return sum(share / rate for share, rate in shares if share and rate)

    def _on(self, *traffic: tuple[str, float, bool]) -> Machine:
        """The machine whose one link is as fast as the mix of each (axis, amount, two_level)."""
        seconds = sum(amount * self._byte_seconds(axis, two_level) for axis, amount, two_level in traffic)
        total = sum(amount for axis, amount, _ in traffic if self.size(axis) > 1)
        return dataclasses.replace(self.machine, bandwidth=total / seconds) if seconds else self.machine

    def _predict(self, problem: Problem, machine: Machine, afterwards: float = 0, pieces: int | None = None) -> float:
        if machine.pair_bandwidth:  # it was measured on another group. Each of this one's peers has its share
            machine = dataclasses.replace(machine, pair_bandwidth=machine.bandwidth / max(problem.ranks - 1, 1))
        return C.predict_seconds(problem.native(self.element_size), machine.native(), pieces, afterwards)

    def _transfer(self, axis: str, elements: float) -> float:
        """A gather or a scatter of a tensor of this whole size, with nothing to hide under."""
        size = self.size(axis)
        sent = elements * self.element_size * (size - 1) / size
        return self.machine.latency + sent * self._byte_seconds(axis, True) if size > 1 else 0

    def _pipeline(self, column: bool, tokens: int, k: int, n: int, afterwards: float = 0) -> float:
        """1D and 3D: gather, matmul and scatter."""
        source, target = "yz" if column else "zy"
        feeders, ranks = self.size(source), self.size(target)
        tokens, k, n = _ceil(tokens, self.size("x")), _ceil(k, ranks), _ceil(n, feeders)
        machine = self._on((source, k * (1 - 1 / feeders), True), (target, n * (1 - 1 / ranks), True))
        if ranks == 1:
            return self._predict(Problem("gather", feeders, tokens, k, n), machine, afterwards)
        lone_sum = afterwards > 0 and feeders == 1  # it has other work to hide under, and goes in one piece
        return self._predict(
            Problem("scatter", ranks, tokens, n, k, feeders), machine, afterwards, 1 if lone_sum else None
        )

    def _summa(self, tokens: int, k: int, n: int) -> float:
        q = self.size("col")
        m, k, n = _ceil(tokens, q * self.size("depth")), _ceil(k, q), _ceil(n, q)
        return self._predict(Problem("summa", q, m, k, n), self._on(("col", m, False), ("row", n, False)))

    def forward_seconds(self, column: bool, tokens: int, k: int, n: int) -> float:
        if "col" in self.axes:
            return self._summa(tokens, k, n)
        return self._transfer("x", k * n / self.size("y", "z")) + self._pipeline(column, tokens, k, n)

    def backward_seconds(self, column: bool, tokens: int, k: int, n: int) -> float:
        if "col" in self.axes:
            product = self._summa(tokens, k, n)
            return product + max(product, 2 * self._transfer("depth", k * n / self.size("row", "col")))
        source, target = "yz" if column else "zy"
        block = _ceil(k, self.size(target)), _ceil(n, self.size(source)), _ceil(tokens, self.size("x"))
        weight = self._predict(Problem("scatter", self.size("x"), *block), self._on(("x", 1, True)), pieces=1)
        return self._transfer("x", block[0] * block[1]) + self._pipeline(not column, tokens, n, k, weight)


@dataclass(frozen=True)
class Step:
    seconds: float
    sent_bytes: float  # by one rank
    memory_bytes: float  # on one rank


def head_parts(axes: AxisSizes) -> int:
    return axes.get("col") or axes["y"]


def predict_step(cluster: Cluster, model: Sizes, batch: int, length: int) -> Step:
    """The matmuls, attention and the transfers. Elementwise work and the optimizer are left out of the time."""
    ranks, size = cluster.size(*cluster.axes), cluster.element_size
    blocks = cluster.size("depth", "row", "x", "z")
    samples = _ceil(batch, blocks)  # parallelize() pads the batch
    tokens = samples * blocks * length
    linears = [(model.layers, linear) for linear in model.linears()]
    linears += [(1, (True, model.hidden, model.vocabulary))] if model.vocabulary else []

    seconds = sent = saved = weights = 0.0
    for count, (column, k, n) in linears:
        shape = column, tokens, k, n
        elements = linear_elements(cluster.axes, *shape)
        seconds += count * (cluster.forward_seconds(*shape) + cluster.backward_seconds(*shape))
        sent, saved, weights = (
            sent + count * elements["sent"],
            saved + count * elements["saved"],
            weights + count * k * n,
        )

    # Attention has two matmuls in forward and five in backward. A causal mask spares half of each.
    heads = _ceil(model.heads, head_parts(cluster.axes))
    flops = 7 * 2 * samples * heads * length**2 * model.head_dim / (2 if model.vocabulary else 1)
    seconds += model.layers * flops / cluster.machine.flops

    # Besides the linears' inputs, a layer saves both norms' inputs, q, k and v, and what its activation needs.
    others = 2 * model.hidden + model.linears()[0][2] + model.inner * (3 if model.gated else 1)
    activations = (saved + model.layers * tokens * others / ranks) * size
    logits = 2 * tokens * model.vocabulary / ranks * max(size, 4)  # with their gradient
    weights += 0 if model.tied else model.vocabulary * model.hidden
    state = 4 * max(size, 4) * weights * cluster.size("depth") / ranks  # values, gradients and AdamW's two moments
    return Step(seconds, sent * size, activations + logits + state)
