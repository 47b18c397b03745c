"""Reinforcement learning with TRL's GRPOTrainer. It teaches a model to answer small sums with just the right number.

The script prints the mean reward on sums that it does not train on, before and after training.

torchrun --nproc-per-node 2 examples/grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --output run
torchrun --nproc-per-node 4 examples/grpo.py --ranks 2 --lora 8 --lr 1e-3
"""

from __future__ import annotations

import argparse
import itertools
import re
from typing import Any

import datasets
import questions
import trl

import fusedtp as tp

DEFAULTS = {"steps": 8, "batch": 16, "lr": 2e-5}  # --batch counts completions, of which each prompt has 8


class GRPOTrainer(tp.hf.TrainerMixin, trl.GRPOTrainer):
    pass


def reward(completions: list[str], total: list[int], **others: Any) -> list[float]:
    """Gives 1 to an answer that begins with the right number, and 0.1 to one that begins with another.

    It runs once for a grid, on its first rank. So a reward function may be random, or call a service."""
    numbers = [re.match(r"\s*(\d+)", completion) for completion in completions]
    return [
        0 if not found else 1 if int(found[1]) == right else 0.1 for found, right in zip(numbers, total, strict=True)
    ]


def train(options: argparse.Namespace) -> tuple[float, float]:
    grid, model, tokenizer = questions.load(options)  # calls tp.from_pretrained
    pairs = itertools.product(range(1, 9), repeat=2)
    sums = [{"prompt": f"Question: What is {a} + {b}?\nAnswer:", "total": a + b} for a, b in pairs]
    data = datasets.Dataset.from_list(sums).train_test_split(16, seed=0)
    arguments = trl.GRPOConfig(
        **questions.arguments(options, grid),
        per_device_eval_batch_size=32,
        num_generations=8,
        num_generations_eval=4,
        max_completion_length=3,
    )
    arguments.generation_batch_size = None  # TRL has derived it from the ranks. The trainer derives it from the grids.
    trainer = GRPOTrainer(model, reward, arguments, data["train"], data["test"], processing_class=tokenizer)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    if trainer.is_world_process_zero():
        print(f"The mean reward went from {before:.3f} to {after:.3f}.")
    if options.output:
        trainer.save_model()  # every rank must call this
    return before, after


if __name__ == "__main__":
    questions.main(__doc__, train, **DEFAULTS)
