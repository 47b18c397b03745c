"""Small runs of Transformers' and TRL's trainers, and the means to compare what they log."""

import functools
import os
import random
from unittest import mock

import torch
import torch.distributed as dist

import fusedtp as tp

from support import DEVICE, from_all, models
from support.models import transformers

OPTIONS = {
    **{"max_steps": 4, "per_device_train_batch_size": 3, "per_device_eval_batch_size": 3, "logging_steps": 1},
    **{"gradient_accumulation_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.1},
    **{"save_strategy": "no", "disable_tqdm": True, "bf16": False, "use_cpu": DEVICE == "cpu"},
}
TIMES = ("_runtime", "_per_second", "_preparation_time", "step_time")


def isolated(test):
    """Gives all ranks the same `tmp_path`, and afterwards restores the environment, which Accelerate writes to.

    It also sets CI, so that TRL sends no telemetry.
    """

    @functools.wraps(test)
    def run(**arguments):
        if "tmp_path" in arguments:
            arguments["tmp_path"] = from_all(arguments["tmp_path"])[0]
        with mock.patch.dict(os.environ, CI="1", OMP_NUM_THREADS="1"):
            test(**arguments)

    return run


def in_one_process(run):
    """Calls `run` on rank 0 alone, with the job hidden from Accelerate. Every rank gets the result."""
    with mock.patch.dict(os.environ, LOCAL_RANK="-1", WORLD_SIZE="1"):
        return from_all(run() if dist.get_rank() == 0 else None)[0]


def texts(count, length=None):
    draw = random.Random(count)
    rows = [[draw.randrange(2, models.VOCABULARY) for _ in range(length or draw.randint(3, 8))] for _ in range(count)]
    return [{"input_ids": row} for row in rows]


def collate(rows):
    ids = torch.tensor([row["input_ids"] + [0] * (8 - len(row["input_ids"])) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def metrics(evaluation):
    """Metrics that change if a sample is lost, repeated or out of order."""
    logits, labels = torch.tensor(evaluation.predictions), torch.tensor(evaluation.label_ids)
    places = torch.arange(1, len(labels) + 1)
    return {"samples": len(labels), "logits": logits[:, 1, 5] @ places.to(logits), "labels": labels[:, 1] @ places}


def trainer_for(model, folder, kind=None, rows=None, evaluated=None, **options):
    return (kind or tp.hf.Trainer)(
        model,
        transformers.TrainingArguments(folder, **OPTIONS | options),
        collate,
        rows or texts(16),
        evaluated or texts(7),
        compute_metrics=metrics,
    )


def history(trainer):
    return [{k: v for k, v in entry.items() if not k.endswith(TIMES)} for entry in trainer.state.log_history]


def outcome(trainer, **options):
    trainer.train(**options)
    trainer.evaluate()
    return history(trainer), tp.full_state_dict(trainer.model)


def same_outcome(actual, expected, tolerance=1e-5):
    """Compares logs and weights. The tolerance is wide because Transformers' loss is float32 for any model."""
    assert any("grad_norm" in entry for entry in expected[0])
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(actual[1], expected[1], rtol=tolerance, atol=tolerance)


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config)


def tokenizer(words=None):
    import tokenizers

    words = ["<pad>", "<eos>", *(words or map(str, range(2, models.VOCABULARY)))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


COLUMNS = {"SFT": ("prompt", "completion"), "KTO": ("prompt", "completion")}
COLUMNS |= dict.fromkeys(["DPO", "Reward"], ("prompt", "chosen", "rejected"))
# Small groups of short completions, which some end early.
SAMPLING = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_completion_length": 9}


def trl_trainer(method, model, folder, options, mixed=True, kind=None, **arguments):
    import datasets
    import trl

    def rows(count, length=None):
        words = ["".join(f"{word} " for word in row["input_ids"]) for row in texts(3 * count, length)]
        columns = {name: words[index::3] for index, name in enumerate(COLUMNS.get(method, ["prompt"]))}
        labels = {"label": [index % 3 > 0 for index in range(count)]} if method == "KTO" else {}
        return datasets.Dataset.from_dict(columns | labels)

    kind, usual = kind or getattr(trl, f"{method}Trainer"), OPTIONS | {"max_steps": 3, "pad_to_multiple_of": None}
    if method not in COLUMNS:
        usual |= SAMPLING | ({} if method == "Distillation" else {"num_generations": 4})
    evaluated = rows(6, 4) if method in COLUMNS else rows(2, 4)
    options, trained = usual | options, rows(24)
    if shards := options.pop("shards", 0):
        trained = trained.to_iterable_dataset(shards)
    return (type("Mixed", (tp.hf.TrainerMixin, kind), {}) if mixed else kind)(
        model,
        args=getattr(trl, f"{method}Config")(folder, **options),
        **{"train_dataset": trained, "eval_dataset": evaluated, "processing_class": tokenizer(), **arguments},
    )


def noisy_reward(completion_ids, log_metric, log_extra, **others):
    """A reward function that draws from Python's and torch's generators, and logs."""
    log_metric("first_token", completion_ids[0][0])
    log_extra("tokens", [len(ids) for ids in completion_ids])
    return [sum(ids) / 100 + random.random() + torch.rand(()).item() for ids in completion_ids]


def fixtures_trainer(grid, folder, **options):
    """The trainer that wrote tests/fixtures/trainer-format-*, which it did on 2 CPU ranks. Nothing in it is random."""
    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "bos_token_id": None, "eos_token_id": None}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(torch.arange(parameter.numel()).add(100 * index).sin().view(parameter.shape))
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(32).square() // 3 % 8).view(8, 4)]
    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1}
    usual |= {"adam_epsilon": 1e-4, "train_sampling_strategy": "sequential", "logging_steps": 1}
    arguments = transformers.TrainingArguments(folder, use_cpu=DEVICE == "cpu", disable_tqdm=True, **usual | options)
    return tp.hf.Trainer(tp.parallelize(model.to(DEVICE), grid), arguments, train_dataset=rows)
