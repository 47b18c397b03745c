"""TRL's GRPO, RLOO, KTO, reward and distillation trainers log on a grid what they log for the dense model."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import gather
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedtp as tp

from support import DEVICE, ROOT, from_all, models, on_grids, on_ranks, raises_everywhere, soak
from support.post_training import arguments_of, check, dense, grids_of_two, on, sampling_on_the_cpu, stored
from support.trainers import (
    in_one_process,
    isolated,
    noisy_reward,
    outcome,
    same_outcome,
    tokenizer,
    trl_trainer,
    with_lora,
)

transformers = models.transformers
SCORER = transformers.AutoModelForSequenceClassification


class NoWholeVocabulary(TorchDispatchMode):
    """Fails if an operator makes a plain tensor with a dimension of the vocabulary's size: logits, or a head."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in tree_leaves(result):
            assert type(each) is not torch.Tensor or each.dim() < 2 or models.VOCABULARY not in each.shape, function
        return result


def is_sharded(model):
    return all(isinstance(parameter, DTensor) for parameter in model.parameters())


# One grid


@pytest.mark.parametrize(
    ("grid", "method", "options"),
    [
        ("1d-2", "GRPO", {"beta": 0.1, "temperature": 0.8, "entropy_coef": 0.01, "log_completions": True}),
        ("1d-2", "RLOO", {"beta": 0.1, "temperature": 1.3}),
        soak("1d-2", "GRPO", {"num_iterations": 2, "top_entropy_quantile": 0.5, "max_steps": 4, "top_k": 9}),
        soak("1d-2", "GRPO", {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1, "loss_type": "grpo"}),
        soak("1d-3", "GRPO", {"gradient_checkpointing": False}),
        soak("2d-4", "GRPO", {"beta": 0.1}),
        soak("3d-1x2x2", "RLOO", {"beta": 0.1}),
    ],
)
@isolated
def test_grpo_and_rloo(grid, method, options, tmp_path):
    name, calls = stored(tmp_path / "model"), []

    def reward(**batch):
        calls.append(dist.get_rank())
        return noisy_reward(**batch)

    def make(convert):
        calls.clear()
        return convert(dense(name)), {"reward_funcs": reward}

    trainer = check(method, tmp_path, make, on(grid), **options)
    generations = options.get("max_steps", 3) // options.get("num_iterations", 1) + 2  # evaluation has two batches
    assert calls == [0] * generations * (dist.get_rank() == 0)
    assert is_sharded(trainer.ref_model) if "beta" in options else trainer.ref_model is None
    assert len(trainer._logs["prompt"]) == len(trainer._logs["extra"]["tokens"]) == 8


@on_grids("1d-2")
@pytest.mark.parametrize("method", ["GRPO", soak("RLOO")])
@isolated
def test_reward_models_and_lora(grid, method, tmp_path):
    """The reward models are parallelized, dense, and given by name. A fourth reward is a coroutine."""
    name, scorer = stored(tmp_path / "model"), stored(tmp_path / "scorer", model_class=SCORER, num_labels=1)

    async def later(completion_ids, **others):
        return [len(ids) or None for ids in completion_ids]

    def make(convert):
        rewards = [convert(dense(scorer, SCORER)), later, dense(scorer, SCORER), scorer]
        arguments = {"reward_funcs": rewards, "reward_processing_classes": [tokenizer(), None, tokenizer(), None]}
        return convert(with_lora(dense(name))), arguments

    trainer = check(method, tmp_path, make, on(grid), beta=0.1, reward_weights=[1, 0.1, 2, -0.5], max_steps=2)
    assert [is_sharded(trainer.reward_funcs[index]) for index in (0, 2, 3)] == [True, False, True]


@pytest.mark.soak
@on_grids("1d-2")
@isolated
def test_grpo_on_a_stream(grid, tmp_path):
    import datasets

    name, rows = stored(tmp_path / "model"), datasets.Dataset.from_dict({"prompt": [f"{n} 3" for n in range(2, 7)]})
    streams = {"train_dataset": rows.to_iterable_dataset(), "eval_dataset": rows.to_iterable_dataset()}
    check("GRPO", tmp_path, lambda convert: (convert(dense(name)), {"reward_funcs": noisy_reward} | streams), on(grid))


@pytest.mark.parametrize(("grid", "lora"), [("1d-2", False), soak("1d-2", True), soak("2d-4", False)])
@isolated
def test_kto(grid, lora, tmp_path):
    name = stored(tmp_path / "model")

    def make(convert):
        return convert(with_lora(dense(name)) if lora else dense(name)), {}

    trainer = check("KTO", tmp_path, make, on(grid))
    assert trainer.ref_model is None if lora else is_sharded(trainer.ref_model)


@pytest.mark.parametrize(("grid", "family"), [("1d-2", "llama"), soak("2d-4", "llama"), soak("1d-2", "gpt2")])
@isolated
def test_reward_trainer(grid, family, tmp_path):
    name = stored(tmp_path / "model", family, SCORER, num_labels=1)
    options = {"center_rewards_coefficient": 0.1}
    check("Reward", tmp_path, lambda convert: (convert(dense(name, SCORER)), {}), on(grid), **options)


@pytest.mark.parametrize(
    ("grid", "student", "teacher", "options"),
    [
        ("1d-2", "llama", "by name", {"beta": 0.3, "temperature": 0.8}),
        soak("1d-2", "granite", "dense", {"beta": 0.0, "temperature": 1.5}),
        soak("1d-2", "lora", "parallelized", {"beta": 1.0}),
        soak("1d-3", "granite", "several", {"beta": 0.5}),
        soak("2d-4", "llama", "parallelized", {"beta": 0.5}),
        soak("3d-1x2x2", "llama", "dense", {"beta": 1.0}),
    ],
)
@isolated
def test_distillation(grid, student, teacher, options, tmp_path):
    import datasets

    # TRL reads the scale and the cap from the config. Gemma 2 has a cap of its own, and its attention fails in float64.
    transform = {"logits_scaling": 2.0, "final_logit_softcapping": 1.5}
    name = stored(tmp_path / "model", "granite", **transform) if student == "granite" else stored(tmp_path / "model")
    other = stored(tmp_path / "teacher", "granite", heads=12, logits_scaling=0.5, final_logit_softcapping=2.0)

    def make(convert):
        model, arguments = convert(with_lora(dense(name)) if student == "lora" else dense(name)), {}
        if teacher == "several":
            rows = {"prompt": [f"{n} 3" for n in range(2, 26)], "teacher_id": list("abaaaabb" * 3)}
            arguments = dict.fromkeys(["train_dataset", "eval_dataset"], datasets.Dataset.from_dict(rows))
            return model, arguments | {"teacher_model": {"a": convert(dense(other)), "b": dense(name)}}
        kinds = {"by name": lambda: other, "dense": lambda: dense(other), "parallelized": lambda: convert(dense(other))}
        return model, {"teacher_model": kinds[teacher]()}

    trainer = check("Distillation", tmp_path, make, on(grid), **options)
    assert is_sharded(next(iter(trainer.teacher_models.values()))) == (teacher != "dense")


@pytest.mark.cpu
@on_grids("1d-2")
@pytest.mark.parametrize("method", ["GRPO", soak("RLOO"), soak("KTO"), "Distillation"])
@isolated
def test_no_rank_holds_whole_logits_or_a_whole_head(grid, method, tmp_path):
    name, _ = stored(tmp_path / "model"), stored(tmp_path / "teacher")
    trainer = trl_trainer(method, on(grid)(dense(name)), tmp_path, {"max_steps": 1}, **arguments_of(method, tmp_path))
    steps = []

    def watched(step):
        def run(*args, **kwargs):
            steps.append(step.__name__)
            with NoWholeVocabulary():
                return step(*args, **kwargs)

        return run

    trainer.compute_loss, trainer.accelerator.backward = map(
        watched, (trainer.compute_loss, trainer.accelerator.backward)
    )
    trainer.train()
    assert steps == ["compute_loss", "backward"] * 2
    with pytest.raises(AssertionError), NoWholeVocabulary():
        trainer.model(**models.batch())


@pytest.mark.soak
@on_grids("1d-2")
@pytest.mark.parametrize("method", ["GRPO", "Distillation"])
@isolated
def test_mixed_precision_with_trl(grid, method, tmp_path):
    """TRL's default is bf16. The completions are forced, since another rounding would sample other tokens."""
    name, _ = stored(tmp_path / "model"), stored(tmp_path / "teacher")
    options = {"bf16": True, "max_steps": 1, "beta": 0.5, "generation_kwargs": {"sequence_bias": [[[5], 99.0]]}}
    options |= {"entropy_coef": 1.0} if method == "GRPO" else {}

    def run(convert, mixed, **more):
        arguments = arguments_of(method, tmp_path)
        arguments |= {"teacher_model": convert(dense(tmp_path / "teacher").float())} if method != "GRPO" else {}
        trainer = trl_trainer(method, convert(dense(name).float()), tmp_path, options | more, mixed, **arguments)
        trainer.train()
        return [trainer.state.log_history[0][key] for key in ("loss", "grad_norm", "entropy")]

    expected = in_one_process(lambda: run(torch.nn.Module.cpu, False, use_cpu=True))
    assert run(on(grid), True) == pytest.approx(expected, rel=4 * torch.finfo(torch.bfloat16).eps)


# Resuming


def check_resume(method, load, folder, **options):
    """The checkpoint is in the middle of the second epoch."""
    import datasets

    def run(name, **resume):
        arguments = arguments_of(method, folder)
        if method in ("GRPO", "RLOO", "Distillation"):  # three steps an epoch
            count = 3 * (8 if method == "Distillation" else 2) * dist.get_world_size() // 2
            arguments["train_dataset"] = datasets.Dataset.from_dict(
                {"prompt": [f"{n % 35 + 2} 3" for n in range(count)]}
            )
        logs, state = outcome(trl_trainer(method, load(), folder / name, options, **arguments), **resume)
        # TRL's KTO and reward trainers count their tokens from 0 again, as they do for a dense model.
        return [
            {k: v for k, v in entry.items() if "num_tokens" not in k} for entry in logs if "train_loss" not in entry
        ], state

    step = 4 if method in ("GRPO", "RLOO", "Distillation") else 5
    options |= {"max_steps": step + 2, "save_strategy": "steps", "save_steps": step}
    straight = run("straight")
    torch.manual_seed(7)
    resumed = run("resumed", resume_from_checkpoint=str(folder / "straight" / f"checkpoint-{step}"))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


ADAPTIVE = {"beta": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.01}


@on_grids("1d-2")
@pytest.mark.parametrize("method", ["GRPO", soak("RLOO"), soak("KTO"), soak("Reward"), soak("Distillation")])
@isolated
def test_a_resumed_run_is_exact(grid, method, tmp_path):
    kind = SCORER if method == "Reward" else transformers.AutoModelForCausalLM
    name, _ = stored(tmp_path / "model", model_class=kind, num_labels=1), stored(tmp_path / "teacher")
    check_resume(method, lambda: on(grid)(dense(name, kind)), tmp_path, **ADAPTIVE if method == "GRPO" else {})


# Two grids


def in_two_dense_processes(method, folder, options):
    torch.save(options, folder / "options.pt")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("ACCELERATE", "MASTER", "TORCHELASTIC"))}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "support.dense_processes", method, folder]
    subprocess.run(command, env=environment, check=True)
    return torch.load(folder / "expected.pt")


@pytest.mark.soak
@on_ranks(4)
@pytest.mark.parametrize(
    ("method", "shards"), [("GRPO", 0), ("RLOO", 0), ("Distillation", 0), ("GRPO", 1), ("RLOO", 2)]
)
@isolated
def test_two_grids_equal_two_dense_processes(group, method, shards, tmp_path):
    """A prompt's completions lie on both grids. GRPO runs into a second epoch, and RLOO has a sharded reward model.
    With `shards`, the prompts are a stream of so many."""
    name, _ = stored(tmp_path / "model"), stored(tmp_path / "teacher")
    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 3}
    options |= {"max_steps": 2, "max_completion_length": 20, "beta": 0.1, "learning_rate": 1e-3, "shards": shards}
    if method == "GRPO":
        options |= {"max_steps": 10, "sync_ref_model": True, "ref_model_sync_steps": 2, "top_entropy_quantile": 0.9}
    elif method == "RLOO":
        stored(tmp_path / "scorer", model_class=SCORER, num_labels=1)
    expected = from_all(in_two_dense_processes(method, tmp_path, options) if group.rank() == 0 else None)[0]
    model = tp.from_pretrained(name, grids_of_two(group))
    with sampling_on_the_cpu():
        same_outcome(outcome(trl_trainer(method, model, tmp_path, options, **arguments_of(method, tmp_path))), expected)


@pytest.mark.soak
@on_ranks(4)
@isolated
def test_the_reference_model_computes_in_the_precision_of_the_model(group, tmp_path):
    name, policy = stored(tmp_path / "model"), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = tp.from_pretrained(name, grids_of_two(group), mp_policy=policy, dtype=torch.float32)
    trainer = trl_trainer("GRPO", model, tmp_path, {"max_steps": 1, "beta": 0.1}, reward_funcs=noisy_reward)
    trainer.train()
    assert trainer.state.log_history[0]["kl"] == 0 < trainer.state.log_history[0]["grad_norm"]


@on_ranks(4)
@pytest.mark.parametrize("lora", [soak(False), True])
@isolated
def test_grids_that_finish_at_different_lengths(group, lora, tmp_path):
    """Under fully_shard, a grid that has finished must keep gathering weights for the other."""
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    grid, lengths = grids_of_two(group), []
    model = tp.from_pretrained(stored(tmp_path / "model"), grid, peft_config=config)

    def reward(completion_ids, **batch):
        lengths.append(max(map(len, completion_ids)))
        return noisy_reward(completion_ids, **batch)

    bias = {"sequence_bias": [[[1], [3.0, -99.0][grid.index]]]}
    options = {"generation_kwargs": bias, "max_steps": 2, "beta": 0.1, "max_completion_length": 20}
    logs, _ = outcome(trl_trainer("GRPO", model, tmp_path, options, reward_funcs=reward))
    early, _, late, _ = from_all(lengths)
    assert max(early) < 20 and late == [20] * 3
    assert logs[0]["kl"] == 0 < logs[1]["kl"] and logs[0]["grad_norm"] > 0


@pytest.mark.soak
@on_ranks(4)
@pytest.mark.parametrize("method", ["GRPO", "RLOO", "KTO", "Reward", "Distillation"])
@isolated
def test_two_grids_resume_exactly(group, method, tmp_path):
    kind = SCORER if method == "Reward" else transformers.AutoModelForCausalLM
    name, _ = stored(tmp_path / "model", model_class=kind, num_labels=1), stored(tmp_path / "teacher")
    load = functools.partial(tp.from_pretrained, name, grids_of_two(group), model_class=kind)
    check_resume(method, load, tmp_path, **ADAPTIVE if method == "GRPO" else {})


@pytest.mark.parametrize("group", [2, soak(4)])
@isolated
def test_a_reward_function_that_fails_on_one_grid_raises_on_every_rank(group, tmp_path):
    grid = grids_of_two(group)
    model = tp.from_pretrained(stored(tmp_path / "model"), grid)

    def down(completions, **others):
        if grid.index == grid.count - 1:
            raise ConnectionError("the judge is down")
        return [0.0] * len(completions)

    other = tp.from_pretrained(tmp_path / "model", tp.Grid(ranks=grid.mesh.size()))

    def judge(completions, **others):
        return other(**models.batch(len(completions))).logits[:, 0, 0].tolist()

    cases = [(OSError, "the judge is down", down), (ValueError, "returned 1 rewards", lambda **batch: [1.0])]
    for kind, match, reward in cases + [(ValueError, "calls no parallelized model", judge)] * (grid.count == 1):
        raises_everywhere(kind, match, trl_trainer("GRPO", model, tmp_path, {}, reward_funcs=reward).train)
    trl_trainer("GRPO", model, tmp_path, {"max_steps": 1}, reward_funcs=noisy_reward).train()  # nothing is broken


# Options and refusals


@on_grids("1d-2")
@isolated
def test_the_size_of_a_generation_counts_grids(grid, tmp_path):
    import trl

    model, kind = on(grid)(models.tiny("llama")), type("Mixed", (tp.hf.TrainerMixin, trl.GRPOTrainer), {})
    rows = trl_trainer("GRPO", model, tmp_path, {}, reward_funcs=noisy_reward).train_dataset

    def sizes(options, **changes):
        usual = {"per_device_train_batch_size": 4, "num_generations": 4, "use_cpu": DEVICE == "cpu", "bf16": False}
        args = trl.GRPOConfig(tmp_path, **usual | options)
        vars(args).update(changes)
        kind(model, noisy_reward, args, rows, processing_class=tokenizer())
        return args.generation_batch_size, args.steps_per_generation

    assert sizes({"gradient_accumulation_steps": 3}) == (12, 3)
    for given in ({"generation_batch_size": 16}, {"steps_per_generation": 2}):
        raises_everywhere(ValueError, "size=16 and steps_per_generation=2 to be None", lambda: sizes(given))
    assert sizes({"generation_batch_size": 16}, steps_per_generation=None) == (16, 4)
    assert sizes({"steps_per_generation": 2}, generation_batch_size=None) == (8, 2)
    raises_everywhere(ValueError, "set the other to None", lambda: sizes({}, generation_batch_size=32))
    raises_everywhere(
        ValueError, "multiple of 4,", lambda: sizes({}, generation_batch_size=6, steps_per_generation=None)
    )
    raises_everywhere(ValueError, "the 8 generations of a prompt, got 4", lambda: sizes({"num_generations": 8}))
    evaluating = {"eval_strategy": "steps", "per_device_eval_batch_size": 2}
    raises_everywhere(ValueError, "per_device_eval_batch_size .* got 2", lambda: sizes(evaluating))


@on_grids("1d-2")
@isolated
def test_a_subclass_reaches_the_grids_methods_and_trl_is_unchanged(grid, tmp_path):
    import trl

    class Shaped(trl.GRPOTrainer):
        def _calculate_rewards(self, *batch):
            return self.accelerator.gather(super()._calculate_rewards(*batch)).square()

    class Copied(trl.GRPOTrainer):
        def _calculate_rewards(self, inputs, *others):
            return gather(torch.zeros(len(inputs), 1))

    name, before = stored(tmp_path / "model"), dict(vars(trl.trainer.grpo_trainer))
    arguments = {"reward_funcs": noisy_reward, "kind": Shaped}
    trainer = check("GRPO", tmp_path, lambda convert: (convert(dense(name)), arguments), on(grid), max_steps=1)
    assert all(vars(trl.trainer.grpo_trainer)[key] is value for key, value in before.items())
    copied = functools.partial(trl_trainer, "GRPO", trainer.model, tmp_path, {}, **arguments | {"kind": Copied})
    raises_everywhere(ValueError, "Copied._calculate_rewards to call self.accelerator.gather", copied)


@on_grids("1d-2")
@isolated
def test_what_is_refused(grid, tmp_path):
    import trl.experimental.gmpo

    model, unsupported = on(grid)(models.tiny("llama")), trl.experimental.gmpo.GMPOTrainer

    def refused(match, options=None, method="GRPO", model=model, **arguments):
        arguments = ({"reward_funcs": noisy_reward} if method == "GRPO" else {}) | arguments
        raises_everywhere(
            ValueError, match, lambda: trl_trainer(method, model, tmp_path, options or {}, **arguments).train()
        )

    for name, value in {"tools": [print], "environment_factory": dict, "rollout_func": print}.items():
        refused(f"expected no {name}", **{name: value})
    for name in ("use_transformers_continuous_batching", "cast_lm_head_to_fp32"):
        refused(f"{name} to be off", {name: True})
    refused("disagree on temperature", {"temperature": 1.0 + dist.get_rank()})
    refused(r"class MyTrainer\(fusedtp.hf.TrainerMixin, GRPOTrainer\)", mixed=False)
    refused("^(?!.*TrainerMixin).* and not GMPOTrainer", mixed=False, kind=unsupported)
    refused("supported trainer, got GMPOTrainer", kind=unsupported)
    wrapped = on(grid)(with_lora(models.tiny("mistral"), modules_to_save=["lm_head"]))
    refused("student's head to be split", method="Distillation", model=wrapped, teacher_model=model)
