"""A whole step: cached schedules, a model's split ends, and gradients that are summed together."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import fusedtp as tp
from fusedtp._core import headers

from support import DEVICE, on_grids, on_ranks, raises_everywhere, randn, same, same_gradients, soak
from support.models import batch, compare_step, configuration, tiny, transformers, twins
from support.networks import Network, compare, converted

GRIDS = ("1d-2", "1d-2-even", "1d-3-whole", "2d-4", "3d-1x2x2")


@on_grids("1d-2")
def test_a_cached_schedule_is_for_one_whole_shape_and_skips_no_header(grid):
    dense = Network(lambda m, o, x: o.gather(m.mlp(m.norm(o.split(x)))), norm=nn.LayerNorm(8))
    model, counts, write = converted(dense, grid, {"norm": tp.plan.Norm()}), [], headers._write
    for tokens in (8, 7, 8, 7):  # rank 0 holds 4 each time
        with pytest.MonkeyPatch.context() as patch:
            counts.append([])
            patch.setattr(headers, "_write", lambda op, describe: counts[-1].append(op) or write(op, describe))
            compare(model, dense, (1, tokens, 8))
    layers = ["outer.split", "LayerNorm", "ColumnLinear", "RowLinear", "outer.gather"]
    assert counts == [["Network", "Network", *layers]] + [["Network", *layers]] * 3  # the first compares the copies
    with torch.no_grad():
        for tokens in range(1, 200):
            model(randn(tokens, 8))
    assert 0 < len(model.up._schedules) <= 64


@on_grids("1d-2-even")
def test_a_cached_schedule_hides_no_change(grid):
    layer, x = tp.ColumnLinear(6, 8, grid=grid), randn(2, 6, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        layer(x.bfloat16())
    raises_everywhere(TypeError, "dtype torch.float32, got torch.bfloat16", lambda: layer(x.bfloat16()))
    layer(x)
    raises_everywhere(TypeError, "dtype torch.float64, got torch.float32", lambda: layer.double()(x))
    layer.float()(x)
    layer.weight = tp.RowLinear(6, 8, grid=grid).weight
    raises_everywhere(ValueError, "tied to the wrong kind", lambda: layer(x))


def transfers(step):
    """The operators that move data apart from any matmul."""
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile as recording, torch.autograd.set_multithreading_enabled(False):
        step()
    names = [event.name for event in recording.events()]
    return names.count("fusedtp::all_reduce"), names.count("fusedtp::route")


@on_grids("1d-2", "1d-2-even")
def test_the_ends_stay_split_and_the_norms_share_one_sum(grid):
    (model, _), ids = twins(tiny("qwen3"), grid, gather_logits="dtensor"), batch()["input_ids"]
    model(ids).logits.to_local().sum().backward()  # which shows the parameters that are used
    # The embedding's scatter and its backward.
    assert transfers(lambda: model(ids).logits.to_local().sum().backward()) == (1, 2)
    model.model.register_forward_hook(lambda *_: None)
    assert transfers(lambda: model(ids).logits.to_local().sum().backward()) == (1, 4)


@on_grids(*GRIDS)
def test_hooks_and_direct_calls_get_whole_tensors(grid):
    model, dense = twins(tiny("llama"), grid)
    for name in ("model.embed_tokens", "model", "model.norm", "lm_head", "model.rotary_emb"):
        seen = []

        def look(module, args, kwargs, y):
            tensors = [t for t in (*args, getattr(y, "last_hidden_state", y)) if torch.is_tensor(t)]
            assert all(type(t) is torch.Tensor for t in tensors)
            seen.append(tensors[-1].detach() + 0)

        watchers = [model, dense] * (dist.get_rank() == 0)  # as for logging
        handles = [m.get_submodule(name).register_forward_hook(look, with_kwargs=True) for m in watchers]
        compare_step(model, dense, batch())
        for handle in handles:
            handle.remove()
        if watchers:
            same(*seen, 1e-10)
    ids = batch()["input_ids"]
    for call in (lambda m: m.model.embed_tokens(ids), lambda m: m.model(ids).last_hidden_state):
        assert type(call(model)) is torch.Tensor
        same(call(model), call(dense))


@on_grids("1d-2")
def test_wrappers_at_the_ends_get_whole_tensors(grid):
    model, dense = twins(tiny("llama"), grid)
    model.model.norm = checkpoint_wrapper(model.model.norm, CheckpointImpl.REENTRANT)
    dense.model.norm = checkpoint_wrapper(dense.model.norm, CheckpointImpl.REENTRANT)
    seen = []
    for each in (model, dense):
        each.model.layers[0] = checkpoint_wrapper(each.model.layers[0])
        if dist.get_rank() == 0:
            each.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].norm()))
    compare_step(model, dense, batch() | {"use_cache": False})
    assert dist.get_rank() or seen[0] == seen[1]


@on_grids("1d-2")
@pytest.mark.parametrize("kind", ["reentrant", "selective"])
def test_gradient_hooks_run_once_under_recomputation(grid, kind):
    dense, options = tiny("llama"), {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default])
    dense.gradient_checkpointing_enable(options)
    model, dense = twins(dense, grid)
    for each in (model, dense):
        each.model.layers[1].input_layernorm.weight.register_post_accumulate_grad_hook(
            lambda p: [p.grad.div_(2), None][1]
        )
    for size in ((4, 6), (4, 6), (3, 5), (4, 6)):
        compare_step(model, dense, batch(*size) | {"use_cache": False})


@on_grids(*[soak(name) if name == "3d-1x2x2" else name for name in GRIDS])
def test_other_ways_in_and_out(grid):
    model, dense = twins(tiny("llama"), grid)
    for size in ((4, 6), (3, 5)):
        inputs = batch(*size, padded=True)
        compare_step(model, dense, inputs)
        del inputs["labels"]
        for kept in (2, torch.tensor([0, 3], device=DEVICE), 100):
            outputs = [m(**inputs, logits_to_keep=kept).logits for m in (model, dense)]
            same(*outputs, 1e-10)
            sum(y.sin().sum() for y in outputs).backward()
        embeddings = [e.clone().requires_grad_() for e in [randn(*size, 24)] * 2]
        sum(m(inputs_embeds=e).logits.sin().sum() for m, e in zip((model, dense), embeddings)).backward()
        same(embeddings[0].grad, embeddings[1].grad, 1e-9)
        same_gradients(model, dense, 1e-9)
    kind = transformers.AutoModelForSequenceClassification
    model, dense = twins(kind.from_config(configuration("llama"), dtype=torch.float64).to(DEVICE), grid)
    compare_step(model, dense, batch(padded=True) | {"labels": torch.tensor([0, 1, 1, 0], device=DEVICE)})


@on_grids("1d-2")
def test_a_subclass_that_keeps_the_hidden_state_gets_a_plain_one(grid):
    class Keeping(transformers.LlamaForCausalLM):
        def forward(self, ids):
            self.kept = self.model(ids).last_hidden_state
            return self.lm_head(self.kept)

    model = tp.parallelize(Keeping(configuration("llama")).to(DEVICE), grid)
    model(batch()["input_ids"])
    assert type(model.kept) is torch.Tensor


@on_ranks(4)
@pytest.mark.parametrize("units", ["blocks", soak("linears"), "linears and norms", "root"])
@pytest.mark.parametrize("recompute", [False, True])
def test_fully_shard_gets_every_gradient(group, units, recompute):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    dense = tiny("qwen3", heads=4, vocab_size=40, intermediate_size=24)
    if recompute:
        dense.gradient_checkpointing_enable({"use_reentrant": units == "blocks"})
    model, dense = twins(dense, tp.Grid(mesh=mesh["tp"]))
    kinds = (tp.ColumnLinear, tp.RowLinear, *[tp.RMSNorm, nn.RMSNorm] * ("norms" in units))
    inside = [m for m in model.model.layers.modules() if isinstance(m, kinds)]
    for module in {"blocks": model.model.layers, "root": []}.get(units, inside):
        fully_shard(module, mesh=mesh["dp"], reshard_after_forward=recompute)
    fully_shard(model, mesh=mesh["dp"])
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, dense)]
    for _ in range(2):
        for last in (False, True):  # two batches accumulate, and the second finds the parameters gathered
            model.set_reshard_after_backward(last)
            ids = batch(4, 6)["input_ids"]
            model(ids.chunk(2)[mesh["dp"].get_local_rank()], use_cache=False).logits.square().mean().backward()
            dense(ids, use_cache=False).logits.square().mean().backward()
        same_gradients(model, dense, 1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@on_grids("1d-2")
def test_a_parallelized_model_compiles(grid):
    torch._dynamo.reset()
    model, dense = twins(tiny("qwen3"), grid)
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    compare_step(model, dense, batch() | {"use_cache": False})
    model, dense = twins(tiny("llama", num_hidden_layers=1), grid)
    compare_step(torch.compile(model, backend="eager"), torch.compile(dense, backend="eager"), batch())
