"""Direct preference optimization with TRL's DPOTrainer, on a few built-in questions.

torchrun --nproc-per-node 2 examples/dpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --output run
torchrun --nproc-per-node 2 examples/dpo.py --lora 8
"""

from __future__ import annotations

import argparse
import copy

import questions
import trl

import fusedtp as tp


class DPOTrainer(tp.hf.TrainerMixin, trl.DPOTrainer):
    pass


def train(options: argparse.Namespace) -> None:
    grid = tp.Grid(options.grid, depth=options.depth)
    model, tokenizer = questions.load(options)
    if options.lora:  # the reference model is a second, frozen adapter, which must exist before `parallelize`
        reference = None
        model.add_adapter("ref", model.peft_config["default"])
    else:
        reference = tp.parallelize(copy.deepcopy(model), grid, fused_loss=True)
    tp.parallelize(model, grid, fused_loss=True)
    data = questions.dataset(tokenizer, right="chosen", wrong="rejected")
    arguments = trl.DPOConfig(**questions.arguments(options, grid))
    trainer = DPOTrainer(model, reference, args=arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    if options.output:
        trainer.save_model()  # every rank must call this


if __name__ == "__main__":
    questions.main(__doc__, train)
