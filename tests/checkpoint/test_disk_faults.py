"""Flipped bits, and disks that are full, slow or not shared: an error on every rank, and nothing lost."""

import collections
import contextlib
import copy
import errno
import io
import itertools
import random
import resource
import shutil
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp import _compat
from fusedtp._core.headers import host_group

from support import DEVICE, from_all, on_grids, on_ranks, raises_everywhere, soak
from support.checkpoints import FIXTURES, adamw, contents, flip, identical, on_first_rank, small
from support.models import tiny, transformers
from support.trainers import (
    isolated,
    trainer_for,
    trl_trainer,
    with_lora,
)

# Flipped bits


class State:
    """All that `load` may change, with values that depend on `seed`."""

    def __init__(self, grid, seed):
        self.model = small(grid)
        self.optimizer = adamw(self.model, lr=seed / 100)
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, seed)
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach() + seed
        self.optimizer.step()
        self.extra = {"step": seed, "scheduler": scheduler}
        torch.manual_seed(seed + dist.get_rank())

    def values(self):
        moments = [each for p in self.model.parameters() for _, each in sorted(self.optimizer.state[p].items())]
        tensors = [getattr(each, "to_local", each.detach)() for each in (*self.model.parameters(), *moments)]
        rest = self.optimizer.param_groups[0]["lr"], self.extra["step"], self.extra["scheduler"].state_dict()
        return [tensor.tolist() for tensor in (*tensors, torch.get_rng_state())], rest


@on_grids("1d-2")
@pytest.mark.parametrize("with_optimizer", [True, soak(False)])
def test_200_flipped_bits_give_an_error_or_the_saved_state(grid, with_optimizer, tmp_path):
    """Without the optimizer, its records are not read, so damage to them does no harm."""

    def load(state):
        optimizer = state.optimizer if with_optimizer else None
        tp.load(tmp_path, state.model, optimizer, extra=state.extra, generators=True)

    source = State(grid, 1)
    tp.save(tmp_path, source.model, source.optimizer, extra=source.extra)
    saved = source.values()
    if not with_optimizer:
        load(target := State(grid, 2))
        assert target.values()[0][:6] == saved[0][:6]
        saved = target.values()
    files = sorted((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.name)
    assert len(files) == 5
    target, draw, counts = State(grid, 2), random.Random(0), collections.Counter()
    before = target.values()
    for file in itertools.islice(itertools.cycle(files), 200):
        bit = draw.randrange(8 * file.stat().st_size)
        on_first_rank(lambda: flip(file, bit))
        try:
            load(target)
        except ValueError as error:
            outcome = "refused"
            assert file.name in str(error) and target.values() == before
        else:
            outcome = "exact"
            assert target.values() == saved
            target = State(grid, 2)
        assert from_all(outcome) == [outcome] * 2
        counts[file.name, outcome] += 1
        on_first_rank(lambda: flip(file, bit))
    print(sorted(counts.items()))
    assert all(counts[file.name, "refused"] for file in files)
    assert any(outcome == "exact" for _, outcome in counts) != with_optimizer
    load(target)
    assert target.values() == saved != before


def test_no_change_to_the_manifest_passes(tmp_path):
    manifest, model = shutil.copytree(FIXTURES[2], tmp_path / "run") / "fusedtp.json", small()
    text = manifest.read_bytes()
    for bit in range(8 * len(text)):
        flip(manifest, bit)
        with pytest.raises(ValueError, match=r"fusedtp\.json"):
            tp.load(manifest.parent, model)
        flip(manifest, bit)
    manifest.write_bytes(text.replace(b'"format": 2', b'"format": 1'))
    with pytest.raises(ValueError, match=r"fusedtp\.json is truncated or damaged"):
        tp.load(manifest.parent, model)


@pytest.mark.parametrize("name", [".metadata", "extras.pt"])
def test_a_damaged_pickle_is_not_opened(name, tmp_path):
    folder, model = shutil.copytree(FIXTURES[2], tmp_path / "run"), small()
    flip(next(folder.rglob(name)), 4000)
    with (
        mock.patch("fusedtp.checkpoint.tensor_files._Unpickler" if name == ".metadata" else "torch.load") as unpickle,
        pytest.raises(ValueError, match=f"{name} is damaged: expected the checksum"),
    ):
        tp.load(folder, model)
    assert not unpickle.called


def damage_last_block(folder, key):
    (data,) = folder.glob("data-*")
    places = FileSystemReader(data).read_metadata().storage_data
    place = places[max((index for index in places if index.fqn == key), key=lambda index: tuple(index.offset))]
    flip(data / place.relative_path, 8 * (place.offset + place.length // 2))


@on_ranks(4)
@pytest.mark.parametrize("layout", ["2d", "fully_shard"])
def test_ranks_refuse_what_only_one_of_them_reads(group, layout, tmp_path):
    def make(device):
        with torch.device(device):
            model = torch.nn.Sequential(tp.ColumnLinear(8, 8, False, grid=grid))
        return model if layout == "2d" else fully_shard(model, mesh=mesh["dp"])

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    grid = tp.Grid("2d") if layout == "2d" else tp.Grid(mesh=mesh["tp"])
    tp.save(tmp_path, make(DEVICE))
    on_first_rank(lambda: damage_last_block(tmp_path, "model/0.weight"))
    model, empty = make(DEVICE), make("meta")
    before = tp.full_state_dict(model)
    for each in (model, empty):
        raises_everywhere(
            ValueError, r"checksum \w+ for model/0\.weight.*\(on rank 3\)", lambda: tp.load(tmp_path, each)
        )
    identical(tp.full_state_dict(model), before)
    assert empty[0].weight.is_meta


@on_grids("1d-2")
def test_ranks_refuse_together_but_a_dense_model_loads_alone(grid, tmp_path):
    model, rank = small(grid), dist.get_rank()
    before = tp.full_state_dict(model)
    raises_everywhere(FileNotFoundError, "No save.*rank 1", lambda: tp.load([FIXTURES[2], tmp_path][rank], model))
    raises_everywhere(ValueError, "the same checkpoint, got data-", lambda: tp.load(FIXTURES[1 + rank], model))
    identical(tp.full_state_dict(model), before)
    if rank == 1:
        tp.load(FIXTURES[2], dense := small(), extra={"step": 0})
        assert dense[0].bias[0] == 100
    assert from_all(rank) == [0, 1]


# Full disks


@contextlib.contextmanager
def files_up_to(size, ranks=(0, 1)):
    """Python ignores the signal, so a write beyond the limit fails as one to a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]) if dist.get_rank() in ranks else limits)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):  # they are files too
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def no_room_for(target, pattern, rank=0):
    """The function `target` leaves an empty file and fails, if an argument is a path that matches."""
    owner, name = target

    def write(*args, **kwargs):
        for path in (Path(each) for each in args if isinstance(each, str | Path) and dist.get_rank() == rank):
            if path.match(pattern):
                path.touch()
                raise OSError(errno.ENOSPC, "No space left on device")
        return stock(*args, **kwargs)

    stock = getattr(owner, name)
    with mock.patch.object(owner, name, write):
        yield


def fails_and_changes_nothing(folder, fault, call, kind=Exception, message="too large|No space left"):
    before = on_first_rank(lambda: contents(folder))
    with fault, pytest.raises(kind, match=message) as caught:
        call()
    assert contents(folder) == before  # no barrier: it must be so when the call returns
    assert len(set(from_all(str(caught.value)))) == 1
    return caught.value


@on_grids("1d-2")
def test_save_on_a_full_disk(grid, tmp_path):
    model = tp.ColumnLinear(512, 512, grid=grid)
    tp.save(tmp_path / "old", model)
    saved = tp.full_state_dict(model)
    model.reset_parameters()
    for folder, (fault, where) in itertools.product(
        (tmp_path / "old", tmp_path / "new" / "run"),
        [
            (lambda: files_up_to(100_000), "large$"),
            (lambda: files_up_to(100_000, [1]), r"large \(on rank 1\)"),
            (lambda: files_up_to(100), r"large \(on rank 0\)"),
            (lambda: no_room_for((Path, "open"), ".metadata*"), r"device \(on rank 0\)"),
            (lambda: no_room_for((Path, "write_bytes"), "fusedtp.json"), r"device \(on rank 0\)"),
        ],
    ):
        message = f"save: could not write {folder}: .*{where}"
        error = fails_and_changes_nothing(tmp_path, fault(), lambda: tp.save(folder, model), OSError, message)
        assert error.errno in (errno.EFBIG, errno.ENOSPC)
    tp.load(tmp_path / "old", model)
    identical(tp.full_state_dict(model), saved)


@on_grids("1d-2")
def test_save_refuses_a_folder_that_each_rank_has_for_itself(grid, tmp_path):
    (own := tmp_path / str(dist.get_rank())).mkdir()
    with contextlib.chdir(own):
        layer = tp.ColumnLinear(8, 8, grid=grid)
        raises_everywhere(ValueError, "all ranks share, but rank 0 finds no run/data-", lambda: tp.save("run", layer))
    assert not list(tmp_path.rglob("fusedtp.json"))


@on_grids("1d-2")
def test_save_pretrained_may_outlast_the_groups_timeout(grid, tmp_path):
    def slowly(*args):
        time.sleep(3)
        return stock(*args)

    model, stock = tp.parallelize(tiny("llama"), grid), tp.checkpoint.export._move_into
    model.save_pretrained(tmp_path / "first")  # imports what it needs
    groups = {each: _compat.timeout_of(each) for each in (dist.group.WORLD, host_group(dist.group.WORLD))}
    with contextlib.ExitStack() as stack, mock.patch.object(tp.checkpoint.export, "_move_into", slowly):
        for each, timeout in groups.items():
            each.set_timeout(timedelta(seconds=2))
            stack.callback(each.set_timeout, timeout)
        model.save_pretrained(tmp_path / "slow")
    assert contents(tmp_path / "slow") == contents(tmp_path / "first")


@pytest.mark.cpu  # emulated GPUs gather through files, which the limit would hit too
@on_grids("1d-2")
@pytest.mark.parametrize("lora", [False, True])
def test_save_pretrained_on_a_full_disk(grid, lora, tmp_path):
    model = tp.parallelize(with_lora(tiny("llama")) if lora else tiny("llama"), grid)
    model.save_pretrained(tmp_path / "old", max_shard_size="20KB")
    model.config.max_position_embeddings += 1
    for folder, size in itertools.product((tmp_path / "old", tmp_path / "new" / "run"), (100, 10_000)):
        fails_and_changes_nothing(tmp_path, files_up_to(size), lambda: model.save_pretrained(folder))
    state, before = tp.full_state_dict(model), contents(tmp_path)
    dist.barrier()
    if dist.get_rank() == 0:
        with files_up_to(10_000), pytest.raises(Exception, match="too large"):
            model.save_pretrained(tmp_path / "old", state_dict=state)
        assert contents(tmp_path) == before


@on_grids("1d-2")
def test_save_pretrained_replaces_the_weights_and_keeps_the_rest(grid, tmp_path):
    model = tp.parallelize(tiny("llama"), grid)
    model.save_pretrained(tmp_path, variant="other", max_shard_size="20KB")
    on_first_rank(lambda: (tmp_path / "README.md").write_text("notes"))
    others = {name: data for name, data in contents(tmp_path).items() if "config" not in name}
    for size in ("1GB", "20KB", "30KB", "1GB"):
        tp.load_full_state_dict(model, state := tiny("llama").state_dict())
        model.save_pretrained(tmp_path, max_shard_size=size)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        identical(loaded.to(DEVICE).state_dict(), state)
        tp.load(tmp_path, loaded)
    now = contents(tmp_path)
    assert {name for name in now if now[name] != others.get(name)} == {
        *("config.json", "generation_config.json", "model.safetensors")
    }


@on_grids("1d-2")
@pytest.mark.parametrize(("only_model", "every_fault"), [(False, False), soak(False, True), soak(True, True)])
@isolated
def test_a_trainer_on_a_full_disk(grid, only_model, every_fault, tmp_path):
    """Each write of a checkpoint fails in turn. With a limit of one, the next step would delete the one before."""

    def trainer(steps, **options):
        options |= {"save_strategy": "steps", "save_steps": steps, "max_steps": steps, "save_total_limit": 1}
        if only_model:
            options |= {"eval_strategy": "steps", "eval_steps": steps, "load_best_model_at_end": True}
        model = tp.parallelize(copy.deepcopy(dense), grid)
        return trainer_for(model, tmp_path, gradient_accumulation_steps=1, save_only_model=only_model, **options)

    dense = tiny("llama", num_hidden_layers=1)
    (first := trainer(1)).train()
    last_file = transformers.TrainerState, "save_to_json"
    faults = [(2, files_up_to(10_000)), (2, files_up_to(10_000, [1])), (2, no_room_for(last_file, "*.json"))]
    faults += [(1, no_room_for(last_file, "*.json"))]  # over the checkpoint of the same step
    for name, rank in [] if only_model else [("scheduler.pt", 0), ("rng_state*", 1)]:
        faults.append((2, no_room_for((torch, "save"), name, rank)))
    for steps, fault in faults if every_fault else [faults[3], faults[-1]]:
        fails_and_changes_nothing(tmp_path, fault, trainer(steps, learning_rate=0.5).train)
    fails_and_changes_nothing(tmp_path, files_up_to(10_000), first.save_model)

    on_first_rank((tmp_path / "checkpoint-1" / "notes").touch)
    trainer(1).train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]
    assert len(list(tmp_path.glob("*/data-*"))) == 1 and (tmp_path / "checkpoint-1" / "notes").exists()
    dist.barrier()
    if every_fault and not only_model:
        assert trainer(2).train(resume_from_checkpoint=True).global_step == 2


@pytest.mark.soak
@on_grids("1d-2")
@isolated
def test_a_model_card_on_a_full_disk(grid, tmp_path):
    """TRL's first rank writes it while the others go on to the checkpoint."""
    options = {"save_strategy": "steps", "max_steps": 1}
    trainer = trl_trainer("SFT", tp.parallelize(tiny("llama"), grid), tmp_path, options)
    with files_up_to(100):
        raises_everywhere(OSError, r"too large \(on rank 0\)", trainer.train)
    assert not list(tmp_path.glob("checkpoint-*"))
