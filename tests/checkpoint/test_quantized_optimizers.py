"""torchao's optimizers with 8-bit and 4-bit moments: in checkpoints, and in Trainer."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp.checkpoint.model_state import own_block

from support import DEVICE, FIXTURES_FOLDER, from_all, models, on_grids, soak
from support.checkpoints import identical
from support.trainers import history, isolated, trainer_for

optim = pytest.importorskip("torchao.optim")

FIXTURE = FIXTURES_FOLDER / "checkpoint-format-2-quantized"
uncompiled = functools.partial(torch.compiler.set_stance, "force_eager")  # torchao compiles a step for each shape


def linear(grid=None, rows=129):
    """On 2 ranks, torchao quantizes the second shard of the weight, of 64 rows, and not the first, of 65."""
    model = nn.Sequential(nn.Linear(64, rows, bias=False))
    model[0].weight.data.copy_(torch.arange(64 * rows).sin().view(rows, 64))
    model.to(DEVICE)
    return tp.parallelize(model, grid, {"0": tp.plan.Column()}) if grid else model


def step(model, optimizer, number):
    """Gives the weight a gradient that depends only on `number`."""
    weight = model[0].weight
    weight.grad = torch.zeros_like(weight)
    block, index = own_block(weight.grad)
    block.copy_(torch.arange(weight.numel()).mul(number).cos().view(weight.shape)[index])
    with uncompiled():
        optimizer.step()


def moments(optimizer):
    """This rank's blocks of the moments, in floats."""
    blocks = [own_block(each[key])[0] for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return [block if type(block) is torch.Tensor else block.dequantize() for block in blocks]


def trained(kind, grid, rows=129):
    optimizer = getattr(optim, kind)((model := linear(grid, rows)).parameters(), 1e-2)
    step(model, optimizer, 1)
    step(model, optimizer, 2)
    return model, optimizer


@on_grids("1d-2")
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_a_resume_is_exact(grid, kind, tmp_path):
    model, optimizer = trained(kind, grid)
    tp.save(tmp_path, model, optimizer)
    resumed = getattr(optim, kind)((other := linear(grid)).parameters())
    tp.load(tmp_path, other, resumed)
    block = resumed.state[other[0].weight]["exp_avg"].to_local()
    assert from_all(type(block) is torch.Tensor) == [True, False]
    identical(moments(resumed), moments(optimizer))
    step(model, optimizer, 3)
    step(other, resumed, 3)
    identical(other[0].weight.to_local(), model[0].weight.to_local())


@on_grids("1d-2")
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_shards_of_whole_blocks_give_the_dense_result(grid, kind):
    weight, dense = (trained(kind, each, 256)[0][0].weight for each in (grid, None))
    identical(weight.full_tensor(), dense)


@on_grids("1d-2", soak("2d-4"))
@pytest.mark.parametrize(("kind", "error"), [("AdamW8bit", 0.02), soak("AdamW4bit", 0.2)])
@pytest.mark.parametrize("rows", [129, 256, soak(260)])
def test_another_grid_quantizes_the_moments_again(grid, kind, error, rows, tmp_path):
    """`error` is about half the widest gap between two codes, as a share of the largest value."""
    for source, target in ((grid, None), (None, grid)):
        model, optimizer = trained(kind, source, rows)
        tp.save(tmp_path, model, optimizer)
        resumed = getattr(optim, kind)((other := linear(target, rows)).parameters())
        tp.load(tmp_path, other, resumed)
        for actual, stored in zip(moments(resumed), moments(optimizer), strict=True):
            whole = torch.zeros(rows, 64)
            for index, block in from_all((own_block(model[0].weight)[1], stored.cpu())):
                whole[index] = block
            expected = whole[own_block(other[0].weight)[1]]
            assert (actual.cpu() - expected).abs().max() <= error * whole.abs().max()
        step(other, resumed, 3)


@on_grids("1d-2")
def test_the_stored_format(grid):
    """The fixture is `trained("AdamW8bit", grid)` on 2 CPU ranks."""
    model, optimizer = trained("AdamW8bit", grid)
    resumed = optim.AdamW8bit((other := linear(grid)).parameters())
    tp.load(FIXTURE, other, resumed)
    for actual, expected in zip(moments(resumed), moments(optimizer), strict=True):
        assert (
            actual - expected
        ).abs().max() <= 0.02 * expected.abs().max()  # another device may round to the next code
    torch.testing.assert_close(other[0].weight.to_local(), model[0].weight.to_local(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("group", "name", "compiled"),
    [(2, "8bit", False), soak(2, "4bit", False), soak(4, "8bit", False), soak(4, "4bit", False), soak(2, "8bit", True)],
)
@isolated
def test_trainer(group, name, compiled, tmp_path):
    """The MLP's shards are quantized on one rank alone. With 4 ranks, two grids are under `fully_shard`."""
    grid, width = tp.Grid("1d", ranks=2), 129 if group.size() == 2 else 256
    dense = models.tiny("llama", heads=16, num_hidden_layers=1, intermediate_size=width, vocab_size=40).float()
    options = {"optim": f"adamw_torch_{name}", "save_strategy": "steps", "save_steps": 2, "warmup_steps": 1}

    def run(folder, resume=None):
        model = tp.parallelize(copy.deepcopy(dense), grid)
        for unit in (*model.model.layers, model) if grid.data_mesh else ():
            fully_shard(unit, mesh=grid.data_mesh)
        trainer = trainer_for(model, tmp_path / folder, **options)
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            trainer.train(resume)
        kinds = {type(state["exp_avg"].to_local()).__name__ for state in trainer.optimizer.state.values()}
        return [entry["loss"] for entry in history(trainer)[:4]], tp.full_state_dict(model), kinds

    straight, resumed = run("straight"), run("resumed", str(tmp_path / "straight" / "checkpoint-2"))
    assert resumed[0] == straight[0] and resumed[2] == straight[2]
    assert set().union(*from_all(straight[2])) == {"Tensor", f"OptimState{name}"}
    identical(resumed[1], straight[1])
    assert straight[0][-1] < straight[0][0]
