"""Predicts the peak of a rank's tensors in a training step with AdamW and fused attention."""

from __future__ import annotations

from fusedtp.native import C
from fusedtp.tools.planner.job import Job, batch_parts, ceil, head_parts, linear_elements
from fusedtp.tools.planner.model_sizes import Experts, Layer


class _Bytes:
    """Of a job's parts, on the rank that has the most."""

    def __init__(self, job: Job) -> None:
        self.job, self.model, self.size, self.wide = job, job.model, job.element_size, job.wide_size
        self.tokens, self.parts = job.tokens / batch_parts(job.axes), head_parts(job.axes)  # in the inner layout
        self.stream = self.size if job.fully_shard else self.wide  # autocast leaves the residual stream wide
        self.residual = job.tokens * job.model.hidden / job.ranks * self.stream
        self.cast = self.size if self.stream != self.size else 0  # for each weight that autocast copies

    def _input(self, column: bool, k: int, n: int) -> float:
        return linear_elements(self.job.axes, column, self.job.tokens, k, n)["saved"] * self.size

    def _attention(self) -> float:
        model = self.model
        queries, keys = ceil(model.heads, self.parts), ceil(model.kv_heads, self.parts)
        heads = queries + 2 * keys + (queries + keys) * model.head_norms
        heads += queries if self.job.axes.get("z", 1) > 1 else 0  # the output, of which the linear saves a copy
        return self.tokens * heads * model.head_dim * self.size

    def _activation(self, inner: int) -> float:
        each = 3 * self.size if self.model.gated else self.size + 3 * self.stream * self.model.composite_gelu
        return self.tokens * ceil(inner, self.parts) * each

    def _routed(self, experts: Experts) -> tuple[float, float]:
        """Every rank has a row for each choice of each token: its bytes at the model's width, and at the experts'."""
        rows = self.job.tokens * experts.chosen * self.size
        return rows * self.model.hidden, rows * ceil(experts.inner, self.parts)

    def saved(self, layer: Layer) -> float:
        """For backward."""
        total = 2 * self.residual + self._attention() + self._activation(layer.inner)
        total += sum(self._input(*linear) for linear in layer.linears) + self.job.weights(layer) * self.cast
        if layer.experts:
            outer, inner = self._routed(layer.experts)
            total += 2 * outer + 4 * inner + self.residual
        return total

    def scratch(self, layer: Layer) -> float:
        """What the layer's backward pass holds besides, at its fullest."""
        hidden = self.model.hidden
        most = max(2 * self._input(True, hidden, hidden), 2 * self.tokens * ceil(layer.inner, self.parts) * self.size)
        if layer.experts:
            most = max(most, 4 * self._routed(layer.experts)[0])
        return most + self.residual + self._waiting(layer)

    def _waiting(self, layer: Layer) -> float:
        """The operands of a deferred weight gradient, which would otherwise be gone: a row linear's gathered output
        gradient, and its input."""
        elements = self.model.hidden + ceil(layer.inner, self.parts)
        return self.job.defers * self.tokens * elements * self.size

    def head(self) -> tuple[float, float]:
        """The most that the head and the loss hold, and then the head's gradient."""
        job, hidden, classes = self.job, self.model.hidden, self.model.vocabulary
        if not classes:
            return 0, 0
        own, gradient = ceil(classes, self.parts), job.table * self.stream
        if not job.options.fused_loss:
            held = self._input(True, hidden, classes) + 2 * self.tokens * own * self.size
            backward = self._input(True, hidden, classes) * 2 + self.tokens * own * self.size + job.table * self.size
            return self.residual + job.table * self.cast + max(held, backward), gradient
        tokens = int(self.tokens)
        chunks = ceil(tokens, C.tokens_in_a_chunk(tokens, hidden, False))
        rows, weight = ceil(tokens, chunks), own * hidden
        copy = weight * (self.cast if self.parts == job.ranks else self.size)
        forward = copy + weight * self.wide + rows * (min(chunks, 2) * own + 4 * hidden) * self.size
        return 3 * self.residual + max(forward, weight * (self.wide + self.stream)), gradient


def peak_bytes(job: Job) -> float:
    """The most of four moments: the loss, backward in the last layer and in the first, and the optimizer."""
    of, shards, wide, size = _Bytes(job), job.options.shards, job.wide_size, job.element_size
    kinds = job.model.kinds()
    layers = sum(count * job.weights(layer) for count, layer in kinds) * wide / shards
    stored = layers + job.ends * wide / shards
    widest = max(job.weights(layer) for _, layer in kinds)

    one, scratch = (max(part(layer) for _, layer in kinds) for part in (of.saved, of.scratch))
    saved = sum(count * of.saved(layer) for count, layer in kinds)
    kept = job.model.layers * of.residual if job.options.recompute else saved
    head, head_gradient = of.head()
    last = kept + (one - of.residual if job.options.recompute else 0) + scratch

    state = 3 * stored  # the weights and both moments
    if job.fully_shard:
        copied = size if shards > 1 or size < wide else 0
        state += job.ends * copied
        head += widest * copied * (shards > 1)  # the last layer's are on their way
        # A layer's weights and their gradients, the next one's weights, and the last one's gradients on their way.
        unsharded = widest * (copied * (1 + (shards > 1)) + size + wide * (shards > 1))
        tail = job.ends * (size - copied + wide)  # their gradients, and the buffer that sums them
    else:
        unsharded, tail = 0, job.table * wide * 2 * job.model.tied + job.ends * wide * (not job.model.tied)
    moments = [
        kept + head,
        last + head_gradient + unsharded,
        one + scratch + head_gradient + unsharded + layers - widest * wide / shards,
        layers + tail,
    ]
    return max(state + max(moments), 5 * stored)  # foreach AdamW has one more tensor for each weight
