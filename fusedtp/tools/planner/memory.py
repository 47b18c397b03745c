"""Predicts the peak bytes of a rank's tensors in a training step with AdamW and fused attention."""

from __future__ import annotations

from fusedtp.native import C
from fusedtp.tools.planner.job import Job, batch_parts, ceil, head_parts
from fusedtp.tools.planner.model_sizes import Experts, Layer


class _Bytes:
    """The bytes that each part of a job takes, on the rank that has the largest shards."""

    def __init__(self, job: Job) -> None:
        self.job, self.model, self.size, self.master = job, job.model, job.element_size, job.master_size
        self.tokens, self.parts = job.tokens / batch_parts(job.axes), head_parts(job.axes)  # inside attention or an MLP
        self.stream = self.size if job.fully_shard else self.master  # autocast keeps residuals in float32
        self.residual = job.tokens * job.model.hidden / job.ranks * self.stream
        self.cast = self.size if self.stream != self.size else 0  # bytes in autocast's copy of one weight element

    def _input(self, column: bool, features: int) -> float:
        """A linear saves its input after the all-gather. SUMMA's grids have no axis y or z, and save only a shard."""
        gathering = self.job.axes.get("y" if column else "z", 1)
        return gathering * self.job.tokens * features / self.job.ranks * self.size

    def _attention(self) -> float:
        model = self.model
        queries, keys = ceil(model.heads, self.parts), ceil(model.kv_heads, self.parts)
        heads = queries + 2 * keys + (queries + keys) * model.head_norms
        heads += queries if self.job.axes.get("z", 1) > 1 else 0  # in 3D the next linear saves a copy of the output
        return self.tokens * heads * model.head_dim * self.size

    def _activation(self, inner: int) -> float:
        each = 3 * self.size if self.model.gated else self.size + 3 * self.stream * self.model.composite_gelu
        return self.tokens * ceil(inner, self.parts) * each

    def _routed(self, experts: Experts) -> tuple[float, float]:
        """Every rank has a row for each token and chosen expert. Returns their bytes outside and inside an expert."""
        rows = self.job.tokens * experts.chosen * self.size
        return rows * self.model.hidden, rows * ceil(experts.inner, self.parts)

    def saved(self, layer: Layer) -> float:
        """The bytes that one layer saves for backward."""
        total = 2 * self.residual + self._attention() + self._activation(layer.inner)
        total += sum(self._input(column, k) for column, k, _ in layer.linears)
        total += self.job.weights(layer) * self.cast
        if layer.experts:
            outer, inner = self._routed(layer.experts)
            total += 2 * outer + 4 * inner + self.residual
        return total

    def scratch(self, layer: Layer) -> float:
        """The peak of the temporary tensors in one layer's backward pass."""
        hidden, inner = self.model.hidden, ceil(layer.inner, self.parts)
        most = max(2 * self._input(True, hidden), 2 * self.tokens * inner * self.size)
        if layer.experts:
            most = max(most, 4 * self._routed(layer.experts)[0])
        # A deferred weight gradient keeps its operands alive: a row linear's gathered output gradient, and its input.
        deferred = self.tokens * (hidden + inner) * self.size if self.job.defers else 0
        return most + self.residual + deferred

    def head(self) -> tuple[float, float]:
        """Returns the peak bytes of the output head and the loss, and the bytes of the head's weight gradient."""
        job, hidden, classes = self.job, self.model.hidden, self.model.vocabulary
        if not classes:
            return 0, 0
        own, gradient = ceil(classes, self.parts), job.table * self.stream
        if not job.fused_loss:
            held = self._input(True, hidden) + 2 * self.tokens * own * self.size
            backward = self._input(True, hidden) * 2 + self.tokens * own * self.size + job.table * self.size
            return self.residual + job.table * self.cast + max(held, backward), gradient
        tokens = int(self.tokens)
        chunks = ceil(tokens, C.tokens_in_a_chunk(tokens, hidden, False))
        rows, weight = ceil(tokens, chunks), own * hidden
        copy = weight * (self.cast if self.parts == job.ranks else self.size)
        forward = copy + weight * self.master + rows * (min(chunks, 2) * own + 4 * hidden) * self.size
        return 3 * self.residual + max(forward, weight * (self.master + self.stream)), gradient


def peak_bytes(job: Job) -> float:
    """The largest of the peaks in forward and backward, and of the peak in the optimizer's step."""
    sizes, shards, master, size = _Bytes(job), job.shards, job.master_size, job.element_size
    kinds = job.model.kinds()
    layers = sum(count * job.weights(layer) for count, layer in kinds) * master / shards
    stored = layers + job.both_tables * master / shards
    widest = max(job.weights(layer) for _, layer in kinds)

    one, scratch = (max(part(layer) for _, layer in kinds) for part in (sizes.saved, sizes.scratch))
    saved = sum(count * sizes.saved(layer) for count, layer in kinds)
    kept = job.model.layers * sizes.residual if job.recompute else saved
    head, head_gradient = sizes.head()
    last = kept + (one - sizes.residual if job.recompute else 0) + scratch

    state = 3 * stored  # the weights, and AdamW's two moments
    if job.fully_shard:
        copied = size if shards > 1 or size < master else 0
        state += job.both_tables * copied
        head += widest * copied * (shards > 1)  # the last layer's weights are being prefetched
        # One layer's weights and gradients, the next layer's weights, and the previous one's gradients being reduced.
        unsharded = widest * (copied * (1 + (shards > 1)) + size + master * (shards > 1))
        tail = job.both_tables * (size - copied + master)  # the tables' gradients, and their reduction buffer
    else:
        unsharded, tail = 0, job.table * master * 2 * job.model.tied + job.both_tables * master * (not job.model.tied)
    peaks = [
        kept + head,  # in the loss
        last + head_gradient + unsharded,  # in the last layer's backward
        one + scratch + head_gradient + unsharded + layers - widest * master / shards,  # in the first layer's backward
        layers + tail,  # at the end of backward
    ]
    return max(state + max(peaks), 5 * stored)  # foreach AdamW makes a fifth tensor for each weight
