"""A save that is killed at any file operation leaves the old state or the new one, whole.

A kill leaves the files as they are at that moment. So one run of a save can stand for a kill at each of its operations:
before each, the folder is copied. Then the file that was last opened for writing is cut at a random length in one more
copy, as by a kill in the middle of that write. `make soak` also sends real signals."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import fusedtp as tp
from fusedtp.hf.trainer import checkpoints
from fusedtp.tools.launch import die_with_parent, join_local

from support import from_all, on_grids, pool, soak
from support.checkpoints import adamw, contents, identical, on_first_rank, state_of
from support.models import tiny, transformers
from support.trainers import (
    fixtures_trainer,
    isolated,
    with_lora,
)

pytestmark = pytest.mark.cpu
Auto = transformers.AutoModelForCausalLM
CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.truncate")
LISTENERS = []
TABLE = "model.embed_tokens.weight"


def _audit(event, arguments):
    if LISTENERS and event in CHANGES and isinstance(arguments[0], str | Path):
        listener = LISTENERS.pop()  # its own operations do not count
        try:
            listener(event, arguments)
        finally:
            LISTENERS.append(listener)


sys.addaudithook(_audit)  # Python cannot remove one


@contextlib.contextmanager
def before_each_operation(folder, action):
    """Calls `action` with the path of a file that is about to be written, or with None for another operation. Opening
    for reading counts too, since it follows the writes of torch and safetensors, which Python does not report."""

    def listener(event, arguments):
        path = Path(arguments[0])
        if path.is_relative_to(folder) or (event != "open" and not path.is_absolute()):  # rmtree gives bare names
            action(path if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) else None)

    LISTENERS.append(listener)
    try:
        yield
    finally:
        LISTENERS.clear()


def remains(folder, save):
    """Runs `save`, and returns a copy of each different state in which a kill of a rank could have left `folder`."""
    draw, numbers, seen, copies, writing = random.Random(0), itertools.count(), [], [], [None]

    def keep(cut=None):
        copy = folder.with_name(f"killed-{dist.get_rank()}-{next(numbers)}")
        shutil.copytree(folder, copy)
        if cut and (file := copy / cut.relative_to(folder)).is_file():
            os.truncate(file, draw.randrange(file.stat().st_size or 1))
        if (found := contents(copy)) not in seen:
            seen.append(found)
            copies.append(copy)

    def look(about_to_write):
        keep()
        if writing[0]:
            keep(writing[0])
        writing[0] = about_to_write

    dist.barrier()
    with before_each_operation(folder, look):
        save()
    dist.barrier()
    keep()
    return [copy for each in from_all(copies) for copy in each]


def which(state, old, new):
    for name, expected in (("old", old), ("new", new)):
        with contextlib.suppress(AssertionError):
            identical(state, expected)
            return name
    raise AssertionError("the folder holds neither the old state nor the new one")


@on_grids("1d-2")
def test_a_kill_during_save(grid, tmp_path):
    def make():
        model = tp.parallelize(tiny("llama", num_hidden_layers=1), grid)
        return model, adamw(model, lr=torch.rand(()).item())

    def values(model, optimizer, extra):
        return tp.full_state_dict(model), optimizer.param_groups[0]["lr"], extra

    old, new, target, folder, found = make(), make(), make(), tmp_path / "run", []
    tp.save(folder, *old, extra={"step": 1})
    for copy in remains(folder, lambda: tp.save(folder, *new, extra={"step": 2})):
        tp.load(copy, *target, extra=(extra := {"step": 0}))
        found.append(which(values(*target, extra), values(*old, {"step": 1}), values(*new, {"step": 2})))
    assert found.count("old") > 8 and found.count("new") > 4


def exported(folder, base):
    """All that a reader finds: the weights, and a number from each configuration."""
    if base is None:
        model = Auto.from_pretrained(folder)
        return state_of(model), model.config.max_position_embeddings, model.generation_config.max_new_tokens
    from peft import PeftModel

    model = PeftModel.from_pretrained(base(), folder)
    model.load_adapter(folder / "other", "other")
    adapters = {key: value for key, value in state_of(model).items() if "lora_" in key}
    return adapters, [config.lora_alpha for config in model.peft_config.values()]


def check_export(folder, old, new, base=None):
    """Returns "old", "new", or "refused" for a folder that does not load until it is finished."""
    try:
        state = exported(folder, base)
    except Exception as error:
        assert "finish_export(folder)" in str(error)
        tp.checkpoint.finish_export(folder)
        assert which(exported(folder, base), old, new) == "new" and not list(folder.glob(".*"))
        return "refused"
    found = which(state, old, new)
    tp.checkpoint.finish_export(folder)
    assert which(exported(folder, base), old, new) in (found, "new")
    return found


def numbered(number, lora=False):
    torch.manual_seed(number)
    model = tiny("llama", num_hidden_layers=1, max_position_embeddings=number)
    model.generation_config.max_new_tokens = number
    if lora:
        model = with_lora(model, lora_alpha=number)
        model.add_adapter("other", model.peft_config["default"])
    return model


@on_grids("1d-2")
@pytest.mark.parametrize(
    ("sizes", "lora"),
    [(("20KB", "20KB"), False), soak(("20KB", "1GB"), False), soak(("1GB", "20KB"), False), (("1GB", "1GB"), True)],
)
def test_a_kill_during_save_pretrained(grid, sizes, lora, tmp_path):
    folder, base = tmp_path / "run", (lambda: numbered(1)) if lora else None
    tp.parallelize(numbered(1, lora), grid).save_pretrained(folder, max_shard_size=sizes[0])
    old, model = on_first_rank(lambda: exported(folder, base)), tp.parallelize(numbered(2, lora), grid)
    copies = remains(folder, lambda: model.save_pretrained(folder, max_shard_size=sizes[1]))
    new = exported(folder, base)
    identical(new[0], {key: value for key, value in tp.full_state_dict(model).items() if key in new[0]})
    found = [check_export(copy, old, new, base) for copy in copies[dist.get_rank() :: 2]]
    assert {each for own in from_all(found) for each in own} == {"old", "refused", "new"}


def test_the_next_save_finishes_a_killed_one_and_load_refuses_it(tmp_path):
    numbered(1).save_pretrained(tmp_path)
    numbered(2).save_pretrained(tmp_path / ".export-ready", max_shard_size="20KB")
    with pytest.raises(OSError), mock.patch.object(tp.checkpoint.export, "_move_into", side_effect=OSError):
        tp.checkpoint.finish_export(tmp_path)
    with pytest.raises(ValueError, match="finish_export"):
        tp.load(tmp_path, numbered(3))
    with pytest.raises(ZeroDivisionError):
        tp.checkpoint.export.write_export(tmp_path, mock.Mock(side_effect=ZeroDivisionError))
    identical(exported(tmp_path, None), (state_of(numbered(2)), 2, 2))


def resumed_from(grid, folder):
    """Resumes, and trains to step 2. Returns the weights that it started from, and what it said."""
    trainer, starts = fixtures_trainer(grid, folder, max_steps=2, save_strategy="no"), []
    begin = trainer.callback_handler.on_train_begin
    trainer.callback_handler.on_train_begin = lambda *call: (
        starts.append(tp.full_state_dict(trainer.model)) or begin(*call)
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.train(resume_from_checkpoint=True)
    return starts[0], " ".join(str(each.message) for each in caught)


@on_grids("1d-2")
@pytest.mark.parametrize(("step", "every"), [(2, 30), (1, 30), soak(2, 1), soak(1, 1)])
@isolated
def test_a_kill_during_a_trainers_checkpoint(grid, step, every, tmp_path):
    """Checkpoint 1 is there. The new one replaces it if it is of step 1, and deletes it if it is of step 2.
    Every folder is searched, checked and loaded as a resume would do it, and a trainer resumes from some."""
    folder, found, told = tmp_path / "run", [], 0
    (first := fixtures_trainer(grid, folder, max_steps=1)).train()
    second = fixtures_trainer(grid, folder, max_steps=step, learning_rate=0.2, save_total_limit=1)
    copies = remains(folder, second.train)
    assert len(copies) > 30
    old, new = tp.full_state_dict(first.model), tp.full_state_dict(second.model)
    for copy in copies[::-every]:
        names = on_first_rank(lambda: os.listdir(copy))
        weights, said = resumed_from(grid, copy)
        if which(weights, old, new) == "old" and len(names) == 2:
            assert f"resuming from {copy / 'checkpoint-1'}" in said and f"_unfinished-checkpoint-{step}" in said
            assert [path.name for path in copy.glob("checkpoint-*")] == ["checkpoint-1"]
            told += 1
    dist.barrier()
    dense = Auto.from_config(first.model.config)
    for copy in copies[dist.get_rank() :: 2]:
        last = Path(checkpoints.last_whole(copy)[0])
        for rank in (0, 1):
            checkpoints.check(last, rank, 2)
        tp.load(last, dense)
        found.append(which(state_of(dense), old, new))
        assert which(load_file(last / "model.safetensors")[TABLE], old[TABLE], new[TABLE]) == found[-1]
    assert told and set(found) == {"old", "new"}


def write_and_die(rank, rendezvous, folder, kind, operations):
    def count(_):
        if next(counter) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    die_with_parent()
    join_local(rank, 2, rendezvous, "cpu", 60)
    grid, counter = tp.Grid(), itertools.count()
    model = tp.parallelize(numbered(2), grid)
    with before_each_operation(folder, count) if rank == 0 else contextlib.nullcontext():
        if kind == "save":
            tp.save(folder, model)
        else:
            model.save_pretrained(folder, max_shard_size="20KB")
    os._exit(0)


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["save", "save_pretrained"])
def test_real_kills(kind, tmp_path):
    """Rank 0 is killed a few operations later each time, until a save gets through."""
    draw, found, operations = random.Random(0), set(), 0
    old, new = ((state_of(numbered(number)), number, number) for number in (1, 2))
    while True:
        folder = tmp_path / str(operations)
        tp.save(folder, numbered(1)) if kind == "save" else numbered(1).save_pretrained(folder, max_shard_size="20KB")
        arguments = str(tmp_path / f"rendezvous-{operations}"), folder, kind, operations
        ranks = [pool.context().Process(target=write_and_die, args=(rank, *arguments)) for rank in range(2)]
        for process in ranks:
            process.start()
        ranks[0].join()
        ranks[1].kill()
        ranks[1].join()
        if kind == "save":
            tp.load(folder, model := numbered(3))
            found.add(which(state_of(model), old[0], new[0]))
        else:
            found.add(check_export(folder, old, new))
        if ranks[0].exitcode == 0:
            break
        assert ranks[0].exitcode == -signal.SIGKILL
        operations += draw.randint(1, 5)
    assert found == {"old", "new"} | ({"refused"} if kind == "save_pretrained" else set())
