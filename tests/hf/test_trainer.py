"""Trainers on a grid log what Transformers' and TRL's own log for the dense model in one process."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import importlib
import os
import random
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusedtp as tp

from support import DEVICE, ROOT, emulator, from_all, models, on_grids, on_ranks, raises_everywhere, same, soak
from support.trainers import (
    OPTIONS,
    collate,
    history,
    in_one_process,
    isolated,
    outcome,
    same_outcome,
    texts,
    tokenizer,
    trainer_for,
    trl_trainer,
    with_lora,
)

transformers = models.transformers


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def dense_outcome(model, folder, **options):
    options |= {"kind": transformers.Trainer, "use_cpu": True}
    return in_one_process(lambda: outcome(trainer_for(copy.deepcopy(model).cpu(), folder / "dense", **options)))


@functools.cache
def mesh_of(job):
    return init_device_mesh(DEVICE, (2, job.size() // 2), mesh_dim_names=("dp", "tp"))


def on_two_grids(model, job):
    mesh = mesh_of(job)
    tp.parallelize(model, tp.Grid(mesh=mesh["tp"]))
    layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh["dp"])
    return model


# Trainer


@pytest.mark.parametrize(
    ("grid", "family"),
    [
        ("1d-2", "llama"),
        soak("2d-4", "gpt2"),
        *[soak(grid, "llama") for grid in ("one", "1d-3", "1d-2-whole", "2.5d-2x2x2", "3d-1x2x2", "3d-2x3x1")],
    ],
)
@isolated
def test_trainer_logs_what_one_dense_process_does(grid, family, tmp_path):
    """Over two epochs that end in a short batch, with every rank seeded differently."""
    model = models.tiny(family)
    options = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "non_padding"}
    expected = dense_outcome(model, tmp_path, seed=5, **options)
    trainer = trainer_for(tp.parallelize(model, grid, fused_loss=True), tmp_path, seed=5 + dist.get_rank(), **options)
    same_outcome(outcome(trainer), expected)
    assert trainer.get_total_train_batch_size(trainer.args) == 6

    trainer.save_model(tmp_path / "export")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    same(torch.tensor(trainer.predict(texts(5)).predictions), dense(**collate(texts(5))).logits, 1e-5)


@on_grids("1d-2")
@pytest.mark.parametrize(
    "options",
    [
        {"rows": Stream(texts(16)), "evaluated": Stream(texts(7)), "neftune_noise_alpha": 5 * (DEVICE == "cpu")},
        soak({"label_smoothing_factor": 0.1, "max_grad_norm": 0, "optim": "adamw_torch"}),
        soak({"gradient_checkpointing": True, "train_sampling_strategy": "group_by_length", "optim": "sgd"}),
        soak({"dataloader_drop_last": True, "average_tokens_across_devices": False, "optim": "adagrad"}),
        soak({"accelerator_config": {"use_seedable_sampler": False}, "eval_on_start": True, "optim": "rmsprop"}),
    ],
    ids=["streams", "smoothing", "checkpointing", "drop_last", "unseeded"],
)
@isolated
def test_options(grid, options, tmp_path):
    model = models.tiny("llama")
    expected = dense_outcome(model, tmp_path, seed=0, **options)
    same_outcome(outcome(trainer_for(tp.parallelize(model, grid), tmp_path, seed=dist.get_rank(), **options)), expected)


@on_grids("1d-2")
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
@isolated
def test_mixed_precision(grid, precision, tmp_path):
    model, seen = models.tiny("llama").float(), set()
    expected = dense_outcome(model, tmp_path, max_steps=2)[0]
    tp.parallelize(model, grid).model.layers[0].mlp.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    actual = outcome(trainer_for(model, tmp_path, max_steps=2, **{precision: True}))[0]
    assert seen == {torch.bfloat16 if precision == "bf16" else torch.float16}
    for step, name in ((0, "loss"), (0, "grad_norm"), (1, "loss"), (1, "grad_norm"), (-1, "eval_loss")):
        assert actual[step][name] == pytest.approx(expected[step][name], rel=4 * torch.finfo(*seen).eps)


@on_grids("1d-2")
@isolated
def test_a_loss_on_split_logits(grid, tmp_path):
    model = models.tiny("llama")
    expected = dense_outcome(model, tmp_path, prediction_loss_only=True)
    tp.parallelize(model, grid, gather_logits="dtensor")
    same_outcome(outcome(trainer_for(model, tmp_path, prediction_loss_only=True)), expected)


@on_grids("1d-2")
@isolated
def test_ranks_share_a_batch_that_no_seed_decides_and_the_error_of_one(grid, tmp_path):
    trainer = trainer_for(tp.parallelize(models.tiny("llama"), grid), tmp_path, remove_unused_columns=False)
    trainer.data_collator = lambda rows: {"noise": torch.tensor(list(os.urandom(8))), "name": os.urandom(8).hex()}
    batches = [(batch["noise"].tolist(), batch["name"]) for batch in trainer.get_train_dataloader()]
    assert len(batches) == 6 and from_all(batches) == [batches] * 2
    trainer.data_collator = lambda rows: rows[0]["no such column"]
    with pytest.raises((KeyError, RuntimeError), match="no such column"):
        trainer.train()


@on_grids("1d-2")
@isolated
def test_a_collator_and_a_loss_that_draw_from_pythons_and_numpys_generators(grid, tmp_path):
    class Weighted(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.data_collator = lambda rows: (random.random(), np.random.rand(), collate(rows))[2]

        def compute_loss(self, *args, **kwargs):
            result, weight = super().compute_loss(*args, **kwargs), random.random() + np.random.rand()
            return (weight * result[0], result[1]) if isinstance(result, tuple) else weight * result

    model, options = models.tiny("llama"), {"max_steps": 2, "use_cpu": True}
    expected = in_one_process(lambda: outcome(trainer_for(copy.deepcopy(model).cpu(), tmp_path, Weighted, **options)))
    kind = type("Mixed", (tp.hf.TrainerMixin, Weighted), {})
    same_outcome(outcome(trainer_for(tp.parallelize(model, grid), tmp_path, kind, max_steps=2)), expected)


@on_grids("1d-2")
@pytest.mark.parametrize("steering", [0, soak(1)])
@isolated
def test_a_callback_on_one_rank_steers_all(grid, steering, tmp_path):
    """Each wish leads to the next: a log, an evaluation, a save, the end of that epoch, and later a stop."""

    class Steer(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_log = state.global_step == 1

        def on_log(self, args, state, control, logs, **kwargs):
            control.should_evaluate |= "loss" in logs

        def on_evaluate(self, args, state, control, **kwargs):
            control.should_save = True

        def on_save(self, args, state, control, **kwargs):
            control.should_epoch_stop = True

        def on_substep_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 2

    def run(model, folder, steers, **options):
        trainer = trainer_for(model, folder, max_steps=6, logging_strategy="no", **options)
        if steers:
            trainer.add_callback(Steer)
        trainer.train()
        assert trainer.state.global_step == 2 and [path.name for path in folder.iterdir()] == ["checkpoint-1"]
        return history(trainer), tp.full_state_dict(model)

    model, dense = models.tiny("llama"), {"kind": transformers.Trainer, "use_cpu": True}
    expected = in_one_process(lambda: run(copy.deepcopy(model).cpu(), tmp_path / "dense", True, **dense))
    same_outcome(run(tp.parallelize(model, grid), tmp_path / "ours", dist.get_rank() == steering), expected)


@on_grids("1d-2")
@isolated
def test_the_first_ranks_metrics_choose_the_checkpoints_and_the_rate(grid, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best", "metric_for_best_model": "score"}
    options |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"mode": "max", "patience": 0}}
    trainer = trainer_for(tp.parallelize(models.tiny("llama"), grid), tmp_path, max_steps=2, **options)
    trainer.compute_metrics = lambda _: {"score": trainer.state.global_step * (-1) ** dist.get_rank()}
    trainer.train()
    assert (trainer.state.best_global_step, trainer.optimizer.param_groups[0]["lr"]) == (2, OPTIONS["learning_rate"])


@on_ranks(2, 4)
@isolated
def test_prompts_are_split_among_grids(group, tmp_path):
    model, grids = models.tiny("llama"), group.size() // 2
    model = on_two_grids(model, group) if grids > 1 else tp.parallelize(model, tp.Grid())
    accelerator, parts = trainer_for(model, tmp_path).accelerator, []
    for padding in (False, True):
        with accelerator.split_between_processes(["a", "b", "c"], apply_padding=padding) as part:
            parts.append("".join(part))
    assert parts == (["abc", "abc"] if grids == 1 else [["ab", "ab"], ["c", "cc"]][group.rank() // 2])


# Checkpoints


def check_resume(make, folder, **options):
    """`make()` gives the parallelized model anew."""
    options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "warmup_steps": 1, **options}
    straight = outcome(trainer_for(make(), folder / "straight", **options))
    torch.manual_seed(7)
    trainer = trainer_for(make(), folder / "resumed", **options)
    resumed = outcome(trainer, resume_from_checkpoint=folder / "straight" / "checkpoint-3")
    assert resumed[0][:6] == straight[0][:6] and resumed[0][-1] == straight[0][-1]
    torch.testing.assert_close(resumed[1], straight[1], rtol=0, atol=0)
    return trainer


@pytest.mark.parametrize(
    ("grid", "rows"),
    [("1d-2", texts(22)), soak("1d-2", Stream(texts(40))), soak("1d-2", texts(16)), soak("3d-1x2x2", texts(22))],
    ids=["mid_epoch", "stream", "between_epochs", "3d"],
)
@isolated
def test_three_steps_a_resume_and_three_more_equal_six(grid, rows, tmp_path):
    model = models.tiny("gpt2", resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1 * (DEVICE == "cpu"))
    check_resume(lambda: tp.parallelize(copy.deepcopy(model), grid), tmp_path, rows=rows)


@on_grids("1d-2")
@pytest.mark.parametrize("only_model", [False, soak(True)])
@isolated
def test_the_best_checkpoint_is_kept_and_loaded(grid, only_model, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    model = tp.parallelize(models.tiny("llama"), grid)
    trainer = trainer_for(model, tmp_path, evaluated=texts(16), save_only_model=only_model, **options)
    losses = [entry["eval_loss"] for entry in outcome(trainer)[0] if "eval_loss" in entry]
    assert losses[0] > losses[1] > losses[2] and losses[3] == losses[0]
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


@on_grids("1d-2")
@isolated
def test_lora(grid, tmp_path):
    import peft

    base = models.tiny("llama")
    model = with_lora(copy.deepcopy(base))
    expected = dense_outcome(model, tmp_path, max_steps=6, warmup_steps=1)
    trainer = check_resume(lambda: tp.parallelize(copy.deepcopy(model), grid), tmp_path)
    same_outcome((history(trainer)[:6], tp.full_state_dict(trainer.model)), (expected[0][:6], expected[1]))

    folder = tmp_path / "resumed" / "checkpoint-6"
    stored = torch.distributed.checkpoint.FileSystemReader(*folder.glob("data-*")).read_metadata().state_dict_metadata
    assert stored and all("lora_" in key for key in stored)
    inputs = models.batch()
    loaded = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")  # or every rank reads onto GPU 0
    same(loaded(**inputs).logits, trainer.model(**inputs).logits, 1e-5)


# Data parallelism


@on_ranks(4)
@pytest.mark.parametrize("source", [list, soak(Stream)])
@isolated
def test_two_grids_equal_one_process_with_twice_the_batch(group, source, tmp_path):
    """The 7 evaluated samples leave one grid a short batch and the other none."""
    model, options = models.tiny("llama"), {"rows": source(texts(24)), "evaluated": source(texts(7)), "max_steps": 3}
    options["include_num_input_tokens_seen"] = "all"
    expected = dense_outcome(model, tmp_path, seed=0, per_device_train_batch_size=6, **options)
    trainer = trainer_for(on_two_grids(model, group), tmp_path, seed=group.rank(), **options)
    trainer.evaluate()  # the optimizer must still get the sharded parameters
    actual = outcome(trainer)
    for logs in (actual[0], expected[0]):
        del logs[-1]["eval_loss"]  # a mean of the batches' means
    same_outcome(actual, expected)
    assert trainer.accelerator.gather_for_metrics([group.rank() // 2]) == [0, 1]
    assert trainer.accelerator.reduce(torch.tensor(1 + group.rank() // 2, device=DEVICE)) == 3


@on_ranks(4)
@pytest.mark.parametrize(
    "options",
    [soak({"train_sampling_strategy": "group_by_length"}), soak({"rows": Stream(texts(80))})],
    ids=["map", "stream"],
)
@isolated
def test_two_grids_resume(group, options, tmp_path):
    model = models.tiny("llama", vocab_size=40, intermediate_size=24)
    options = {"rows": texts(48), "seed": group.rank(), **options}
    trainer = check_resume(lambda: on_two_grids(copy.deepcopy(model), group), tmp_path, **options)
    read = [row for batch in trainer.get_train_dataloader() for row in batch["input_ids"].tolist()]
    assert sorted({tuple(row) for rows in from_all(read) for row in rows}) == sorted(
        map(tuple, collate(list(options["rows"]))["input_ids"].tolist())
    )
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "resumed" / "checkpoint-6")
    torch.testing.assert_close(dense.state_dict(), tp.full_state_dict(trainer.model), rtol=0, atol=0)


@on_ranks(4)
@isolated
def test_each_grid_reads_a_stream_as_a_dense_process_does(group, tmp_path):
    import datasets

    model = on_two_grids(models.tiny("llama"), group)
    for dispatches in (None, False):
        options = {"rows": Stream(texts(12)), "accelerator_config": {"dispatch_batches": dispatches}}
        loader = trainer_for(model, tmp_path, **options).get_train_dataloader()
        torch.manual_seed(0)
        assert len([batch for batch in loader]) == 2
        drawn = torch.get_rng_state()
        torch.manual_seed(0)
        iter(torch.utils.data.DataLoader([0]))
        assert torch.equal(drawn, torch.get_rng_state())
    options["rows"] = datasets.Dataset.from_list(texts(18)).to_iterable_dataset(3)
    loader = trainer_for(model, tmp_path, **options).get_train_dataloader()
    raises_everywhere(ValueError, "some grids have run out", lambda: [batch for batch in loader])


@on_ranks(4)
@isolated
def test_two_grids_refuse_to_drift_apart(group, tmp_path):
    model = tp.parallelize(models.tiny("llama"), tp.Grid(mesh=mesh_of(group)["tp"]))
    raises_everywhere(ValueError, "a model of its own.*fully_shard", trainer_for(model, tmp_path).train)
    uneven = functools.partial(trainer_for, model, tmp_path, accelerator_config={"even_batches": False})
    raises_everywhere(ValueError, "even_batches=True, got False and False", uneven)


# TRL


def check_trl(method, model, convert, folder, reference=None, dense_options=None, **options):
    def run(convert, options, mixed):
        arguments = {"ref_model": convert(copy.deepcopy(reference))} if reference else {}
        return outcome(trl_trainer(method, convert(copy.deepcopy(model)), folder, options, mixed, **arguments))

    dense_options = options | {"use_cpu": True, "save_strategy": "no"} | (dense_options or {})
    expected = in_one_process(lambda: run(torch.nn.Module.cpu, dense_options, False))
    assert {"entropy", "mean_token_accuracy", "num_tokens"} < set(expected[0][0])
    with mock.patch("trl.trainer.utils._ChunkedLogProbFunction", None):  # which takes the whole head
        same_outcome(run(convert, options, True), expected)


@pytest.mark.parametrize(
    ("grid", "lora", "options"),
    [
        ("1d-2", False, {"save_strategy": "steps"}),
        soak("1d-2", True, {"loss_type": "dft", "save_strategy": "steps"}),
        soak("1d-2", False, {"packing": True, "max_length": 16, "gradient_checkpointing": False}),
        soak("2d-4", False, {}),
        soak("3d-1x2x2", True, {}),
    ],
)
@isolated
def test_sft(grid, lora, options, tmp_path):
    model = with_lora(models.tiny("llama")) if lora else models.tiny("llama")
    check_trl("SFT", model, lambda model: tp.parallelize(model, grid, fused_loss=not lora), tmp_path, **options)


@on_grids("1d-2")
@pytest.mark.parametrize("family", [soak("gemma2"), "mixtral"])
@isolated
def test_sft_of_other_families(grid, family, tmp_path):
    options = {"output_router_logits": True, "experts_implementation": "eager"} if family == "mixtral" else {}
    check_trl("SFT", models.tiny(family, **options), lambda model: tp.parallelize(model, grid), tmp_path)


@on_grids("1d-2")
@isolated
def test_sft_resumes(grid, tmp_path):
    model, options = models.tiny("llama"), {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}

    def run(name, **arguments):
        trainer = trl_trainer("SFT", tp.parallelize(copy.deepcopy(model), grid), tmp_path / name, options)
        logs, state = outcome(trainer, **arguments)
        return [[entry[key] for key in ("loss", "grad_norm", "mean_token_accuracy")] for entry in logs[:6]], state

    straight = run("straight")
    resumed = run("resumed", resume_from_checkpoint=tmp_path / "straight" / "checkpoint-3")
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


@pytest.mark.parametrize(("grid", "lora"), [soak("1d-2", False), ("1d-2", True), soak("2d-4", False)])
@isolated
def test_dpo(grid, lora, tmp_path):
    """TRL turns dropout off."""
    if lora:
        model, options = with_lora(models.tiny("llama"), lora_dropout=0.5), {"save_strategy": "steps"}
        options["use_weighting"] = True
    else:
        model = models.tiny("gpt2", resid_pdrop=0.5)
        options = {"reference": models.tiny("gpt2"), "sync_ref_model": True, "ref_model_sync_steps": 2}
    check_trl("DPO", model, lambda model: tp.parallelize(model, grid), tmp_path, **options)


@on_grids("1d-2")
@isolated
def test_dpo_fills_a_reference_adapter_that_the_model_has_already(grid, tmp_path):
    def convert(model):
        model.add_adapter("ref", model.peft_config["default"])
        return tp.parallelize(model, grid)

    check_trl("DPO", model := with_lora(models.tiny("llama")), convert, tmp_path)
    model.add_adapter("ref", dataclasses.replace(model.peft_config["default"], lora_alpha=99))
    tp.parallelize(model, grid)
    raises_everywhere(ValueError, "'ref' .* got another lora_alpha", lambda: trl_trainer("DPO", model, tmp_path, {}))


@pytest.mark.soak
@on_ranks(4)
@pytest.mark.parametrize(("method", "lora"), [("SFT", False), ("SFT", True), ("DPO", False), ("DPO", True)])
@isolated
def test_trl_on_two_grids(group, method, lora, tmp_path):
    model = with_lora(models.tiny("llama")) if lora else models.tiny("llama")
    reference = models.tiny("llama") if (method, lora) == ("DPO", False) else None
    twice = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6}
    convert = functools.partial(on_two_grids, job=group)
    check_trl(method, model, convert, tmp_path, reference, twice, pad_to_multiple_of=20)


@pytest.mark.soak
@on_ranks(4)
@isolated
def test_trl_with_the_head_as_a_unit_of_fully_shard(group, tmp_path):
    def convert(model):
        tp.parallelize(model, tp.Grid(mesh=mesh_of(group)["tp"]))
        fully_shard(model.lm_head, mesh=mesh_of(group)["dp"], reshard_after_forward=True)
        return fully_shard(model, mesh=mesh_of(group)["dp"])

    twice = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6}
    check_trl("SFT", models.tiny("mistral"), convert, tmp_path, None, twice, pad_to_multiple_of=20)


@emulator.lacks("Triton")
@on_grids("1d-2")
@isolated
def test_trl_keeps_its_own_way_with_a_hook_or_a_wrapper_on_the_head(grid, tmp_path):
    trainer = trl_trainer("SFT", tp.parallelize(models.tiny("llama"), grid), tmp_path, {})
    expected = trainer.evaluate()["eval_loss"]
    if dist.get_rank():
        trainer.model.lm_head.register_forward_hook(print)
    with pytest.warns(UserWarning, match="TRL gathers the head's weight"):
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    model = tp.parallelize(models.tiny("mistral"), grid)
    model.lm_head = checkpoint_wrapper(model.lm_head)
    with pytest.warns(UserWarning, match="TRL gathers the head's weight"):
        trl_trainer("SFT", model, tmp_path, {"max_steps": 1}).train()


# The manual and the examples


@on_ranks(2)
@isolated
def test_the_manuals_trainer_and_plain_loader(group, tmp_path):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            ids = torch.randint(2, models.VOCABULARY, (5,)).index_fill(0, torch.tensor(0), index)
            return {"input_ids": ids, "labels": ids}

    in_one_process(lambda: models.tiny("llama").save_pretrained(tmp_path / "tiny"))
    trainer, loop = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "trainer.md").read_text(), re.S | re.M)
    names, seen = {"name": tmp_path / "tiny", "dataset": Noisy()}, []
    with contextlib.chdir(tmp_path):
        exec(trainer, names)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    torch.testing.assert_close(saved.state_dict(), tp.full_state_dict(names["model"]), rtol=0, atol=0)

    names["model"].register_forward_pre_hook(lambda *call: seen.extend(call[2]["input_ids"].tolist()), with_kwargs=True)
    torch.manual_seed(group.rank())
    exec(loop, names)
    order = [row[0] for row in seen]
    assert from_all(seen) == [seen] * 2
    assert order[:6] != order[6:] and sorted(order[:6]) == sorted(order[6:]) == list(range(6))


@on_ranks(2)
@pytest.mark.parametrize(("name", "lora"), [("sft", 0), soak("dpo", 4), soak("sft", 4), soak("dpo", 0), ("grpo", 0)])
@isolated
def test_examples(group, name, lora, tmp_path):
    import questions

    words = sorted({word for row in questions.QUESTIONS for text in row for word in text.split()} | set("3456789"))
    model = models.tiny("llama", vocab_size=len(words) + 2, max_position_embeddings=128).float()
    in_one_process(lambda: [bool(each.save_pretrained(tmp_path / "tiny")) for each in (model, tokenizer(words))])
    options = {
        "grid": "1d",
        "ranks": None,
        "depth": 1,
        "steps": 2,
        "batch": 8,
        "lr": 1e-2,
        "dtype": "float32",
        "lora": lora,
    }
    folders = {"model": str(tmp_path / "tiny"), "output": str(tmp_path / "trained")}
    importlib.import_module(name).train(argparse.Namespace(**options, **folders))
    trained, inputs = transformers.AutoModelForCausalLM.from_pretrained(folders["output"]).to(DEVICE), models.batch()
    assert 1e-3 < (trained(**inputs).logits - model(**inputs).logits).abs().mean() < 1


@pytest.mark.soak
@pytest.mark.cpu
@on_ranks(2)
@isolated
def test_the_grpo_example_raises_a_pretrained_models_reward(group, tmp_path):
    import grpo

    options = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "grid": "1d", "ranks": None, "depth": 1, "lora": 0}
    with contextlib.chdir(tmp_path):
        before, after = grpo.train(argparse.Namespace(**options, **grpo.DEFAULTS, dtype="float32", output=None))
    assert after > before + 0.2


# Refusals


@on_grids("1d-2")
@isolated
def test_refusals(grid, tmp_path):
    import accelerate

    def refused(match, model, **options):
        raises_everywhere(ValueError, match, lambda: trainer_for(model, tmp_path, **options).train())

    model = tp.parallelize(models.tiny("llama"), grid)
    refused("fusedtp.hf.TrainerMixin", model, kind=transformers.Trainer)
    refused("through fusedtp.parallelize, got a dense LlamaForCausalLM", models.tiny("llama"))
    refused("auto_find_batch_size to be off.*on rank 1", model, auto_find_batch_size=dist.get_rank() == 1)
    refused("disagree on max_steps", model, max_steps=1 + dist.get_rank())
    refused("expected optim to be one of .* got 'adafactor'", model, optim="adafactor")
    refused("got 'batch_rebalance'", model, train_sampling_strategy="batch_rebalance")
    if DEVICE == "cpu":
        refused("for 2 processes.*got 1.*use_cpu=True", model, use_cpu=False)

    trainer = trainer_for(model, tmp_path, max_steps=1, save_strategy="steps", save_only_model=True)
    trainer.train()
    raises_everywhere(ValueError, "lacks fusedtp.json", lambda: trainer.train(resume_from_checkpoint=True))
    raises_everywhere(ValueError, "no prepare", lambda: accelerate.Accelerator(cpu=DEVICE == "cpu").prepare(model))
    model.value = torch.nn.Linear(2, 1, device=DEVICE)
    refused(r"got the plain value.weight.*plan={}", model)


@on_grids("1d-2")
@isolated
def test_refusals_with_trl(grid, tmp_path):
    import peft

    def refused(match, method, model, options=None, **arguments):
        raises_everywhere(ValueError, match, lambda: trl_trainer(method, model, tmp_path, options or {}, **arguments))

    model = tp.parallelize(models.tiny("llama"), grid)
    stock = trl_trainer("SFT", model, tmp_path, {}, mixed=False)
    raises_everywhere(ValueError, "fusedtp.hf.TrainerMixin", stock.train)
    refused("Pass it to fusedtp.from_pretrained", "SFT", model, peft_config=peft.LoraConfig())
    refused("precompute_ref_log_probs to be off", "DPO", model, {"precompute_ref_log_probs": True})
    refused("got a dense tensor", "DPO", model, {"sync_ref_model": True}, ref_model=models.tiny("llama"))


@pytest.mark.cpu
@pytest.mark.background
def test_the_trainer_is_imported_on_first_use():
    source = "import sys, fusedtp; assert not {'transformers', 'accelerate'} & set(sys.modules); fusedtp.hf.Trainer"
    subprocess.run([sys.executable, "-c", source], cwd=ROOT, check=True)
