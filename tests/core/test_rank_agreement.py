"""What the ranks must have in common is made equal, or a difference is refused on all of them, with no false alarm."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fusedtp as tp
from fusedtp._core import comparisons, fingerprints
from fusedtp.plan import Block, Column, Gather, Row, Split

from support import (
    DEVICE,
    emulator,
    from_all,
    on_grids,
    on_ranks,
    raises_everywhere,
    randn,
    same,
    same_gradients,
    whole,
)
from support.models import batch, compare_step, configuration, images, tiny, transformers, twins
from support.networks import Network, compare, converted


def refused_before_a_step(message, model, loss):
    """GPUs find a difference some calls later, but before the optimizer has changed anything."""
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    before = [whole(p).detach().clone() for p in model.parameters()]
    raises_everywhere(ValueError, message, lambda: [loss().backward(), optimizer.step()])
    assert all(whole(p).equal(old) for p, old in zip(model.parameters(), before, strict=True))
    optimizer.zero_grad()


def equal_everywhere(*values):
    return len(set(from_all(str([v.tolist() if torch.is_tensor(v) else v for v in values])))) == 1


def seed_all(seed):
    transformers.set_seed(seed)


# Fingerprints


def alike(a, b, tolerance=comparisons.TOLERANCE):
    return fingerprints.match(*fingerprints.of([a, b], a.device, False).cpu(), a.dtype, tolerance)


@pytest.mark.parametrize("seed", range(5))
def test_fingerprints_tell_a_change_from_rounding(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(20):
        shape = [draw.randint(2, 40) for _ in range(draw.randint(1, 3))]
        ids = torch.randint(50_000, shape).to(DEVICE)
        changed = ids.flatten().index_add(0, ids.new_tensor([draw.randrange(ids.numel())]), ids.new_ones(1))
        assert alike(ids, ids.clone()) and not alike(ids, changed.view(shape))
        assert not alike(ids, ids.roll(1, 0)) and not alike(ids, ids.roll(1, -1))
        for dtype, tolerance in ((torch.float32, comparisons.TOLERANCE), (torch.bfloat16, comparisons.HALF_TOLERANCE)):
            x = randn(*shape, dtype=dtype) * 10.0 ** draw.randint(-20, 20)
            assert alike(x, x * (1 + torch.finfo(dtype).eps * torch.randn_like(x).sign()), tolerance)
            assert not alike(x, -x, tolerance) and not alike(x, 1.2 * x, tolerance)
    x = randn(3, 4)
    assert alike(x, x * torch.nan) and alike(x * torch.inf, x) and not alike(x * 0, x)


# Inputs


@on_grids("1d-2", "1d-2-even", "2d-4")
@pytest.mark.parametrize("name", ["input_ids", "labels", "pixel_values"])
def test_different_batches_are_refused(grid, name, tmp_path):
    is_image = name == "pixel_values"
    model, inputs = twins(tiny("vit" if is_image else "llama"), grid)[0], images(4) if is_image else batch()
    apart = inputs | {name: inputs[name].roll(dist.get_rank(), 0)}
    for _ in range(4):
        refused_before_a_step(f"expected the same batch.*{name} differs", model, lambda: model(**apart).loss)
    with torch.no_grad():
        raises_everywhere(ValueError, f"{name} differs", lambda: model(**apart))
    folder = from_all(tmp_path)[0] / "saved"
    for save in (lambda: tp.save(folder, model), lambda: model.save_pretrained(folder)):
        raises_everywhere(ValueError, f"{name} differs", lambda: [model(**apart), save()])
    assert not folder.exists()
    model(**inputs).loss.backward()


@on_grids("1d-2", "1d-2-even")
def test_a_plan_a_layer_or_a_split_refuses_them_too(grid):
    dense = Network(lambda m, o, x: m.last(m.mlp(m.first(x))), first=nn.Identity(), last=nn.Identity())
    model, x = converted(dense, grid, {"first": Split(), "last": Gather()}), randn(4, 6, 8)
    table, ids = tp.VocabEmbedding(9, 4, grid=grid), torch.full((2, 2), dist.get_rank(), device=DEVICE)
    with torch.no_grad():
        model(x * (1 + 1e-9 * dist.get_rank()))  # rounding is no difference
        raises_everywhere(ValueError, "expected the same batch", lambda: model(x.roll(dist.get_rank(), 0)))
        raises_everywhere(ValueError, "expected the same batch", lambda: table(ids))
        raises_everywhere(ValueError, "expected the same batch", lambda: grid.outer.split(x + dist.get_rank()))
        raises_everywhere(ValueError, "target differs", lambda: tp.CrossEntropyLoss(grid=grid)(x[:2, :2], ids))


@on_grids("1d-2")
def test_a_loader_that_shuffles_differently_from_its_second_epoch(grid):
    model, steps = twins(tiny("llama"), grid)[0], []
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(batch(24)["input_ids"].cpu(), 4, True)

    def train():
        for _ in range(2):
            for ids in loader:
                model(ids.to(DEVICE), labels=ids.to(DEVICE)).loss.backward()
                optimizer.step()
                steps.append(ids)
            if dist.get_rank() == 0:
                torch.rand(())

    model.generate(batch(1, 2)["input_ids"], max_new_tokens=4)
    raises_everywhere(ValueError, "input_ids differs between rank 0 and rank 1", train)
    assert len(steps) == 6


@on_grids("1d-2", "1d-3", "2d-4")
@pytest.mark.parametrize("seed", range(3))
def test_random_runs_stop_at_the_step_where_the_ranks_part(grid, seed):
    """The ranks have different seeds and the model has dropout, and neither is a difference."""
    draw, rank = random.Random(seed), dist.get_rank()
    model = twins(tiny("gpt2", resid_pdrop=0.1, embd_pdrop=0.1), grid)[0]
    batches = [batch(draw.randint(1, 4), draw.randint(3, 7)) for _ in range(draw.randint(2, 12))]
    culprit, kind = draw.randrange(dist.get_world_size()), ["input_ids", "gradient of its", "ln_f.bias"][seed]
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.01), []

    def train():
        for inputs in batches:
            seed_all(1000 * rank + len(steps))
            parts = inputs is batches[-1] and rank == culprit
            if parts and kind == "input_ids":
                inputs = inputs | {kind: inputs[kind].index_fill(1, inputs[kind].new_ones(1), 0)}
            if parts and kind == "ln_f.bias":
                model.transformer.ln_f.bias.detach().to_local().add_(0.1)
            (model(**inputs).loss * (1 + (parts and kind == "gradient of its"))).backward()
            optimizer.step()
            steps.append(optimizer.zero_grad())

    raises_everywhere(ValueError, f"{kind}.* differs", train)
    assert len(steps) == len(batches) - 1


@on_grids("1d-2")
def test_two_models_in_another_order_on_each_rank(grid):
    first, ids = twins(tiny("llama"), grid)[0], batch()["input_ids"]
    for second in (twins(tiny("llama"), grid)[0], copy.deepcopy(first)):
        if dist.get_rank() == 0:
            copy.deepcopy(first)  # which must not put the ranks' counts apart
        for _ in range(2):
            raises_everywhere(ValueError, "which model is called", lambda: (first, second)[dist.get_rank()](ids))
            first(ids), second(ids)


# Gradients and copies


@on_grids("1d-2", "1d-2-whole", "2d-4")
def test_a_head_with_another_seed_on_each_rank(grid):
    (model, dense), ids = twins(tiny("llama"), grid), batch()["input_ids"]
    torch.manual_seed(dist.get_rank())
    head = nn.Linear(24, 1, dtype=torch.float64, device=DEVICE)

    def loss(each):
        return head(each.model(ids).last_hidden_state).square().mean()

    refused_before_a_step("gradient of its last_hidden_state differs", model, lambda: loss(model))
    model.value = head
    refused_before_a_step("value.weight differs", model, lambda: loss(model))
    tp.parallelize(head, grid, plan={})
    torch.autograd.backward([loss(model), loss(dense)])
    same_gradients(model.model, dense.model, 1e-9)


@on_grids("1d-2")
def test_a_loss_of_ones_own_that_differs_between_ranks(grid):
    inputs, rank = batch(), dist.get_rank()
    ids, weights = inputs["input_ids"], randn(4, 5).roll(rank, 0)
    model = twins(tiny("llama"), grid)[0]
    labels = ids.roll(rank, 0).flatten()
    cross_entropy = nn.functional.cross_entropy
    refused_before_a_step("its logits", model, lambda: cross_entropy(model(ids).logits.flatten(0, 1), labels))
    refused_before_a_step("same gradient", model, lambda: (tp.token_log_probs(model, ids).log_probs * weights).sum())
    model = twins(tiny("llama"), grid, gather_logits="dtensor")[0]
    refused_before_a_step("beside DTensor", model, lambda: cross_entropy(model(ids).logits.flatten(0, 1), labels))
    refused_before_a_step("same gradient", model, lambda: (model(ids).logits.sum(-1)[:, 1:] * weights).sum())
    layer, x = tp.LayerNorm(8, dtype=torch.float64, grid=grid), grid.outer.split(randn(2, 4, 8))
    refused_before_a_step("same gradient", layer, lambda: (grid.outer.gather(layer(x)).sum(1, True) * x).sum())


@on_grids("1d-2")
def test_buffers_come_from_rank_0_and_must_stay_equal(grid):
    dense = tiny("llama")
    model = copy.deepcopy(dense)
    model.model.rotary_emb.inv_freq.mul_(1 + dist.get_rank())
    model = twins(model, grid)[0]
    compare_step(model, twins(dense, grid)[1], batch())
    model.model.rotary_emb.inv_freq.mul_(1 + dist.get_rank())
    for _ in range(2):
        refused_before_a_step("inv_freq differs", model, lambda: model(**batch()).loss)


class LastBits(torch.autograd.Function):
    """A kernel whose results differ in their last bits on rank 1, as with atomics."""

    @staticmethod
    def forward(ctx, x):
        noise = torch.arange(x.numel(), device=x.device).view(x.shape) % 3 - 1
        return x * (1 + dist.get_rank() % 2 * torch.finfo(x.dtype).eps * noise).to(x.dtype)

    backward = forward


@on_grids("1d-2", "1d-2-whole")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_last_bits_that_differ_raise_no_alarm_and_leave_copies_equal(grid, dtype):
    dense = tiny("vit").to(dtype)
    dense.classifier = nn.Sequential(dense.classifier)  # which runs whole, as the patches' projection does
    model, inputs = tp.parallelize(dense, grid), images(4)
    projection, optimizer = model.vit.embeddings.patch_embeddings.projection, torch.optim.Adam(model.parameters(), 1e-2)
    for module in (projection, model.classifier):
        module.forward = lambda x, stock=module.forward: LastBits.apply(stock(x))
    for _ in range(comparisons.LAG):
        logits = model(LastBits.apply(inputs["pixel_values"].to(dtype))).logits
        nn.functional.cross_entropy(LastBits.apply(logits.float()), inputs["labels"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert equal_everywhere(*[p.to_local() for module in (projection, model.classifier) for p in module.parameters()])


@on_grids("1d-2")
def test_last_bits_are_never_taken_for_shards(grid):
    def function(m, o, x):
        return LastBits.apply(m.head(o.gather(m.mlp(o.split(x)))))

    dense = Network(function, head=nn.Linear(8, 8)).bfloat16().requires_grad_(False)
    dense.head.requires_grad_()
    model, x = converted(dense, grid), randn(2, 6, 8).bfloat16()
    raises_everywhere(RuntimeError, "differ in their last bits.*Copied", lambda: model(x))


# Random numbers


@on_grids("1d-2", "1d-2-whole", "2d-4")
def test_noise_on_whole_tensors_is_that_of_rank_0(grid):
    config = configuration("llama", classifier_dropout=0.3)
    dense = transformers.AutoModelForTokenClassification.from_config(config, dtype=torch.float64).to(DEVICE)
    (model, dense), ids, found = twins(dense.train(), grid), batch()["input_ids"], []
    for each, seed in ((model, dist.get_rank()), (dense, 0)):
        seed_all(seed)
        each(ids, labels=ids % 2).loss.backward()
        found.append((random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=DEVICE).item()))
    same_gradients(model, dense, 1e-6)  # Transformers takes its loss in float32
    assert found[0] == found[1]


@on_grids("1d-2", "2d-4")
@pytest.mark.parametrize("seeds", ["equal", "different"])
@pytest.mark.parametrize("by_plan", [False, True])
def test_stock_dropouts_in_a_model_of_ones_own(grid, seeds, by_plan):
    def function(m, o, x):
        x = m.on_whole(x)
        x = m.first(x) if by_plan else o.split(x)
        x = checkpoint(m.on_shards, x * m.gain, use_reentrant=False)
        return m.last(x) if by_plan else o.gather(x)

    extras = {"first": nn.Identity(), "last": nn.Identity(), "on_whole": nn.Dropout(), "on_shards": nn.Dropout()}
    model = converted(Network(function, **extras), grid, {"first": Split(), "last": Gather()} if by_plan else {})
    x = (randn(2, 256, 8).abs() + 1).requires_grad_()  # so many that chance stays 7 sigma inside the bounds
    torch.manual_seed(dist.get_rank() * (seeds == "different"))
    y = model(x)
    y.sum().backward()
    assert (x.grad != 0).equal(y != 0) and 0.2 < (y != 0).double().mean() < 0.3
    model.on_whole.eval()
    kept = model(x) != 0
    halves = [*kept.chunk(2, 1)] if grid.scheme == "1d" else [*kept.chunk(2, 0), *kept.chunk(2, 2)]
    assert all(0.4 < (a == b).double().mean() < 0.6 for a, b in zip(halves[::2], halves[1::2]))


@on_grids("1d-2", "1d-2-whole")
def test_one_stock_dropout_on_shards_and_on_whole_tensors(grid):
    def function(m, o, x):
        y = m.down(checkpoint(m.drop, m.up(o.split(x)), use_reentrant=False))
        return m.drop(o.gather(y))

    model, x = converted(Network(function, drop=nn.Dropout()), grid), randn(2, 6, 8, grad=True)
    for _ in range(3):
        y = model(x)
        y.sum().backward()
        assert equal_everywhere(y)
        same(
            (x.grad * x).sum() + (model.up.bias.grad * model.up.bias).sum().full_tensor(),
            (y - 2 * (y != 0) * whole(model.down.bias)).sum(),
            1e-9,
        )
        x.grad = None
        model.zero_grad()


@on_grids("2d-4")
def test_uneven_copies_and_many_inputs_raise_no_alarm(grid):
    dense = Network(lambda m, o, x: o.gather(m.down(m.up(o.split(x)))), up=nn.Linear(8, 7), down=nn.Linear(7, 8))
    dense.up.register_buffer("table", randn(4))
    compare(converted(dense, grid), dense)
    (model, dense), extras = twins(tiny("llama"), grid), {f"unused_{n}": randn(2, 3) for n in range(20)}
    compare_step(model, dense, batch() | extras)


@on_grids("1d-2-whole")
def test_noise_after_a_blocks_row_linear_is_equal(grid):
    block = Network(lambda m, o, x: nn.functional.dropout(m.mlp(x)))
    plan = {"block": Block(["up"]), "block.up": Column(), "block.down": Row()}
    assert equal_everywhere(converted(Network(lambda m, o, x: m.block(x), block=block), grid, plan)(randn(2, 6, 8)))


@on_grids("1d-2")
def test_generation_stops_on_all_ranks_at_one_token(grid):
    (model, _), ids = twins(tiny("llama").eval(), grid), batch(2, 3)["input_ids"]
    clock = iter(range(100))
    with pytest.MonkeyPatch.context() as patch:  # rank 1's clock passes the limit at the third token
        stopped = type("Clock", (), {"time": staticmethod(lambda: next(clock) * dist.get_rank())})
        patch.setattr(transformers.generation.stopping_criteria, "time", stopped)
        assert model.generate(ids, max_new_tokens=20, max_time=2.5).shape == (2, 6)
    stops = [lambda ids, scores, **_: ids.new_full((2,), ids.shape[1] == 5).bool()] * dist.get_rank()
    assert model.generate(ids, max_new_tokens=20, stopping_criteria=stops).shape == (2, 5)
    raises_everywhere(ValueError, "same batch", lambda: model.generate(ids.roll(dist.get_rank(), 0), max_new_tokens=2))


# Plans of one's own


@on_grids("1d-2", "2d-4")
def test_a_plan_that_never_splits_its_activations(grid):
    dense = Network(lambda m, o, x: x + m.mlp(x))
    raises_everywhere(ValueError, "up: .* same whole tensor .* a Split", lambda: converted(dense, grid)(randn(2, 6, 8)))
    repeated = randn(1, 3, 8).repeat(2, 2, 1)  # whose shards are equal in 1D
    model = converted(dense, grid)
    same(grid.outer.gather(model(grid.outer.split(repeated))), dense(repeated))


@on_grids("1d-2")
def test_a_stock_batch_norm_on_shards(grid):
    def function(m, o, x):
        x = m.on_whole(x.flatten(0, 1)).view_as(x)
        return m.last(m.mlp(m.on_shards(m.first(x).transpose(1, 2)).transpose(1, 2)))

    norms = {"on_whole": nn.BatchNorm1d(8), "on_shards": nn.BatchNorm1d(8)}
    dense = Network(function, first=nn.Identity(), last=nn.Identity(), **norms)
    model = converted(dense, grid, {"first": Split(), "last": Gather()})
    raises_everywhere(ValueError, "on_shards: expected a whole input", lambda: model(randn(2, 6, 8)))
    for each in (model, dense):
        each.on_shards.eval()
    compare(model, dense)
    model.extra = nn.Linear(2, 2)
    raises_everywhere(ValueError, r"new plain extra.weight.*plan=\{\}", lambda: model(randn(2, 6, 8)))


# The loss


@on_grids("1d-2")
def test_split_logits_follow_the_models_loss_type(grid):
    dense, inputs = tiny("llama"), batch()
    split, fused = twins(dense, grid, gather_logits="dtensor")[0], twins(dense, grid, fused_loss=True)[0]
    for each in (dense, split, fused):
        each.loss_type = "ForMaskedLM"
    for each in (split, fused):
        raises_everywhere(ValueError, "loss_type to stay", lambda: each(**inputs))
    model, dense = twins(dense, grid, gather_logits="dtensor")
    torch.autograd.backward([model(**inputs).loss, dense(**inputs).loss])
    same_gradients(model, dense, 1e-6)
    stock = transformers.loss.loss_utils.ForCausalLMLoss
    dense.loss_function = lambda logits, labels, **more: stock(logits, labels, **more) * (1 + (labels == 36).any())
    same(
        *[
            each(**inputs | {"labels": inputs["labels"].clamp(36)}).loss
            for each in twins(dense, grid, gather_logits="dtensor")
        ],
        1e-6,
    )
    raises_everywhere(ValueError, "expected fused_loss=False", lambda: twins(dense, grid, fused_loss=True))


# With the rest of torch


@on_ranks(4)
@pytest.mark.cpu
def test_a_pipeline_that_infers_its_shapes(group):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("pp", "tp"))
    grid, index = tp.Grid(mesh=mesh["tp"]), mesh["pp"].get_local_rank()
    ends = {"first": nn.Identity(), "last": nn.Identity()}
    stages = [Network(lambda m, o, x: m.last(m.mlp(m.first(x))), **copy.deepcopy(ends)) for _ in range(2)]
    model, x, target = (
        converted(stages[index], grid, {"first": Split(), "last": Gather()}),
        randn(4, 6, 8),
        randn(4, 6, 8),
    )
    stage = PipelineStage(model, index, 2, grid.device, group=mesh["pp"].get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    empty, strided = torch.empty, torch.empty_strided
    with pytest.MonkeyPatch.context() as patch:  # memory that is not initialised differs between ranks
        patch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k).fill_(dist.get_rank()))
        patch.setattr(torch, "empty_strided", lambda *a, **k: strided(*a, **k).fill_(dist.get_rank()))
        schedule.step(target=target) if index else schedule.step(x)
    nn.functional.mse_loss(stages[1](stages[0](x)), target).backward()
    same_gradients(model, stages[index])


@on_grids("1d-2")
def test_a_full_graph_on_the_default_grid_names_even(grid):
    torch._dynamo.reset()
    for model, x in (
        (twins(tiny("llama"), grid)[0], batch()["input_ids"]),
        (tp.LayerNorm(8, grid=grid), randn(2, 3, 8)),
    ):
        with pytest.raises(Exception, match="even=True"):
            torch.compile(model, fullgraph=True, backend="eager")(x)


@on_grids("1d-2")
@emulator.only
def test_the_host_waits_only_at_the_lag_and_for_a_step(grid):
    model, inputs, waits = twins(tiny("llama"), grid, fused_loss=True)[0], batch(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def count(call):
        with emulator.counting() as counts:
            call()
        return counts.host_syncs

    def backward():
        model(**inputs).loss.backward()

    backward(), optimizer.step()
    # A pass compares its inputs and the gradients of its two outputs, and the first after a step also the parameters.
    waits = [count(backward) for _ in range(6)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparisons.Comparisons, "possible", lambda self: False)
        unchecked = count(backward)
    assert comparisons.LAG == 8 and [each - unchecked for each in waits] == [0, 0, 2, 3, 3, 3]
    assert count(optimizer.step) == comparisons.LAG and count(optimizer.step) == 0
