"""Times forward and backward through a mixture of experts, in both of our layouts and with Transformers' own expert
parallelism. All contenders get the same balanced routing, and run the same grouped GEMMs."""

from __future__ import annotations

import contextlib
import fnmatch
import gc
import importlib
import statistics
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import fusedtp as tp

from . import modelled
from .decoder import DEEP, SHALLOW, Decoder, Step, by_depth
from .harness import OURS, Bench, Samples
from .model import MIXTRAL, QWEN3_30B, SMALL, TINY, Experts, Model, share

THEIRS, THEIR_MODULE = "Transformers", "transformers.distributed.expert_parallel"
CPU_MODELS = [replace(SMALL.on(2, 512), experts=Experts(32, 4, 192))]
GPU_MODELS = [QWEN3_30B.on(8, 2048), MIXTRAL.on(8, 2048)]
ALIGNMENT = 8  # a grouped GEMM needs rows that are multiples of 16 bytes


class _Job(Decoder):
    def __init__(self, bench: Bench, model: Model, grid: tp.Grid) -> None:
        assert model.experts
        (count, self.chosen, width, family), ranks = model.experts, dist.get_world_size()
        count, width = share(count, ranks) * ranks, share(width, ALIGNMENT * ranks) * ALIGNMENT * ranks
        settings = {"num_experts": count, "num_experts_per_tok": self.chosen, "moe_intermediate_size": width}
        super().__init__(bench, replace(model, inner=width), family, norm_topk_prob=True, **settings)
        self.dense.set_experts_implementation("grouped_mm")
        self.grid = grid
        self.layers: list[Any] = []  # of all contenders
        # The tokens take the experts in turn, in a random order that all ranks draw alike.
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self.choices = order[torch.arange(self.ids.numel() * self.chosen) % count].view(*self.ids.shape, -1)

    def gradient(self, layer: Any) -> Tensor:
        return layer.mlp.experts.down_proj.grad

    def routed(self, model: Any, choices: Tensor, samples: slice = slice(None)) -> Step:
        """A step in which the model's routers do their work, and then return `choices`, which are for the tokens that
        they see. Under the modelled clock their own choices would be junk."""
        step, topk = self.of_transformers(model, samples), torch.topk
        choices = choices.flatten(0, 1).to(self.bench.device)
        self.layers += model.model.layers

        def balanced(scores: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
            if len(scores) != len(choices):
                raise AssertionError(f"bench: expected a router to see {len(choices)} tokens, got {len(scores)}")
            return topk(scores, *args, **options).values, choices

        def routed_step(depth: int, checkpoints: bool) -> Tensor:
            with mock.patch.object(torch, "topk", balanced):
                return step(depth, checkpoints)

        return routed_step

    def ours(self, layout: Any) -> Step:
        convert = partial(tp.parallelize, grid=self.grid, experts=layout, tokens=self.ids.numel())
        own = self.choices.chunk(dist.get_world_size(), 1)[dist.get_rank()]
        return by_depth(lambda: self.routed(self.copy(convert), own))

    def with_shared_batch(self, implementation: str) -> Step:
        """What `from_pretrained` makes of tp_size = ep_size. As with us, all ranks work on the same samples."""
        ranks = dist.get_world_size()
        settings = self.transformers.DistributedConfig(tp_size=ranks, ep_size=ranks, ep_implementation=implementation)
        settings, _, meshes = self.dense.prepare_distribute_model(settings)
        return self.routed(self.copy(lambda model: model.maybe_distribute_model(model, settings, meshes)), self.choices)

    def with_own_samples(self) -> Step:
        """Each rank has its own samples, and all of attention. That is Transformers' fsdp_size = ep_size at its best,
        since the weights outside the experts are not all-gathered here, and their gradients are not reduced."""
        ranks, rank = dist.get_world_size(), dist.get_rank()
        mesh = init_device_mesh(self.bench.device.type, (ranks, 1), mesh_dim_names=("ep", "tp"))

        def convert(model: Any) -> Any:
            names = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
            plan = {name: style for rule, style in model.ep_plan.items() for name in fnmatch.filter(names, rule)}
            return importlib.import_module(THEIR_MODULE).apply_expert_parallelism(model, mesh["ep"], mesh["tp"], plan)

        samples = slice(rank * len(self.ids) // ranks, (rank + 1) * len(self.ids) // ranks)
        return self.routed(self.copy(convert), self.choices[samples], samples)

    def rivals(self) -> dict[str, Step]:
        if not self.bench.has(THEIR_MODULE, f"{THEIRS}' expert parallelism"):
            return {}
        steps = {f"{THEIRS}, all_to_all": self.with_shared_batch("all_to_all")}
        if self.config.num_experts > dist.get_world_size():
            steps[f"{THEIRS}, all_reduce"] = self.with_shared_batch("all_reduce")
        else:  # its histogram of one bin counts the other ranks' rows too
            self.bench.skip(f"{THEIRS}, all_reduce", "with one expert on a rank, it multiplies the rows of all experts")
        if len(self.ids) % dist.get_world_size():
            self.bench.skip(f"{THEIRS}, own samples", "the batch must be a multiple of the ranks")
            return steps
        return steps | {f"{THEIRS}, own samples": self.with_own_samples()}

    def check_routing(self, name: str, step: Step) -> None:
        """Raises unless each expert gets its rows. The modelled clock might have skipped work that decides those."""
        with mock.patch.object(F, "grouped_mm", wraps=F.grouped_mm) as grouped_mm:
            step(SHALLOW, False)
        ends = torch.stack([call.kwargs["offs"] for call in grouped_mm.call_args_list]).cpu()
        rows = F.pad(ends, (1, 0)).diff().sum(0) / 2  # an expert has two matmuls
        if ((rows - (each := self.choices.numel() / self.config.num_experts)).abs() >= 1).any():
            raise AssertionError(f"bench: expected {each} rows for each expert of {name}, got {rows.tolist()}")

    def only_experts(self) -> Any:
        """Returns a context that leaves of each layer the router and the experts, with their transfers."""
        return mock.patch.object(type(self.layers[0]), "forward", lambda layer, x, *_, **__: layer.mlp(x))


def _one(bench: Bench, model: Model, grid: tp.Grid) -> None:
    job = _Job(bench, model, grid)
    steps = {OURS: job.ours("auto")}
    is_whole = job.layers[0].mlp.experts.down_proj.placements[0].is_shard(0)
    default, other = ("whole", "split") if is_whole else ("split", "whole")
    steps = job.rivals() | {f"{OURS}, {other}": job.ours(other)} | steps

    def report(title: str, times: Samples, **extra: Any) -> None:
        bench.report(title, str(model), list(steps), times | {f"{OURS}, {default}": times[OURS]}, **extra)

    for name, step in steps.items():
        job.check_routing(name, step)
    for checkpoints in (False, True):
        if not bench.modelled:
            bench.verify({name: lambda s=step, c=checkpoints: s(DEEP, c).full_tensor() for name, step in steps.items()})
        times = job.layer_times(steps, checkpoints)
        rate = model.tokens / (model.layers * statistics.median(times[OURS]))
        report("a layer of a step" + ", checkpointed" * checkpoints, times, tokens_per_second=rate)
    with job.only_experts():
        report("a layer's experts", job.layer_times(steps, checkpoints=False))


def mixture(bench: Bench) -> None:
    if dist.get_world_size() == 1:
        return bench.skip("the mixture", "it needs 2 or more ranks")
    given = replace(TINY.on(2, 64), experts=Experts(8, 2, 32)) if bench.model is TINY else bench.model
    if given and not given.experts:
        return bench.skip("the mixture", "the model of --config has no experts")
    if not bench.has("transformers", "the mixture"):
        return
    grid = tp.Grid()
    with contextlib.ExitStack() as stack:
        if bench.modelled:
            stack.enter_context(modelled.whole_models())
            stack.enter_context(modelled.with_host_time())
        for model in [given] if given else bench.shapes(CPU_MODELS, GPU_MODELS):
            _one(bench, model, grid)
            gc.collect()  # the models have reference cycles, and the next ones need their memory
