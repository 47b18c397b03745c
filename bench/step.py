"""Times forward and backward through a Llama's layers, against other implementations of tensor parallelism."""

from __future__ import annotations

import contextlib
import copy
import gc
import os
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fusedtp as tp
from fusedtp.native import C, tuning_file
from fusedtp.nn.module import local

from . import megatron, mixture, modelled, stock
from .decoder import DEEP, Decoder, Step, by_depth
from .harness import OURS, Bench
from .model import LLAMA_8B, LLAMA_70B, SMALL, Model
from .training import with_dtensor

SILENT, TRANSFORMERS = "no communication", "Transformers' own"
CPU_MODELS = [SMALL.on(2, 512)]
GPU_MODELS = [LLAMA_8B.on(1, 8192), LLAMA_8B.on(4, 2048), LLAMA_8B.on(1, 2048), LLAMA_70B.on(1, 8192)]


class _Job(Decoder):
    def gradient(self, layer: Any) -> Tensor:
        return local(layer.mlp.down_proj.weight.grad)

    def by_hand(self, make: stock.MakeLinear, talks: bool = True) -> Step:
        dense, (batch, length), ranks = self.copy(), self.ids.shape, dist.get_world_size()
        attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)  # noqa: E731
        layers = [stock.Layer(layer, make, attend) for layer in dense.model.layers]
        ids, upstream = (
            t.transpose(0, 1).flatten(0, 1).chunk(ranks)[dist.get_rank()] for t in (self.ids, self.upstream)
        )
        embedding, norm, head = dense.model.embed_tokens, dense.model.norm, dense.lm_head
        cos, sin = dense.model.rotary_emb(upstream, torch.arange(length, device=ids.device)[None])
        rotate = partial(self.transformers.models.llama.modeling_llama.apply_rotary_pos_emb, cos=cos, sin=sin)

        def step(depth: int, checkpoints: bool) -> Tensor:
            x = embedding(ids)
            for layer in layers[:depth]:
                x = checkpoint(layer, x, batch, rotate, use_reentrant=False) if checkpoints else layer(x, batch, rotate)
            parameters = [p for layer in layers[:depth] for p in layer.parameters]
            gradients = torch.autograd.grad(head(norm(x)), [*parameters, embedding.weight], upstream)
            if talks:
                dist.all_reduce(torch.cat([each for each in gradients if each.dim() == 1]))
            return gradients[3]

        return step

    def silent(self) -> Step:
        """The stock layers without communication: each all-gather is replaced by a tensor that exists already."""
        whole = self.bench.randn(self.ids.numel(), self.config.hidden_size)
        return self.by_hand(partial(stock.linear, gather=lambda _: whole), talks=False)

    def transformers_own(self) -> Step:
        settings = self.transformers.DistributedConfig(tp_size=dist.get_world_size())
        self.transformers.logging.disable_progress_bar()
        weights, config = self.copy().state_dict(), copy.deepcopy(self.config)
        options = {"config": config, "state_dict": weights, "dtype": self.bench.dtype, "distributed_config": settings}
        # On GPUs it would otherwise download kernels, which no other contender has.
        return self.of_transformers(type(self.dense).from_pretrained(None, use_kernels=False, **options).train())

    def contenders(self, grid: tp.Grid, with_megatron: bool) -> dict[str, Step]:
        steps = {"stock": self.by_hand(stock.linear)}
        if with_megatron:
            steps[megatron.NAME] = self.by_hand(megatron.on_tokens)
        what = f"{TRANSFORMERS} tensor parallelism"
        if self.bench.modelled:
            self.bench.skip(what, "its norms take all tokens on every rank, which is too much to emulate")
        elif not hasattr(self.transformers, "DistributedConfig"):
            self.bench.skip(what, "this Transformers has no DistributedConfig")
        else:
            steps[TRANSFORMERS] = self.transformers_own()
        if not self.bench.on_gpu:
            steps |= {name: self.of_transformers(model) for name, model in with_dtensor(self.dense, grid.mesh).items()}
        return steps | {OURS: by_depth(lambda: self.of_transformers(self.copy(partial(tp.parallelize, grid=grid))))}


def _advice(bench: Bench, exposed: float, loses: bool) -> Iterator[str]:
    """Yields suggestions for making the step faster, with the most promising first."""
    assert bench.group
    facts = C.transport_facts(bench.group.group_name, str(bench.device))
    if exposed < 0.05 and not loses:
        return
    path = tuning_file.default_path()
    if not bench.emulated and not (path and path.exists()):
        yield "Run `python -m fusedtp tune` with the same --config, --batch and --length, on the same ranks."
    if bench.on_gpu:
        one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        if one_queue != (facts.collectives and torch.cuda.get_device_capability()[0] < 10):
            yield f"Run again {'without' if one_queue else 'with'} CUDA_DEVICE_MAX_CONNECTIONS=1."
        if facts.collectives and facts.one_host:
            yield "Run again with FUSEDTP_TRANSPORT=peer, whose copy engines take nothing from the GEMMs."
    if exposed > 0.25 and dist.get_world_size() > 2:
        yield "Use fewer ranks in a grid, and more data parallelism: `python -m fusedtp plan` compares the layouts."


def _one(job: _Job, model: Model, steps: dict[str, Step], silent: Step, checkpoints: bool) -> None:
    bench = job.bench
    if not bench.modelled:
        bench.verify({name: partial(step, DEEP, checkpoints) for name, step in steps.items()})
    layers = job.layer_times(steps | {SILENT: silent}, checkpoints)
    seconds = {name: statistics.median(values) for name, values in layers.items()}
    exposed = max(1 - seconds[SILENT] / seconds[OURS], 0)
    bench.report(
        "a layer of a step" + ", checkpointed" * checkpoints,
        str(model),
        list(steps),
        layers,
        layers_in_model=model.layers,
        tokens_per_second=model.tokens / (model.layers * seconds[OURS]),
        exposed_share=exposed,
        advice=list(_advice(bench, exposed, min(seconds[name] for name in steps) < seconds[OURS])),
    )


def step(bench: Bench) -> None:
    if bench.model and bench.model.experts:
        return mixture.mixture(bench)
    if dist.get_world_size() == 1:
        return bench.skip("the step", "it needs 2 or more ranks")
    if not bench.has("transformers", "the step"):
        return
    grid = tp.Grid()
    with contextlib.ExitStack() as stack:
        if with_megatron := bench.has(megatron.PACKAGE, megatron.NAME):
            stack.enter_context(megatron.started(bench.device))
        if bench.modelled:
            stack.enter_context(modelled.timed_attention())
        for model in [bench.model] if bench.model else bench.shapes(CPU_MODELS, GPU_MODELS):
            job = _Job(bench, model)
            steps, silent = job.contenders(grid, with_megatron), job.silent()
            for checkpoints in (False, True):
                _one(job, model, steps, silent, checkpoints)
            del job, steps, silent
            gc.collect()  # the models have reference cycles, and the next ones need their memory
