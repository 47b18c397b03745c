"""Predicts the peak bytes of a rank's tensors in a training step with AdamW."""

from __future__ import annotations

from fusedtp.native import C
from fusedtp.tools.planner.job import Job, batch_parts, ceil, head_parts
from fusedtp.tools.planner.sizes import Attention, Experts, Layer, Linear, Saved


class _Bytes:
    """The bytes that each part of a job takes, on the rank that has the largest shards."""

    def __init__(self, job: Job) -> None:
        self.job, self.model, self.size, self.master = job, job.model, job.element_size, job.master_size
        self.tokens, self.parts = job.tokens / batch_parts(job.axes), head_parts(job.axes)  # inside attention or an MLP
        self.stream = job.stream_size
        self.residual = job.own_tokens * job.model.hidden * self.stream
        self.cast = self.size if job.autocast else 0  # bytes in autocast's copy of one element of a weight that trains

    def _tensors(self, saved: Saved) -> float:
        if saved.place == "inner":
            tokens = self.tokens * ceil(saved.units, self.parts) / saved.units
        else:
            tokens = self.job.own_tokens if saved.place == "outer" else self.tokens
        return tokens * saved.bytes * (self.job.length if saved.scores else 1)

    def _input(self, linear: Linear) -> float:
        """The input as the matmul reads it, after any all-gather. SUMMA's grids have no axis y or z to gather."""
        job = self.job
        if linear.kind in ("column", "row"):
            tokens = job.axes.get("y" if linear.kind == "column" else "z", 1) * job.tokens / job.ranks
        else:
            tokens = job.own_tokens if linear.kind == "outer" else self.tokens
        return tokens * linear.rows * linear.k * self.size

    def _output(self, linear: Linear) -> float:
        """The output as the matmul writes it, before any reduce-scatter."""
        tokens = self.job.own_tokens if linear.kind == "outer" else self.tokens
        split = linear.kind in ("column", "local") or (linear.kind == "row" and "col" in self.job.axes)
        return tokens * linear.rows * ceil(linear.n, self.parts if split else 1) * self.size

    def _linear(self, linear: Linear) -> float:
        gathers = self.job.axes.get({"column": "y", "row": "z"}.get(linear.kind, ""), 1) > 1
        narrow = sum(rank for rank, _ in linear.adapters) * self.tokens * self.size
        return narrow + self._input(linear) * (linear.trains and (gathers or not linear.input_is_saved))

    def _attention(self, attention: Attention) -> float:
        """A fused kernel saves the queries, the keys, the values and its output."""
        heads = sum(ceil(each, self.parts if attention.split else 1) for each in attention[:2])
        return self.tokens * heads * (attention.key_dim + attention.value_dim) * self.size

    def _routed(self, experts: Experts) -> tuple[float, float]:
        """A rank has a row for each choice of one of its experts. Returns their bytes outside and inside an expert."""
        job, splits_width = self.job, experts.split and not self.job.whole_experts
        rows = job.tokens * experts.chosen * job.own_experts(experts.number) / experts.number * self.stream
        return rows * experts.hidden, rows * ceil(experts.inner, self.parts if splits_width else 1)

    def saved(self, layer: Layer) -> float:
        """The bytes that one layer saves for backward."""
        total = sum(map(self._tensors, layer.saved)) + sum(map(self._linear, layer.linears))
        total += sum(map(self._attention, layer.attention)) * self.model.fused_attention
        total += self.job.elements(each for each in layer.weights if each.stack == 1)[1] * self.cast
        for experts in layer.experts:
            outer, inner = self._routed(experts)
            total += outer + experts.activation * inner + (outer + inner) * experts.trains
            total += self.job.share(experts.updated) * self.stream
        return total

    def scratch(self, layer: Layer) -> float:
        """The peak of the temporary tensors in one layer's backward pass."""
        peaks, deferred = [0.0], 0.0
        for linear in layer.linears:
            # An adapter adds a gradient of the input. Under autocast, PEFT's cast makes a float32 copy of that.
            copies = 2 + bool(linear.adapters) * (1 + self.job.autocast * self.master / self.size)
            peaks.append(copies * self._input(linear) + self.residual * (linear.kind == "row"))
            if linear.kind == "row" and linear.trains and self.job.defers:
                # A deferred weight gradient keeps its operands alive: the gathered output gradient, and the input.
                deferred = max(deferred, self._input(linear) + self._output(linear))
        peaks += [4 * self._routed(each)[0] + self.job.share(each.updated) * self.stream for each in layer.experts]
        peaks += [2 * self._tensors(each) for each in layer.saved if each.scores]
        return max(peaks) + self.residual + deferred

    def head(self) -> tuple[float, float]:
        """Returns the peak bytes of the output head and the loss, and the bytes of the head's weight gradient."""
        job, head = self.job, self.model.head
        if not head:
            return 0, 0
        linear = Linear("column" if head.split else "whole", head.features, head.classes)
        table = job.share(head.features * head.classes) if head.split else head.features * head.classes
        gradient, cast, x = table * self.stream * head.trains, self.cast * head.trains, self._input(linear)
        if not job.fused_loss:
            logits = self._output(linear)
            held, backward = x * head.trains + 2 * logits, 2 * x + logits + table * self.size * head.trains
            if job.whole_logits:  # in float32, the logits' log-softmax and the gradients of both
                held = x * head.trains + job.tokens * head.classes * 3 * self.master
            return self.residual + table * cast + max(held, backward), gradient
        tokens, own = int(self.tokens), ceil(head.classes, self.parts)
        chunks = ceil(tokens, C.tokens_in_a_chunk(tokens, head.features, False))
        rows, weight = ceil(tokens, chunks), own * head.features
        copy = weight * (cast if self.parts == job.ranks else self.size)
        forward = copy + rows * (min(chunks, 2) * own + 4 * head.features) * self.size
        return 3 * self.residual + weight * self.master * head.trains + max(forward, gradient), gradient


def peak_bytes(job: Job) -> float:
    """The largest of the peaks in forward and backward, and of the peak in the optimizer's step."""
    sizes, shards, master, size, kinds = _Bytes(job), job.shards, job.master_size, job.element_size, job.model.kinds
    weights = [(count, *job.elements(layer.weights)) for count, layer in kinds]
    rest, rest_trained = job.elements(job.model.rest)
    in_layers = sum(count * trained for count, _, trained in weights) * master / shards  # the weights that train
    stored = in_layers + rest_trained * master / shards
    frozen = (sum(count * (every - trained) for count, every, trained in weights) + rest - rest_trained) * size / shards
    widest, widest_trained = (max(each[index] for each in weights) for index in (1, 2))

    each_saves = [sizes.saved(layer) for _, layer in kinds]
    one, scratch = max(each_saves), max(sizes.scratch(layer) for _, layer in kinds)
    saved = sum(count * each for (count, _), each in zip(kinds, each_saves, strict=True))
    kept = job.model.layers * sizes.residual if job.recompute else saved
    head, head_gradient = sizes.head()
    last = kept + (one - sizes.residual if job.recompute else 0) + scratch

    state = frozen + 3 * stored  # the weights, and AdamW's two moments
    if job.fully_shard:
        copied = size if shards > 1 or size < master else 0
        state += rest * copied
        head += widest * copied * (shards > 1)  # the last layer's weights are being prefetched
        # One layer's weights and gradients, the next layer's weights, and the previous one's gradients being reduced.
        unsharded = widest * copied * (1 + (shards > 1)) + widest_trained * (size + master * (shards > 1))
        # In forward, a layer's all-gather buffer lives until the next layer's is filled, beside one layer's weights.
        unsharded = max(unsharded, 3 * widest * copied * (shards > 1))
        tail = rest_trained * (size - copied + master)  # the other weights' gradients, and their reduction buffer
    else:  # a tied table has two gradients before they are summed
        tied = job.model.head is not None and job.model.head.tied
        unsharded, tail = 0, rest_trained * master + head_gradient * tied
    peaks = [
        kept + head,  # in the loss
        last + head_gradient + unsharded,  # in the last layer's backward
        one + scratch + head_gradient + unsharded + in_layers - widest_trained * master / shards,  # in the first's
        in_layers + tail,  # at the end of backward
    ]
    return max(state + max(peaks), frozen + 5 * stored)  # foreach AdamW makes a fifth tensor for each weight
