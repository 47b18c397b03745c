"""Supervised fine-tuning with TRL's SFTTrainer, on a few built-in questions.

torchrun --nproc-per-node 2 examples/sft.py --model HuggingFaceTB/SmolLM2-135M-Instruct --output run
torchrun --nproc-per-node 2 examples/sft.py --lora 8
"""

from __future__ import annotations

import argparse

import questions
import trl

import fusedtp as tp


class SFTTrainer(tp.hf.TrainerMixin, trl.SFTTrainer):
    pass


def train(options: argparse.Namespace) -> None:
    grid, model, tokenizer = questions.load(options)  # calls tp.from_pretrained
    data = questions.dataset(tokenizer, right="completion")
    arguments = trl.SFTConfig(**questions.arguments(options, grid))
    trainer = SFTTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    if options.output:
        trainer.save_model()  # every rank must call this


if __name__ == "__main__":
    questions.main(__doc__, train)
