"""What a folder holds is what loads: nothing is dropped, nothing older wins, and no code in it runs."""

import copy
import json
import os
import pickle
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

import fusedtp as tp
from fusedtp.checkpoint import files
from fusedtp.hf.trainer import checkpoints

from support import DEVICE, on_grids, raises_everywhere, soak
from support.checkpoints import FIXTURES, adamw, contents, flip, identical, on_first_rank, small, state_of
from support.models import tiny, transformers
from support.trainers import (
    fixtures_trainer,
    history,
    isolated,
    with_lora,
)

Auto = transformers.AutoModelForCausalLM
TRAINER_FIXTURES = {number: FIXTURES[1].with_name(f"trainer-format-{number}") for number in (1, 2)}


def on_meta(config, grid):
    with torch.device("meta"):
        return tp.parallelize(Auto.from_config(copy.deepcopy(config), dtype=torch.float64), grid)


# Safetensors


@on_grids("1d-2")
@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_and_safetensors_in_one_folder(grid, lora, tmp_path):
    def make():
        return tp.parallelize(with_lora(tiny("llama")) if lora else tiny("llama"), grid)

    def loaded(path, *optimizer):
        tp.load(path, model, *optimizer)
        return tp.full_state_dict(model)

    old, new, model, folder = make(), make(), make(), tmp_path / "run"
    tp.save(folder, old, adamw(old))
    new.save_pretrained(folder)
    before = tp.full_state_dict(model)
    raises_everywhere(ValueError, "expected one model in .* Give the path of fusedtp.json", lambda: loaded(folder))
    identical(tp.full_state_dict(model), before)
    if not lora:
        identical(loaded(folder / "model.safetensors"), tp.full_state_dict(new))
    identical(loaded(folder / "fusedtp.json"), tp.full_state_dict(old))

    tp.save(folder, model := make(), adamw(model))  # now the checkpoint is the newer one
    expected = tp.full_state_dict(model)
    model = make()
    identical(loaded(folder), expected)
    copy.deepcopy(model).bfloat16().save_pretrained(folder, max_shard_size="10KB")  # the same model, rounded
    model = make()
    identical(loaded(folder, adamw(model)), expected)


def test_a_copy_does_not_make_newer_safetensors_look_older(tmp_path):
    tp.save(tmp_path, model := tiny("llama"))
    tiny("llama").save_pretrained(tmp_path)
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(ValueError, match="expected one model"):
        tp.load(tmp_path, model)


def test_a_single_file_comes_before_an_index_as_it_does_for_transformers(tmp_path):
    (old := tiny("llama")).save_pretrained(tmp_path, max_shard_size="10KB")
    tiny("llama").save_pretrained(tmp_path / "new")
    (tmp_path / "new" / "model.safetensors").rename(tmp_path / "model.safetensors")
    tp.load(tmp_path, model := tiny("llama"))
    identical(state_of(model), Auto.from_pretrained(tmp_path).state_dict())
    tp.load(tmp_path / "model.safetensors.index.json", model)
    identical(state_of(model), state_of(old))


@on_grids("1d-2")
def test_a_head_that_differs_from_the_table_is_not_dropped(grid, tmp_path):
    dense = tiny("llama", tie_word_embeddings=False)
    dense.lm_head.weight.data.copy_(dense.model.embed_tokens.weight)
    on_first_rank(lambda: dense.save_pretrained(tmp_path / "equal"))
    equal = copy.deepcopy(state_of(dense))
    dense.lm_head.weight.data[-1, -1] += 1  # in the last rank's block
    on_first_rank(lambda: dense.save_pretrained(tmp_path / "trained"))

    tied = on_meta(tiny("llama").config, grid)
    raises_everywhere(ValueError, "tie_word_embeddings = False", lambda: tp.load(tmp_path / "trained", tied))
    assert tied.lm_head.weight.is_meta
    tp.load(tmp_path / "equal", tied)
    identical(tp.full_state_dict(tied), equal)
    tp.load(tmp_path / "trained", untied := on_meta(dense.config, grid))
    identical(tp.full_state_dict(untied), state_of(dense))


@on_grids("1d-2")
def test_the_settings_for_generate_travel_with_the_weights(grid, tmp_path):
    def settings(name):
        return json.loads((tmp_path / name / "generation_config.json").read_text())

    dense = tiny("llama", eos_token_id=2)
    dense.generation_config = transformers.GenerationConfig(eos_token_id=[2, 7, 9], do_sample=True, temperature=0.6)
    on_first_rank(lambda: dense.save_pretrained(tmp_path / "in"))
    for source in ("in", "checkpoint"):
        tp.load(tmp_path / source, model := on_meta(dense.config, grid))
        tp.save(tmp_path / "checkpoint", model)
        model.save_pretrained(tmp_path / "out")
        assert settings("out") == settings("in")
    model = on_meta(dense.config, grid)
    model.generation_config.max_new_tokens = 5
    tp.load(tmp_path / "in", model)
    assert (model.generation_config.max_new_tokens, model.generation_config.eos_token_id) == (5, [2, 7, 9])
    on_first_rank(lambda: flip(next(tmp_path.glob("checkpoint/*/generation_config.json")), 200))
    raises_everywhere(
        ValueError, r"generation_config\.json is damaged", lambda: tp.load(tmp_path / "checkpoint", model)
    )


@on_grids("1d-2")
def test_an_upload_starts_once_the_export_is_whole(grid, tmp_path):
    model = tp.parallelize(tiny("llama"), grid)
    with mock.patch("transformers.modeling_utils.hf_api") as api:
        api().create_repo.side_effect = ConnectionError("no network")
        raises_everywhere(OSError, "no network", lambda: model.save_pretrained(tmp_path / "name", push_to_hub=True))
    assert dist.get_rank() or api().create_repo.call_args.args == ("name",)
    identical(Auto.from_pretrained(tmp_path / "name").state_dict(), tp.full_state_dict(model))


# Modes


@on_grids("1d-2")
@pytest.mark.parametrize("kind", ["save_pretrained", "save", "trainer"])
@isolated
def test_a_save_keeps_private_files_private(grid, kind, tmp_path):
    def modes():
        return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}

    model, sizes = tp.parallelize(tiny("llama"), grid), ["10KB", "20KB"]
    save = {
        "save_pretrained": lambda: model.save_pretrained(tmp_path, max_shard_size=sizes.pop()),
        "save": lambda: tp.save(tmp_path, model),
        "trainer": lambda: fixtures_trainer(grid, tmp_path, max_steps=1).train(),
    }[kind]
    save()
    on_first_rank(lambda: [path.chmod(0o700 if path.is_dir() else 0o600) for path in tmp_path.rglob("*")])
    before = on_first_rank(modes)
    save()
    assert modes() == before


def test_a_resume_finishes_a_replacement_that_an_earlier_release_left(tmp_path):
    """Earlier releases gave a trainer's new checkpoint the old one's permissions only after they had finished it."""
    new = shutil.copytree(TRAINER_FIXTURES[2], tmp_path / "checkpoint-2")
    old = shutil.copytree(TRAINER_FIXTURES[1], tmp_path / f".earlier-checkpoint-2-{'0' * 16}")
    (old / "notes").touch()
    (old / "fusedtp-trainer.json").touch()
    for path in old.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    expected = contents(new) | {"notes": b""}
    assert checkpoints.last_whole(tmp_path) == (str(new), [])
    assert list(tmp_path.iterdir()) == [new] and contents(new) == expected
    assert {stat.S_IMODE(path.stat().st_mode) for path in new.rglob("*")} == {0o700, 0o600}


# Code in a checkpoint


class MakesAFolder:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


def refit_checksums(folder, name):
    manifest = json.loads((folder / "fusedtp.json").read_text())
    file = folder / manifest["data"] / name
    manifest["records"][name] = files.records_of(file)
    del manifest["crc32"]
    (folder / "fusedtp.json").write_bytes(files.sealed(manifest))


@pytest.mark.parametrize("where", ["metadata", "entry", "extras"])
def test_load_runs_no_code_from_a_checkpoint(where, tmp_path):
    folder, call = shutil.copytree(FIXTURES[2], tmp_path / "run"), MakesAFolder(tmp_path / "made")
    (data,) = folder.glob("data-*")
    metadata, name = FileSystemReader(data).read_metadata(), "extras.pt" if where == "extras" else ".metadata"
    if where == "extras":
        torch.save(call, data / name)
    else:
        if where == "entry":  # torch would unpickle the data of an entry that is no tensor
            entry, entry.size = BytesStorageMetadata(), metadata.state_dict_metadata["model/0.bias"].size
            metadata.state_dict_metadata["model/0.bias"] = entry
        (data / name).write_bytes(pickle.dumps(metadata if where == "entry" else call))
    refit_checksums(folder, name)
    reason = {"metadata": "got os.makedirs", "entry": "expected only tensors", "extras": "more than tensors"}[where]
    with pytest.raises(ValueError, match=f"{name} is damaged.*{reason}"):
        tp.load(folder, small())
    assert not call.path.exists()


# Trainer's checkpoints


@pytest.mark.cpu  # Transformers looks for a GPU's generator in the files
@on_grids("1d-2", soak("one"))
@pytest.mark.parametrize("number", TRAINER_FIXTURES)
@isolated
def test_the_released_trainer_formats_resume(grid, number, tmp_path):
    (straight := fixtures_trainer(grid, tmp_path / "straight", save_strategy="no")).train()
    on_first_rank(lambda: shutil.copytree(TRAINER_FIXTURES[number], tmp_path / "run" / "checkpoint-2"))
    resumed, steps = fixtures_trainer(grid, tmp_path / "run", save_strategy="no"), []
    resumed.model.register_forward_hook(lambda *_: steps.append(resumed.state.global_step))
    resumed.train(resume_from_checkpoint=True)
    assert steps == [2, 3]
    actual, expected = ((history(each)[:4], tp.full_state_dict(each.model)) for each in (resumed, straight))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@on_grids("1d-2")
@isolated
def test_a_resume_refuses_each_damaged_file_by_name(grid, tmp_path):
    def with_scaler(**options):
        trainer = fixtures_trainer(grid, tmp_path, **options)
        trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE, enabled=False)
        return trainer

    with_scaler(max_steps=2).train()
    trainer, folder = with_scaler(), tmp_path / "checkpoint-2"
    before, saved = tp.full_state_dict(trainer.model), on_first_rank(lambda: contents(folder))
    names = "scheduler.pt", "scaler.pt", "rng_state_0.pth", "rng_state_1.pth", "trainer_state.json"
    for file in (folder / name for name in (*names, "fusedtp-trainer.json")):
        damages = [lambda: flip(file, 4 * file.stat().st_size), lambda: os.truncate(file, 100)]
        for damage in damages + [file.unlink] * (file.name in names[:4]):
            on_first_rank(damage)
            raises_everywhere(ValueError, file.name, lambda: trainer.train(resume_from_checkpoint=True))
            on_first_rank(lambda: file.write_bytes(saved[file.name]))
    identical(tp.full_state_dict(trainer.model), before)
    assert trainer.train(resume_from_checkpoint=True).global_step == 4


@on_grids("1d-2")
@isolated
def test_a_resume_without_checksums_runs_no_code_and_names_a_cut_file(grid, tmp_path):
    trainer, call = fixtures_trainer(grid, tmp_path), MakesAFolder(tmp_path / "made")
    for name in ("scheduler.pt", "scaler.pt", "rng_state_1.pth"):
        folder = on_first_rank(lambda: shutil.copytree(TRAINER_FIXTURES[1], tmp_path / name))
        for damage in (lambda: torch.save(call, folder / name), lambda: os.truncate(folder / name, 100)):
            on_first_rank(damage)
            raises_everywhere(ValueError, f"{name}/{name} is damaged", lambda: trainer.train(folder))
    assert not call.path.exists()
    on_first_rank(lambda: os.truncate(Path(folder, "trainer_state.json"), 100))
    raises_everywhere(ValueError, "expected a finished checkpoint.*=True", lambda: trainer.train(folder))
