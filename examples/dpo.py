"""Direct preference optimization with TRL's DPOTrainer, on a few built-in questions.

python examples/dpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --output run
python examples/dpo.py --lora 8
torchrun --nproc-per-node 8 examples/dpo.py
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
    if options.lora:  # the reference is a frozen second adapter, which must be there to be sharded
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
        trainer.save_model()  # on every rank


if __name__ == "__main__":
    questions.main(__doc__, train)
