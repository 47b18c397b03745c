"""save, load and the whole-tensor state, between grids and the dense model."""

import copy
import io
import json
import os
import random
import shutil
import signal
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedtp as tp
from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint import staging

from support import DEVICE, from_all, on_grids, on_ranks, pool, raises_everywhere, same, soak
from support.checkpoints import FIXTURES, adamw, small
from support.models import auto_class, batch, images, in_full_precision, tiny

FIXTURE = FIXTURES[1]


def steps(model, optimizer, batches):
    for inputs in batches:
        model(**inputs).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(4)
@pytest.mark.parametrize("family", [soak("qwen2"), "gpt2"])
def test_three_steps_on_one_grid_and_three_on_another_are_six_dense_steps(group, family, tmp_path):
    dense, batches = in_full_precision(tiny(family)), [batch() for _ in range(6)]
    start = copy.deepcopy(dense)
    steps(dense, adamw(dense), batches)
    pairs = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    grids = [tp.Grid(mesh=pairs), tp.Grid("3d", shape=(2, 1, 2)), tp.Grid("2d"), tp.Grid(), None]
    for first, second in [(grids[0], other) for other in grids[2:]] + [(grids[1], grids[2]), (None, grids[1])]:
        model = tp.parallelize(copy.deepcopy(start), first) if first else copy.deepcopy(start)
        optimizer = adamw(model)
        steps(model, optimizer, batches[:3])
        tp.save(tmp_path, model, optimizer)

        model = in_full_precision(tiny(family))
        optimizer = adamw(tp.parallelize(model, second) if second else model, lr=7.0)
        tp.load(tmp_path, model, optimizer)
        steps(model, optimizer, batches[3:])
        for key, value in tp.full_state_dict(model).items():
            same(value, dense.state_dict()[key], 1e-9)
    assert len(list(tmp_path.iterdir())) == 2  # older data is gone


@on_grids("1d-3", "2d-4", "3d-1x2x2", soak("3d-2x3x1"), soak("3d-2x2x2"))
@pytest.mark.parametrize("family", ["llama", "gpt2", "vit"])
def test_from_safetensors_onto_the_meta_device_and_back(grid, family, tmp_path):
    dense, inputs = tiny(family).eval(), images(2) if family == "vit" else batch()
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as alone:
            alone.setattr(dist, "is_initialized", lambda: False)
            dense.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    dist.barrier()
    with torch.device("meta"):
        model = tp.parallelize(auto_class(family).from_config(dense.config, dtype=torch.float64).eval(), grid)
    parameters = list(model.parameters())
    tp.load(tmp_path / "in", model)
    assert list(map(id, parameters)) == list(map(id, model.parameters())) and len(parameters) == len(
        list(dense.parameters())
    )
    same(model(**inputs).logits, in_full_precision(copy.deepcopy(dense))(**inputs).logits, 1e-10)

    model.save_pretrained(tmp_path / "out", state_dict=tp.full_state_dict(model))
    dist.barrier()
    for key, value in auto_class(family).from_pretrained(tmp_path / "out").state_dict().items():
        same(value, dense.state_dict()[key], 0)


def counting(model):
    return {
        key: torch.arange(value.numel()).view(value.shape) + 100.0 * i
        for i, (key, value) in enumerate(model.state_dict().items())
    }


@on_grids("one", "1d-3", "2d-4")
@pytest.mark.parametrize("number", FIXTURES)
def test_the_released_formats_open(grid, number):
    """Each fixture was saved on 2 ranks, after one AdamW step at a rate of 0 whose gradients were the weights."""
    model = small(grid)
    optimizer = torch.optim.AdamW(model.parameters())
    tp.load(FIXTURES[number], model, optimizer)
    assert optimizer.param_groups[0]["lr"] == 0
    for parameter, value in zip(model.parameters(), counting(model).values()):
        same(parameter, value, 0)
        same(optimizer.state[parameter]["exp_avg"], 0.1 * value, 1e-6)
        assert optimizer.state[parameter]["step"] == 1


@on_grids("1d-2")
def test_the_extra_state_of_format_2_opens(grid):
    """Rank r had seeded its default generators with 10 + r, and its own with 20 + r."""
    model, rank = small(grid), dist.get_rank()
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.AdamW(model.parameters()), 99)
    extra = {"step": 0, "rank": None, "scheduler": scheduler, "order": torch.Generator()}
    with warnings.catch_warnings(action="ignore"):  # on GPUs, that it was saved on CPUs
        tp.load(FIXTURES[2], model, extra=extra, generators=True)
    assert (extra["step"], extra["rank"], scheduler.step_size, scheduler.last_epoch) == (1, rank, 5, 1)
    for generator, seed in ((torch.default_generator, 10), (extra["order"], 20)):
        same(torch.rand(3, generator=generator), torch.rand(3, generator=torch.Generator().manual_seed(seed + rank)), 0)
    assert random.random() == random.Random(10 + rank).random()
    assert np.random.rand() == np.random.RandomState(10 + rank).rand()


@on_grids("1d-2")
def test_load_full_state_dict(grid):
    with torch.device("meta"):
        model = nn.Sequential(tp.VocabEmbedding(5, 3, grid=grid), tp.VocabClassifier(3, 5, False, grid=grid))
    model[1].weight, table = model[0].weight, torch.randn(5, 3)
    tp.load_full_state_dict(model, {"0.weight": table})
    assert model[1].weight is model[0].weight
    for state, message in [
        ({"0.weight": table.T}, r"0\.weight is \[3, 5\], expected \[5, 3\]"),
        ({"other": table}, r"lacks 0\.weight.*model lacks: other"),
        ({"0.weight": -table, "1.weight": table}, "which the model ties"),
    ]:
        with pytest.raises(ValueError, match=message):
            tp.load_full_state_dict(model, state)
    same(model[0].weight, table, 0)


def test_a_bad_checkpoint_names_the_cause_and_changes_nothing(tmp_path):
    def damaged(name, change):
        folder = shutil.copytree(FIXTURE, tmp_path / str(len(os.listdir(tmp_path))))
        change(next(folder.rglob(name)))
        return folder

    def newer(file):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))

    (tmp_path / "cut.safetensors").write_bytes(b"\x40" + bytes(9))
    model, wider = small(), small(width=4)
    before = copy.deepcopy(model.state_dict())
    for message, arguments in [
        ("truncated or damaged: expected .* bytes, got 10", (damaged("*.distcp", lambda f: os.truncate(f, 10)), model)),
        (r"\.metadata is missing", (damaged(".metadata", Path.unlink), model)),
        (r"fusedtp\.json is truncated", (damaged("fusedtp.json", lambda f: os.truncate(f, 10)), model)),
        ("expected checkpoint format 1 or 2, got 3", (damaged("fusedtp.json", newer), model)),
        (r"0\.weight is \[5, 3\], expected \[5, 4\]", (FIXTURE, wider)),
        ("state of AdamW, expected SGD", (FIXTURE, model, torch.optim.SGD(model.parameters()))),
        ("other parameter groups", (FIXTURE, model, torch.optim.AdamW(model[0].parameters()))),
        (r"cut\.safetensors is truncated", (tmp_path / "cut.safetensors", model)),
    ]:
        with pytest.raises(ValueError, match=message):
            tp.load(*arguments)
    with pytest.raises(FileNotFoundError, match="No save has finished"):
        tp.load(tmp_path / "nothing", model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def save_and_die(path, syncs):
    calls = iter(range(100))
    staging.sync = lambda _: next(calls) == syncs and os.kill(os.getpid(), signal.SIGKILL)
    tp.save(path, small())


@pytest.mark.cpu
@pytest.mark.parametrize("syncs", [0, 4])
def test_a_killed_save_leaves_the_previous_checkpoint_whole(tmp_path, syncs):
    path, model = shutil.copytree(FIXTURE, tmp_path / "run"), small()
    process = pool.context().Process(target=save_and_die, args=(path, syncs))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(list(path.glob("data-*"))) == 2
    tp.load(path, model)
    torch.testing.assert_close(model.state_dict(), counting(model), rtol=0, atol=0)
    tp.save(path, model)
    assert len(list(path.glob("data-*"))) == 1


@on_grids("1d-2")
def test_a_save_that_cannot_start_fails_on_every_rank(grid, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        tp.save(tmp_path / "file", small(grid))
    with pytest.raises(ValueError, match="after parallelize"):
        tp.save(tmp_path, small(grid), torch.optim.AdamW(small().parameters()))
    assert from_all(1) == [1, 1]


# Extra state


class Run:
    """Training that draws from every generator, with other seeds on each rank."""

    def __init__(self, dense, grid, seed):
        self.model = tp.parallelize(copy.deepcopy(dense), grid)
        self.optimizer = adamw(self.model)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 5)
        self.extra = {"step": 0, "scheduler": scheduler, "data": torch.Generator().manual_seed(seed)}
        for reseed in (torch.manual_seed, random.seed, np.random.seed):
            reseed(seed + dist.get_rank())

    def until(self, end):
        while self.extra["step"] < end:
            self.extra["step"] += 1
            ids = torch.randint(1, 30, (4, 6), generator=self.extra["data"])
            steps(self.model, self.optimizer, [{"input_ids": ids.to(DEVICE)}])
            self.extra["scheduler"].step()
        return tp.full_state_dict(self.model)


@on_grids("1d-2", soak("3d-1x2x2"))
def test_a_resume_with_dropout_is_exact(grid, tmp_path):
    def draws():
        return random.gauss(), np.random.randn(), torch.rand(()).item(), torch.rand((), device=DEVICE).item()

    dense = tiny("gpt2", resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
    run = Run(dense, grid, 1)
    run.until(2), draws()
    tp.save(tmp_path, run.model, run.optimizer, extra=run.extra)
    expected = run.until(4), draws()
    for generators in (True, False):
        run = Run(dense, grid, 7)
        tp.load(tmp_path, run.model, run.optimizer, extra=run.extra, generators=generators)
        assert run.extra["step"] == 2
        weights = run.until(4)
        assert all(torch.equal(weights[key], expected[0][key]) for key in weights) == generators
        assert [ours == theirs for ours, theirs in zip(draws(), expected[1])] == [generators] * 4


@on_grids("one", "1d-3")
def test_generators_are_left_alone_on_another_number_of_ranks(grid):
    """What differed between the ranks that saved it has no right value, so asking for it is an error."""
    model, extra = small(grid), {"step": 0, "rank": None, "order": torch.Generator()}
    before = torch.get_rng_state(), extra["order"].get_state()
    ranks = f"on 2 ranks, and is loaded on {dist.get_world_size()}"
    for key in ("rank", "order"):
        asked = {"step": 0, key: extra[key]}
        message = rf"{ranks}. Expected one value for extra\['{key}'\]"
        raises_everywhere(ValueError, message, lambda: tp.load(FIXTURES[2], model, extra=asked))
        assert asked == {"step": 0, key: extra[key]}
    with pytest.warns(UserWarning, match=f"{ranks}. Not restored: the default generators"):
        tp.load(FIXTURES[2], model, extra=(asked := {"step": 0}), generators=True)
    assert asked["step"] == 1
    with pytest.warns(UserWarning, match="format 1. Not restored: the default generators"):
        tp.load(FIXTURES[1], model, generators=True)
    with warnings.catch_warnings(action="error"):
        tp.load(FIXTURES[2], model, extra={"step": 0})
    torch.testing.assert_close((torch.get_rng_state(), extra["order"].get_state()), before, rtol=0, atol=0)


@on_grids("1d-2")
def test_extra_state_that_was_equal_on_all_ranks_loads_on_any_number(grid, tmp_path):
    view = torch.arange(4 + dist.get_rank())[:3]  # equal values, which are stored as different bytes
    tp.save(tmp_path, model := small(grid), extra={"order": torch.Generator().manual_seed(5), "view": view})
    extra = {"order": torch.Generator(), "view": None}
    with mock.patch.object(Hosts, "of_job", Hosts):
        tp.load(tmp_path, model, extra=extra)
    assert extra["order"].initial_seed() == 5 and extra["view"].tolist() == [0, 1, 2]


@on_grids("1d-2")
def test_an_object_in_extra_that_does_not_fit_on_one_rank_changes_nothing(grid, tmp_path):
    def values():
        return tp.full_state_dict(model), copy.deepcopy(extra["fits"].state_dict()), extra["step"]

    model, rank = small(grid), dist.get_rank()
    tp.save(tmp_path, model, extra={"step": 1, "fits": nn.Linear(2, 2), "head": nn.Linear(3, 2)})
    tp.load_full_state_dict(model, counting(model))
    extra = {"step": 0, "fits": nn.Linear(2, 2), "head": nn.Linear(3 + rank, 2)}
    before, bias = values(), extra["head"].bias.clone()
    raises_everywhere(ValueError, r"(?s)not fit extra\['head'\].*rank 1", lambda: tp.load(tmp_path, model, extra=extra))
    torch.testing.assert_close((values(), extra["head"].bias), (before, bias), rtol=0, atol=0)
    extra["head"] = nn.Linear(3, 2, device="meta")
    raises_everywhere(ValueError, "on the meta device", lambda: tp.load(tmp_path, model, extra=extra))
    torch.testing.assert_close(values(), before, rtol=0, atol=0)


@on_grids("1d-2")
def test_bad_extra_state_is_refused_on_every_rank(grid, tmp_path):
    model, rank = small(grid), dist.get_rank()
    for kind, message, extra in [
        (TypeError, r"extra\['loss'\] to hold only .* float64 .*rank 1", {"loss": np.float64(1) if rank else 1.0}),
        (TypeError, r"extra\['f'\] to hold only", {"f": lambda: 0}),
        (TypeError, r"extra\['average'\], got a DTensor", {"average": model}),
        (TypeError, "a dict with strings for keys, got list", [1]),
        (ValueError, r"disagree on the entries of extra: \['0'\] on rank 0", {str(rank): 0}),
    ]:
        raises_everywhere(kind, message, lambda: tp.save(tmp_path / "run", model, extra=extra))
    assert not (tmp_path / "run").exists()

    before, other = tp.full_state_dict(model), torch.optim.lr_scheduler.LinearLR(adamw(model))
    for kind, message, number, options in [
        (ValueError, r"without \['epoch'\] in extra.*rank 1", 2, {"extra": {"epoch" if rank else "step": 0}}),
        (ValueError, r"without \['step'\]", 1, {"extra": {"step": 0}}),
        (ValueError, "state of StepLR in .*, expected LinearLR", 2, {"extra": {"scheduler": other}}),
        (ValueError, "state of no object in .*, expected torch.Generator", 2, {"extra": {"step": torch.Generator()}}),
        (TypeError, "generators to be a bool", 2, {"generators": [1]}),
    ]:
        raises_everywhere(kind, message, lambda: tp.load(FIXTURES[number], model, **options))
    torch.testing.assert_close(tp.full_state_dict(model), before, rtol=0, atol=0)


@on_grids("1d-2", "2d-4")
def test_pickling_says_how_to_save(grid):
    llama = tp.parallelize(tiny("llama"), grid, fused_loss=True)
    steps(llama, adamw(llama), [{"input_ids": batch()["input_ids"]}])
    copies = tp.parallelize(nn.Linear(3, 3), grid, {})
    for each in (llama, llama.model.layers[0], small(grid), copies, tp.ColumnLinear(4, 4, grid=grid), grid):
        with pytest.raises(TypeError, match=r"fusedtp\.save\(folder, model\).*full_state_dict"):
            torch.save(each, io.BytesIO())
    inputs = batch()
    same(copy.deepcopy(llama)(**inputs).loss, llama(**inputs).loss, 0)
