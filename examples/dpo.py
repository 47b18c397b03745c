"""Direct preference optimization with TRL's DPOTrainer, on a few built-in questions.

torchrun --nproc-per-node 2 examples/dpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --output run
torchrun --nproc-per-node 2 examples/dpo.py --lora 8
"""

from __future__ import annotations

import argparse

import questions
import trl

import fusedtp as tp


class DPOTrainer(tp.hf.TrainerMixin, trl.DPOTrainer):
    pass


def train(options: argparse.Namespace) -> None:
    grid, model, tokenizer = questions.load(options)  # calls tp.from_pretrained
    data = questions.dataset(tokenizer, right="chosen", wrong="rejected")
    arguments = trl.DPOConfig(**questions.arguments(options, grid))
    # The trainer loads a sharded reference model by the same name. With LoRA it turns the adapters off instead.
    trainer = DPOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    if options.output:
        trainer.save_model()  # every rank must call this


if __name__ == "__main__":
    questions.main(__doc__, train)
