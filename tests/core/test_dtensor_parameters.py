"""Code that was written for dense parameters gives the dense result on our DTensors, or an error."""

import copy
import io
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import fusedtp as tp
from fusedtp._core import dtensors, state_dicts

from support import DEVICE, from_all, on_grids, on_ranks, raises_everywhere, randn, same, same_gradients, soak, whole
from support.models import batch, compare_step, tiny, twins

SHARDED = [(4, "1d"), soak(8, "2d")]
IN_PLACE = "modified (by an )?inplace"  # torch has one message for a saved tensor, and one for a saved view


def sharded_twins(dense, scheme):
    mesh = init_device_mesh(DEVICE, (2, dist.get_world_size() // 2), mesh_dim_names=("dp", "tp"))
    model, dense = twins(dense, tp.Grid(scheme, mesh=mesh["tp"]))
    for module in (*[m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")], model):
        fully_shard(module, mesh=mesh["dp"])
    return model, dense


def even_llama():
    return tiny("llama", heads=4, vocab_size=40, intermediate_size=24, num_hidden_layers=1)


def with_lora(dense):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(dense, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))


def backward(*models):
    ids = batch()["input_ids"]
    for model in models:
        model(ids).logits.square().mean().backward()


def same_parameters(model, dense, tolerance=1e-11):
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        same(ours.detach(), theirs.detach(), tolerance)


def check_grad_scaler(model, dense, fused):
    for each in (model, dense):
        torch.manual_seed(1)
        trained = [p for p in each.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, 0.1, eps=1e-4, fused=fused)
        scaler = torch.amp.GradScaler(DEVICE, 64.0)
        for overflows in (True, False):
            optimizer.zero_grad()
            scaler.scale(each(batch()["input_ids"]).logits.square().mean()).backward()
            if overflows and (each is dense or dist.get_rank() == 1):
                (trained[1].grad if each is dense else trained[1].grad.to_local())[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            assert from_all(scaler.get_scale()) == [32.0] * dist.get_world_size()
    same_parameters(model, dense, 1e-3)


@on_grids("1d-2", "2d-4")
@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_a_step_of_lora_when_one_shard_overflows(grid, fused):
    check_grad_scaler(*twins(with_lora(even_llama().float()), grid), fused)


@pytest.mark.parametrize(("group", "scheme"), SHARDED)
@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_that_step_under_fully_shard(group, scheme, fused):
    check_grad_scaler(*sharded_twins(with_lora(even_llama().float()), scheme), fused)


def remade(model, how):
    """Each of these gives a model new DTensors."""
    if how == "assign":
        model.load_state_dict({key: value.clone() for key, value in model.state_dict().items()}, assign=True)
    return copy.deepcopy(model) if how == "deepcopy" else model.float().double() if how == "to" else model


@on_grids("1d-2", "2d-4", "3d-1x2x2")
def test_a_step_between_forward_and_backward_raises_unless_the_gradient_is_right(grid):
    model, dense = twins(tiny("gpt2", heads=4, num_hidden_layers=1, tie_word_embeddings=False), grid)
    ids, refused = batch()["input_ids"], {model: set(), dense: set()}
    for index, (name, _) in enumerate(dense.named_parameters()):
        for each in (model, dense):
            loss, p, first = each(ids).logits.square().mean(), each.get_parameter(name), each.transformer.wte.weight
            (expected,) = torch.autograd.grad(loss, first, retain_graph=True)
            p.grad = torch.ones_like(p)
            options = [{"foreach": False}, {"foreach": True}, {"fused": True}][index % 3 if each is model else 0]
            torch.optim.Adam([p], **options).step()
            try:
                same(torch.autograd.grad(loss, first)[0], whole(expected))
            except RuntimeError as error:
                assert re.search(IN_PLACE, str(error))
                refused[each].add(name)
    assert {"lm_head.weight", "transformer.h.0.mlp.c_fc.weight", "transformer.ln_f.weight"} <= refused[model]
    assert refused[model] <= refused[dense]


@on_grids("1d-2")
@pytest.mark.parametrize("how", ["as it is", "to", "deepcopy", "assign"])
def test_that_step_raises_for_the_fused_head_and_for_a_norm_with_its_own_code(grid, how):
    options = {"grid": grid, "dtype": torch.float64}
    head, x = remade(tp.VocabClassifier(8, 11, **options), how), grid.outer.split(randn(2, 4, 8, grad=True))
    each_token = tp.LinearCrossEntropyLoss(grid=grid, reduction="none")(x, head, batch(2, 4)["labels"] % 11)
    model = remade(tp.parallelize(tiny("llama"), grid), how)
    for loss, p in ((each_token.sum(), head.weight), (model(**batch()).loss, model.model.norm.weight)):
        with torch.no_grad():
            p.mul_(2)
        with pytest.raises(RuntimeError, match=IN_PLACE):
            loss.backward()


@on_grids("1d-2", "2d-4")
def test_a_weight_may_change_if_its_input_needs_no_gradient(grid):
    dense, x = nn.Linear(8, 6).to(DEVICE, torch.float64), randn(2, 4, 8)
    layer = tp.ColumnLinear.from_dense(dense, grid=grid)
    for each, y in ((layer, grid.inner.gather(layer(grid.outer.split(x)))), (dense, dense(x))):
        with torch.no_grad():
            each.weight.mul_(2)
        y.square().sum().backward()
    same_gradients(layer, dense)


def add_in_place(loss, parameters):
    for p in parameters:
        loss += 0.01 * p.norm()
    return loss


DISTANCES = nn.MSELoss(), nn.MSELoss(reduction="sum"), nn.L1Loss(), nn.SmoothL1Loss(beta=0.5), nn.HuberLoss(delta=2)
PENALTIES = (
    lambda loss, parameters: loss + 0.01 * sum(p.square().sum() for p in parameters),
    lambda loss, parameters: torch.stack([p.abs().sum() for p in parameters]).mean() - loss,
    add_in_place,
    lambda loss, parameters: loss + parameters[0].max() + parameters[-1].dot(parameters[-1]),
    lambda loss, parameters: sum([each(parameters[0], 9 * parameters[0].detach()) for each in DISTANCES], loss),
)


def check_penalties(model, dense):
    ids = batch()["input_ids"]
    for penalized in PENALTIES:
        losses = [penalized(each(ids).logits.square().mean(), list(each.parameters())) for each in (model, dense)]
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-9)
        torch.autograd.backward(losses)
        same_gradients(model, dense, 1e-9)


@on_grids("1d-2", "2d-4")
def test_a_penalty_on_the_parameters_joins_the_loss(grid):
    model, dense = twins(tiny("llama", num_hidden_layers=1), grid)
    check_penalties(model, dense)
    for each in (model, dense):
        each.lm_head.weight.square().sum().backward()
    same_gradients(model, dense, 1e-9)


@on_grids("1d-2", "2d-4")
def test_a_deep_copy_has_no_gradients(grid):
    model, dense = twins(tiny("gpt2", num_hidden_layers=1), grid)
    backward(model, dense)
    model.transformer.wpe.requires_grad_(False), dense.transformer.wpe.requires_grad_(False)
    assert all(p.grad is None for p in copy.deepcopy(model.transformer.h[0].ln_1).parameters())
    copies = copy.deepcopy(model), copy.deepcopy(dense)
    assert copies[0].lm_head.weight is copies[0].transformer.wte.weight
    compare_step(*copies, batch())
    copies[0].float()
    same_parameters(model, dense)
    same_gradients(model, dense, 1e-9)


@on_grids("1d-2", "2d-4")
@pytest.mark.parametrize("how", ["as it is", "to", "deepcopy"])
def test_an_assignment_to_data_is_refused_and_loses_nothing(grid, how):
    model, dense = twins(tiny("llama", num_hidden_layers=1).float().double(), grid)
    model, inputs = remade(model, how), batch()
    others = (lambda p: p.data * 2), (lambda p: p.data.float()), (lambda p: whole(p.data) * 2), (lambda p: p.data[:2])
    for p in (model.model.norm.weight, model.lm_head.weight):
        for other, use in zip(others, [lambda: model(**inputs), model.state_dict, model.double] * 2, strict=False):
            p.data = other(p)
            raises_everywhere(ValueError, r"got 1 assigned with `p.data = other`.*copy_", use)
    for p in (*model.parameters(), *dense.parameters()):
        p.data *= 0.5  # this assigns too
        p.data = p.data.to(torch.float64)
    compare_step(model, dense, inputs)


@on_grids("2d-4")
def test_making_a_parameter_and_its_gradient_asks_for_no_placement(grid):
    """DTensor would search all placements for each new shape, and no other test has this one."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    with mock.patch.object(propagator, "_propagate_tensor_meta_non_cached", side_effect=AssertionError):
        layer = tp.ColumnLinear(14, 58, device=DEVICE, grid=grid)
        layer(grid.outer.split(randn(4, 6, 14, dtype=torch.float32))).sum().backward()
        view = layer.weight.detach()
    assert view.placements == layer.weight.grad.placements == layer.weight.placements and not view.requires_grad
    before = layer.weight._version
    view.zero_()
    assert layer.weight._version > before and not whole(layer.weight).any()


@on_grids("1d-2")
def test_a_steady_pass_does_not_look_at_each_parameter(grid):
    model, checked = tp.parallelize(tiny("llama"), grid), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dtensors, "check", lambda op, parameters: checked.append(step))
        for step in range(4):
            if step == 3:
                model.lm_head.weight.data = model.lm_head.weight.data.clone()
            model(torch.ones(2, 4, dtype=torch.int64, device=DEVICE))
    assert checked == [0, 3]


def write_through_views(table, matrix):
    table.data[-2:] = table.data[:-2].mean(0)
    table.grad[:30].zero_()
    table.data[3] += 1
    table.data[4:25, 5:15].mul_(2)
    matrix.data[:, 1::3] = 0
    matrix.data.t()[2:7][1].fill_(3)
    matrix.data.diagonal().add_(1)
    table.data.chunk(3)[1].neg_()
    rows = table.data[10:28]
    table.data.add_(1)  # the older view must not undo this
    assert rows.mul_(3) is rows
    torch._foreach_mul_([table.grad[31:], table.grad[30], matrix.grad], 2.0)
    with torch.no_grad():
        table[1] = table[33]
    return rows


def check_views(model, dense):
    backward(model, dense)
    rows = [write_through_views(m.lm_head.weight, m.model.layers[0].mlp.down_proj.weight) for m in (model, dense)]
    same(*rows)
    same(copy.deepcopy(rows[0]), rows[1])
    same_parameters(model, dense)
    same_gradients(model, dense, 1e-9)


@pytest.mark.smoke
@on_grids("1d-2", "1d-3", "2d-4")
def test_a_write_through_a_slice_reaches_the_shards(grid):
    model, dense = twins(tiny("llama", num_hidden_layers=1), grid)
    check_views(model, dense)
    with torch.inference_mode():
        tables = [each.lm_head.weight.clone() for each in (model, dense)]
        same(*[table[3:30].float().add_(1).add_(1) for table in tables], 1e-6)
        same(*tables)
    with pytest.raises(TypeError, match="keep its shape"):
        model.lm_head.weight.data[:24].t_()
    for each in (model, dense):
        each.lm_head.weight[3:30].square().sum().backward()
    same_gradients(model, dense, 1e-9)


def check_items(model, dense):
    backward(model, dense)
    grad, expected = model.lm_head.weight.grad, dense.lm_head.weight.grad
    for reduced in (grad.norm(), grad.abs().max(), grad.sum()):
        for read in (DTensor.item, float, bool) if dist.get_rank() == 0 else ():  # alone, as when it logs
            with pytest.raises(ValueError, match=r"only its own shard's part. Call .full_tensor\(\)"):
                read(reduced)
    assert grad.norm().full_tensor().item() == pytest.approx(expected.norm().item())
    for order in (2, 1, torch.inf):
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01 * order**-1 + 1e-4, order) for each in (model, dense)]
        assert float(norms[0]) == pytest.approx(float(norms[1]))
    same_gradients(model, dense, 1e-9)
    if dist.get_rank() == 1:
        grad.to_local()[0, 0] = torch.nan
    try:
        assert bool(grad.isnan().any())
    except ValueError as error:  # not every torch completes `any` itself
        assert "full_tensor" in str(error)


@on_grids("1d-2", "2d-4")
def test_one_ranks_part_of_a_number_cannot_be_read(grid):
    check_items(*twins(even_llama(), grid))


@pytest.mark.parametrize(("group", "scheme"), SHARDED)
@pytest.mark.parametrize("check", [check_penalties, check_views, check_items], ids=lambda check: check.__name__)
def test_the_same_under_fully_shard(group, scheme, check):
    check(*sharded_twins(even_llama(), scheme))


@on_ranks(4)
def test_an_assignment_and_a_lone_save_are_refused_under_fully_shard(group):
    model, dense = sharded_twins(even_llama(), "1d")
    backward(model, dense)
    for p in model.parameters():
        p.data = p.data * 2
    raises_everywhere(ValueError, "p.data = other", lambda: backward(model))
    model = sharded_twins(even_llama(), "1d")[0]
    check_lone_save(model)


@on_grids("1d-2")
def test_dtensors_on_other_meshes_keep_torchs_rules(grid):
    tp.ColumnLinear(4, 4, grid=grid)
    mesh = init_device_mesh(DEVICE, (2,), mesh_dim_names=("other",))
    x = distribute_tensor(torch.arange(4.0, device=DEVICE), mesh, [Shard(0)]).requires_grad_()
    assert type(x.sum()) is type(x[:3]) is DTensor
    assert x.sum().item() in (x.to_local().sum().item(), 6)
    found = torch.zeros((), device=DEVICE)
    torch._amp_foreach_non_finite_check_and_unscale_([1 / x.detach()], found, torch.ones((), device=DEVICE))
    assert found == 1


@on_ranks(2)
def test_ddp_is_refused(group):
    model, mesh = twins(even_llama(), tp.Grid())[0], init_device_mesh(DEVICE, (2,), mesh_dim_names=("dp",))
    for options in ({}, {"device_mesh": mesh}):
        with pytest.raises(TypeError, match=r"DistributedDataParallel.*fully_shard"):
            nn.parallel.DistributedDataParallel(copy.deepcopy(model), **options)


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data))


def check_lone_save(model):
    if dist.get_rank() == 0:
        with mock.patch.object(state_dicts, "WAIT_SECONDS", 0.1), pytest.raises(ValueError, match=r"fusedtp.save"):
            saved({"model": model.state_dict()})
    dist.barrier()


@on_grids("1d-2", "2d-4")
def test_a_state_dict_needs_a_file_for_each_rank(grid, tmp_path):
    (model, dense), (other, other_dense) = twins(even_llama(), grid), twins(even_llama(), grid)
    check_lone_save(model)
    check_lone_save(model.model.layers[0])
    own = saved(model.state_dict())
    state = loaded(from_all(own)[0])
    raises_everywhere(ValueError, r"got rank 0's shard of \S+ on rank 1", lambda: other.load_state_dict(state))
    same_parameters(other, other_dense)
    kept = copy.deepcopy(other.state_dict())
    other.load_state_dict(loaded(own))
    same_parameters(other, dense)
    dcp.save(kept, checkpoint_id=(folder := from_all(tmp_path)[0]))
    dcp.load(state := other.state_dict(), checkpoint_id=folder)
    other.load_state_dict(state)
    same_parameters(other, other_dense)


@on_grids("1d-2")
def test_one_rank_alone_may_save_replicated_parameters(grid):
    model, dense = twins(even_llama(), grid)
    if dist.get_rank() == 0:
        same(loaded(saved(model.model.norm.state_dict()))["weight"].to_local(), dense.model.norm.weight.detach())


@on_grids("1d-2")
def test_what_torch_cannot_do_on_shards_raises(grid):
    layer = tp.ColumnLinear(4, 6, grid=grid)
    layer(grid.outer.split(randn(2, 4, 4, dtype=torch.float32))).sum().backward()
    before = whole(layer.weight.detach())
    with pytest.raises((RuntimeError, ValueError)):
        torch.optim.Adafactor(layer.parameters()).step()
    same(layer.weight.detach(), before, 0)
    one_row = tp.ColumnLinear(4, 1, grid=grid).weight.detach()
    if dist.get_rank() == 1:  # whose shard is empty
        with pytest.raises(RuntimeError, match="empty"):
            nn.utils.get_total_norm([one_row], torch.inf)
